"""Reads the settings of a loader and its sampler, which may be of any library's class."""

import numbers
from collections.abc import Callable
from typing import Any, Final

from torch.utils.data import IterableDataset, RandomSampler

from ranktrace._tracer.format.event_details import LoaderPassDetails
from ranktrace._tracer.runtime.batches.class_info import attributes_of
from ranktrace._tracer.torch_private.training import is_sampler_length_explicit

_MAX_SAMPLER_WRAPPERS = 4
_SAMPLER_SETTINGS: Final = (
    "seed",
    "epoch",
    "shuffle",
    "num_replicas",
    "rank",
    "drop_last",
    "replacement",
)


def sampler_of(loader: object) -> object:
    """Return the sampler inside those that torch and frameworks put around it, or None."""
    sampler = attribute_or_none(loader, "batch_sampler")
    if sampler is None:
        sampler = attribute_or_none(loader, "sampler")
    for _ in range(_MAX_SAMPLER_WRAPPERS):
        attributes = attributes_of(sampler)
        if attributes.get("batch_sampler") is not None:
            sampler = attributes["batch_sampler"]
        elif attributes.get("sampler") is not None:
            sampler = attributes["sampler"]
    return sampler


def loader_facts(loader: object, sampler: object) -> LoaderPassDetails:
    """Describe a pass that is about to begin."""
    dataset = attribute_or_none(loader, "dataset")
    collate = attribute_or_none(loader, "collate_fn")
    collate_name = attribute_or_none(collate, "__name__")
    # Only torch's own samplers are asked their length, since counting may exhaust another.
    is_torch_sampler = type(sampler).__module__.startswith("torch.utils.data.")
    details: LoaderPassDetails = {
        "dataset": type(dataset).__name__,
        "length": None if isinstance(dataset, IterableDataset) else _unless_it_fails(len, dataset),
        "batch_size": _whole_number(attribute_or_none(loader, "batch_size")),
        "workers": _whole_number(attribute_or_none(loader, "num_workers")) or 0,
        "collate": collate_name if isinstance(collate_name, str) else type(collate).__name__,
        "sampler": type(sampler).__name__,
        "sampler_length": _unless_it_fails(len, sampler) if is_torch_sampler else None,
    }
    if attribute_or_none(loader, "persistent_workers") is True:
        details["persistent"] = True
    attributes = attributes_of(sampler)
    for name in _SAMPLER_SETTINGS:
        if type(attributes.get(name)) in (int, bool):
            details[name] = attributes[name]
    if isinstance(sampler, RandomSampler):
        details["shuffle"] = True
        details["explicit_length"] = bool(_unless_it_fails(is_sampler_length_explicit, sampler))
    return details


def _whole_number(value: object) -> int | None:
    return int(value) if isinstance(value, numbers.Integral) else None


def attribute_or_none(owner: object, name: str) -> Any:
    """Return an attribute of a loader or its parts, or None if asking for it raises."""
    return _unless_it_fails(getattr, owner, name)


def _unless_it_fails(function: Callable[..., Any], *arguments: object) -> Any:
    """Return None for a fact that a loader, dataset or sampler lacks, whatever it raises."""
    try:
        return function(*arguments)
    except Exception:
        return None
