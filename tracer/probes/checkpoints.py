"""State as it is taken from objects, put into files, and loaded back."""

import functools
import os
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ranktrace._tracer.fingerprint.tensors import is_readable
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.patching import (
    Observation,
    intercept,
    intercept_outermost,
    intercept_subclasses,
)
from ranktrace._tracer.runtime.process.secrecy import without_secrets
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.fingerprints import take_fingerprints
from ranktrace._tracer.runtime.tensors.named import NamedTensor

_MOST_KEYS, _MOST_NAMES = 32, 2000
_HOLDERS = {"optimizer": Optimizer, "scheduler": LRScheduler, "scaler": GradScaler}


def install(recorder: Recorder) -> None:
    modules = _Modules(recorder)
    intercept_outermost(recorder, Module, "state_dict", modules.take)
    intercept_outermost(recorder, Module, "load_state_dict", modules.load)
    for what, holder in _HOLDERS.items():
        probe = functools.partial(_load_into, recorder, what)
        intercept_subclasses(recorder, holder, {"load_state_dict": probe})
    for name, observe in (
        ("save", modules.save),
        ("load", functools.partial(_load_file, recorder)),
    ):
        intercept(recorder, torch, name, observe)
        setattr(torch.serialization, name, getattr(torch, name))


@dataclass
class _Take:
    """A call of `state_dict()`."""

    addresses: set[int]  # of the live parameters
    event: int | None = None  # None until the trace is opened


class _Modules:
    """Loading comes before a model is complete, so it must not decide what the models are."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._takes: IdentityMap[object, _Take] = IdentityMap()
        self._early: deque[tuple[weakref.ref[Any], dict[str, Any], Stack]] = deque(maxlen=64)
        self._partly_loaded: IdentityMap[Module, int] = IdentityMap()  # by which load
        self._numbers = count(1)
        recorder.on_trace_opened.append(self._record_early_takes)

    def take(self, module: Module, /, *_args: Any, **_kwargs: Any) -> Observation:
        state = yield
        if self._recorder.innermost():
            return
        take, (subject, details) = _Take(_addresses(module)), self._describe(module)
        if self._recorder.has_started:
            take.event = self._recorder.event(Kind.TAKE_STATE, subject, details)
        if type(state) is not dict:  # which cannot be referenced weakly
            self._takes[state] = take
            if take.event is None:
                self._early.append((weakref.ref(state), details, current_stack()))

    def _record_early_takes(self) -> None:
        """Frameworks take many states while they build a model. Only those that are kept matter."""
        while self._early:
            reference, details, stack = self._early.popleft()
            if (state := reference()) is not None and (take := self._takes.get(state)):
                take.event = self._recorder.event(Kind.TAKE_STATE, "", details, stack=stack)

    def save(self, /, obj: Any = None, f: Any = None, *_args: Any, **_kwargs: Any) -> Observation:
        if path := _path_of(f):  # pickling a tensor saves to memory
            yield
            details, link = {"path": without_secrets(path), **_contents(obj)}, None
            for state in _dictionaries(obj, 3):
                if take := self._takes.get(state):
                    is_live = take.addresses <= {_address(value) for value in state.values()}
                    details["aliased"], link = is_live and bool(take.addresses), take.event
                    break
            self._recorder.event_when_open(Kind.SAVE_FILE, "", details, link=link)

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
        addresses = _addresses(module)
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
        details["unexpected_shapes"] = [_shape(given.get(key)) for key in details["unexpected"]]
        details |= self._place_among_loads(module, is_partial=bool(details["missing"]))
        own = self._recorder.catalog.unwrap(module).named_parameters()
        _, loaded = take_fingerprints(NamedTensor(name, tensor) for name, tensor in own)
        link = take.event if (take := self._takes.get(state_dict)) else None
        self._recorder.event_when_open(
            Kind.LOAD_STATE, subject, details, link=link, read=(Role.LOADED, loaded)
        )
        self._recorder.catalog.generation += 1

    def _place_among_loads(self, module: Module, *, is_partial: bool) -> dict[str, Any]:
        """A load that leaves keys missing gets a number, by which later ones into it name it."""
        parts, number = list(module.modules()), next(self._numbers) if is_partial else 0
        earlier = {each for part in parts if (each := self._partly_loaded.get(part))}
        for part in parts if earlier or is_partial else ():
            self._partly_loaded[part] = number
        return {"number": number, "follows": sorted(earlier)}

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
    recorder.event_when_open(Kind.LOAD_STATE, recorder.labels.of(holder), details)


def _updates_in(state: Mapping[Any, Any]) -> int | None:
    """How many updates an optimizer's state has seen, where it counts them on the host."""
    for entry in islice(state.values(), 1):
        step = entry.get("step") if isinstance(entry, Mapping) else None
        on_host = isinstance(step, torch.Tensor) and step.is_cpu and step.numel() == 1
        return int(step) if step is not None and (on_host or isinstance(step, int)) else None
    return 0


def _load_file(recorder: Recorder, /, f: Any = None, *_args: Any, **_kwargs: Any) -> Observation:
    if (path := _path_of(f)) and not recorder.thread.in_loader:
        recorder.event_when_open(
            Kind.LOAD_FILE, "", {"path": without_secrets(path), **_contents((yield))}
        )


def _path_of(file: Any) -> str | None:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return os.path.abspath(name) if isinstance(name, str | os.PathLike) else None


def _contents(saved: Any) -> dict[str, Any]:
    keys = [str(key) for key in islice(saved, _MOST_KEYS)] if isinstance(saved, dict) else []
    optimizers = [each for each in _dictionaries(saved, 3) if "param_groups" in each]
    groups = [group for each in optimizers for group in _dictionaries(each["param_groups"], 1)]
    rates = [group.get(name) for group in groups for name in ("lr", "initial_lr")]
    return {
        "keys": keys,
        "optimizer_state": any(each.get("state") for each in optimizers),
        "rates": sorted({rate for rate in rates if isinstance(rate, float)}),
    }


def _dictionaries(value: Any, depth: int) -> Iterator[dict[Any, Any]]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list | tuple) and depth > 0:
        for item in islice(value.values() if isinstance(value, dict) else value, _MOST_KEYS):
            yield from _dictionaries(item, depth - 1)


def _shape(value: Any) -> list[int] | None:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_nested
    return list(value.shape) if is_plain else None


def _addresses(module: Module) -> set[int]:
    return {address for tensor in module.parameters() if (address := _address(tensor))}


def _address(value: Any) -> int | None:
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return value.data_ptr() if is_dense and is_readable(value) and value.numel() else None
