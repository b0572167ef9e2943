"""State as it is taken from objects, put into files, and loaded back."""

import functools
import os
from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..fingerprint.tensors import is_readable
from ..format.vocabulary import Kind, Role
from ..runtime.identity import IdentityMap
from ..runtime.patching import Observation, intercept, intercept_outermost, intercept_subclasses
from ..runtime.pieces import Named, pieces
from ..runtime.recorder import Recorder
from ..runtime.samples import sample

_MOST_KEYS, _MOST_NAMES = 32, 2000
_HOLDERS = {"optimizer": Optimizer, "scheduler": LRScheduler, "scaler": GradScaler}


def install(recorder: Recorder) -> None:
    modules = _Modules(recorder)
    intercept_outermost(recorder, Module, "state_dict", modules.take)
    intercept_outermost(recorder, Module, "load_state_dict", modules.load)
    for what, holder in _HOLDERS.items():
        probe = functools.partial(_load_into, recorder, what)
        intercept_subclasses(recorder, holder, {"load_state_dict": probe})
    for name, observe in (("save", _save_file), ("load", _load_file)):
        intercept(recorder, torch, name, functools.partial(observe, recorder))
        setattr(torch.serialization, name, getattr(torch, name))


class _Modules:
    """Loading comes before a model is complete, so it must not decide what the models are."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._taken_at: IdentityMap[object, int] = IdentityMap()

    def take(self, module: Module, /, *_args: Any, **_kwargs: Any) -> Observation:
        state = yield
        if self._recorder.has_started and not self._recorder.innermost():
            event = self._recorder.event(Kind.TAKE_STATE, *self._describe(module))
            if type(state) is not dict:  # which cannot be referenced weakly
                self._taken_at[state] = event

    def load(
        self,
        module: Module,
        /,
        state_dict: Any = None,
        strict: Any = True,
        *_args: Any,
        **_kwargs: Any,
    ) -> Observation:
        given = state_dict if isinstance(state_dict, Mapping) else {}
        addresses = {_address(tensor) for tensor in module.parameters()} - {None}
        aliased = sum(_address(value) in addresses for value in given.values())
        mismatch = yield
        subject, details = self._describe(module)
        details |= {
            "strict": bool(strict),
            "given": len(given),
            "aliased": aliased,
            "missing": list(getattr(mismatch, "missing_keys", ()))[:_MOST_NAMES],
            "unexpected": list(getattr(mismatch, "unexpected_keys", ()))[:_MOST_NAMES],
        }
        own = self._recorder.catalog.unwrap(module).named_parameters()
        loaded = sample(pieces(Named(name, tensor) for name, tensor in own))
        link = self._taken_at.get(state_dict)
        self._recorder.remark(
            Kind.LOAD_STATE, subject, details, link=link, read=(Role.LOADED, loaded)
        )
        self._recorder.catalog.generation += 1

    def _describe(self, module: Module) -> tuple[str, dict[str, Any]]:
        module = self._recorder.catalog.unwrap(module)
        model, path = self._recorder.catalog.known_place(module)
        details = {"of": "module", "class": type(module).__name__, "module": path}
        return model.label if model else "", details


def _load_into(
    recorder: Recorder, what: str, holder: Any, /, *_args: Any, **_kwargs: Any
) -> Observation:
    yield
    details: dict[str, Any] = {"of": what, "class": type(holder).__name__}
    if what == "optimizer":
        details["updates"] = _updates_in(getattr(holder, "state", {}))
    recorder.remark(Kind.LOAD_STATE, recorder.labels.of(holder), details)


def _updates_in(state: Mapping[Any, Any]) -> int | None:
    """How many updates an optimizer's state has seen, where it counts them on the host."""
    for entry in islice(state.values(), 1):
        step = entry.get("step") if isinstance(entry, Mapping) else None
        on_host = isinstance(step, torch.Tensor) and step.is_cpu and step.numel() == 1
        return int(step) if step is not None and (on_host or isinstance(step, int)) else None
    return 0


def _save_file(
    recorder: Recorder, /, obj: Any = None, f: Any = None, *_args: Any, **_kwargs: Any
) -> Observation:
    if path := _path_of(f):  # pickling a tensor saves to memory
        yield
        recorder.remark(Kind.SAVE_FILE, "", {"path": path, **_contents(obj)})


def _load_file(recorder: Recorder, /, f: Any = None, *_args: Any, **_kwargs: Any) -> Observation:
    if (path := _path_of(f)) and not recorder.thread.in_loader:
        recorder.remark(Kind.LOAD_FILE, "", {"path": path, **_contents((yield))})


def _path_of(file: Any) -> str | None:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return os.path.abspath(name) if isinstance(name, str | os.PathLike) else None


def _contents(saved: Any) -> dict[str, Any]:
    keys = [str(key) for key in islice(saved, _MOST_KEYS)] if isinstance(saved, dict) else []
    return {"keys": keys, "optimizer_state": _holds_optimizer_state(saved, 3)}


def _holds_optimizer_state(value: Any, depth: int) -> bool:
    if isinstance(value, dict) and "param_groups" in value:
        return bool(value.get("state"))
    items = value.values() if isinstance(value, dict) else value
    is_container = isinstance(value, dict | list | tuple) and depth > 0
    return is_container and any(
        _holds_optimizer_state(v, depth - 1) for v in islice(items, _MOST_KEYS)
    )


def _address(value: Any) -> int | None:
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return value.data_ptr() if is_dense and is_readable(value) and value.numel() else None
