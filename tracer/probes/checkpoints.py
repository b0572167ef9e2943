"""Records the life of a checkpoint: `state_dict`, `torch.save`, `torch.load`, `load_state_dict`.

A saved or loaded module state is linked to the `state_dict()` call that made it. Loading comes
before a model is complete, so this probe never makes the catalog discover a model.
`runtime/checkpoints` reads the tensors that are saved, and those that optimizers hold.
"""

import functools
import itertools
import re
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ranktrace._tracer.fingerprint.readable import is_readable
from ranktrace._tracer.format.event_details import (
    CheckpointFileDetails,
    LoadStateDetails,
    StateDetails,
)
from ranktrace._tracer.format.schema import NO_EVENT
from ranktrace._tracer.format.vocabulary import HIDDEN_KEY, Kind, Role
from ranktrace._tracer.runtime.checkpoints.optimizer_state import OptimizerStateReader
from ranktrace._tracer.runtime.checkpoints.saved_tensors import (
    announce_save,
    is_called_by_torch,
    path_of,
    record_saved_tensors,
)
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

# Limits that keep the events small, and the search through a saved object short.
_MAX_KEYS = 32  # of each container
_MAX_DEPTH = 3
_MAX_NAMES = 2000  # of missing and of unexpected keys
_MAX_EARLY_STATES = 64
_NAME = re.compile(r"[\w.-]+")
_STATE_HOLDERS = {"optimizer": Optimizer, "scheduler": LRScheduler, "scaler": GradScaler}


def install(recorder: Recorder) -> None:
    """Observe the taking, saving and loading of state."""
    probe = _ModuleStateProbe(recorder)
    intercept_outermost(recorder, Module, "state_dict", probe.state_dict)
    intercept_outermost(recorder, Module, "load_state_dict", probe.load_state_dict)
    optimizers = OptimizerStateReader(recorder)
    intercept(recorder, Optimizer, "state_dict", optimizers.state_dict)
    intercept(recorder, Optimizer, "state_dict", functools.partial(_prepare_save, recorder))
    for what, holder in _STATE_HOLDERS.items():
        load = functools.partial(_load_holder_state, recorder, optimizers, what)
        intercept_subclasses(recorder, holder, {"load_state_dict": load})
    intercept(recorder, torch, "save", probe.save_file)
    intercept(recorder, torch, "load", functools.partial(_load_file, recorder))
    torch.serialization.save = torch.save
    torch.serialization.load = torch.load


@dataclass
class _TakenState:
    """What is known about the result of a call of `state_dict()`."""

    addresses: set[int]  # of the module's live parameters
    event: int | None = None  # None until the trace is opened


class _EarlyState(NamedTuple):
    """A call of `state_dict()` from before the trace was opened."""

    state: weakref.ref[Any]
    details: StateDetails
    stack: Stack


class _ModuleStateProbe:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._taken: IdentityMap[object, _TakenState] = IdentityMap()
        self._early: deque[_EarlyState] = deque(maxlen=_MAX_EARLY_STATES)
        self._partial_loads: IdentityMap[Module, int] = IdentityMap()  # the number of its last
        self._load_numbers = itertools.count(1)
        recorder.hooks.on_trace_opened.append(self._record_early_states)

    def state_dict(self, module: Module, /, *_args: Any, **_kwargs: Any) -> Observation:
        state = yield
        if self._recorder.innermost():
            return
        taken = _TakenState(_addresses(module))
        subject, details = self._describe(module)
        if self._recorder.has_started:
            taken.event = self._recorder.event(Kind.TAKE_STATE, subject, details)
        if type(state) is not dict:  # which cannot be referenced weakly
            self._taken[state] = taken
            if taken.event is None:
                self._early.append(_EarlyState(weakref.ref(state), details, current_stack()))

    def save_file(
        self, /, obj: Any = None, f: Any = None, *_args: Any, **_kwargs: Any
    ) -> Observation:
        path = path_of(f)
        is_programs_save = not is_called_by_torch()
        if not path and not is_programs_save:
            return
        yield
        details = _describe_file(path or "", obj)
        link = None
        for state in _dictionaries(obj, _MAX_DEPTH):
            if taken := self._taken.get(state):
                is_live = taken.addresses <= {_address(value) for value in state.values()}
                details["aliased"] = is_live and bool(taken.addresses)
                link = taken.event
                break
        if path:
            self._recorder.event_when_open(Kind.SAVE_FILE, "", details, link=link)
        if is_programs_save:
            taken_at = NO_EVENT if link is None else link
            record_saved_tensors(self._recorder, "torch.save", f, obj, taken_at)

    def load_state_dict(
        self,
        module: Module,
        /,
        state_dict: Any = None,
        strict: Any = True,
        *_args: Any,
        **_kwargs: Any,
    ) -> Observation:
        recorder = self._recorder
        given = state_dict if isinstance(state_dict, Mapping) else {}
        addresses = _addresses(module)
        aliased = sum(1 for value in given.values() if _address(value) in addresses)

        mismatch = yield

        missing = list(getattr(mismatch, "missing_keys", ()))[:_MAX_NAMES]
        unexpected = list(getattr(mismatch, "unexpected_keys", ()))[:_MAX_NAMES]
        number, earlier_numbers = self._number_load(module, is_partial=bool(missing))
        subject, module_details = self._describe(module)
        details: LoadStateDetails = {
            "of": "module",
            "class": module_details["class"],
            "module": module_details["module"],
            "strict": bool(strict),
            "given": len(given),
            "aliased": aliased,
            "missing": missing,
            "unexpected": unexpected,
            "unexpected_shapes": [_shape(given.get(key)) for key in unexpected],
            "number": number,
            "follows": earlier_numbers,
        }
        parameters = recorder.catalog.unwrap(module).named_parameters()
        _, loaded = take_fingerprints(NamedTensor(name, tensor) for name, tensor in parameters)
        taken = self._taken.get(state_dict)
        link = taken.event if taken else None
        recorder.event_when_open(
            Kind.LOAD_STATE, subject, details, link=link, read=(Role.LOADED, loaded)
        )
        recorder.catalog.generation += 1

    def _record_early_states(self) -> None:
        """Frameworks take many states while they build a model. Only those still alive matter."""
        while self._early:
            reference, details, stack = self._early.popleft()
            state = reference()
            taken = None if state is None else self._taken.get(state)
            if taken:
                taken.event = self._recorder.event(Kind.TAKE_STATE, "", details, stack=stack)

    def _number_load(self, module: Module, *, is_partial: bool) -> tuple[int, list[int]]:
        """Return this load's number, and those of earlier partial loads into the same modules.

        Only a load that leaves keys missing gets a number other than 0.
        """
        submodules = list(module.modules())
        number = next(self._load_numbers) if is_partial else 0
        earlier = set(filter(None, map(self._partial_loads.get, submodules)))
        if earlier or is_partial:
            for submodule in submodules:
                self._partial_loads[submodule] = number
        return number, sorted(earlier)

    def _describe(self, module: Module) -> tuple[str, StateDetails]:
        """Return the subject and the first details of an event about a module's state."""
        module = self._recorder.catalog.unwrap(module)
        model, path = self._recorder.catalog.known_place(module)
        details: StateDetails = {"of": "module", "class": type(module).__name__, "module": path}
        return model.label if model else "", details


def _prepare_save(recorder: Recorder, /, *_args: Any, **_kwargs: Any) -> Observation:
    """A rank may hand its optimizer's state to another rank or thread, which then writes it."""
    announce_save(recorder, "Optimizer.state_dict")
    yield from ()


def _load_holder_state(
    recorder: Recorder,
    optimizers: OptimizerStateReader,
    what: str,
    holder: Any,
    /,
    *_args: Any,
    **_kwargs: Any,
) -> Observation:
    yield
    details: LoadStateDetails = {"of": what, "class": type(holder).__name__}
    if what == "optimizer":
        details["updates"] = _updates_in(getattr(holder, "state", {}))
        optimizers.note_load(holder)
    recorder.event_when_open(Kind.LOAD_STATE, recorder.labels.of(holder), details)


def _updates_in(state: Mapping[Any, Any]) -> int | None:
    """Return how many updates an optimizer's state has seen, if it counts them on the host."""
    if not state:
        return 0
    first_entry = next(iter(state.values()))
    step = first_entry.get("step") if isinstance(first_entry, Mapping) else None
    if isinstance(step, int):
        return int(step)
    if isinstance(step, torch.Tensor) and step.is_cpu and step.numel() == 1:
        return int(step)
    return None


def _load_file(recorder: Recorder, /, f: Any = None, *_args: Any, **_kwargs: Any) -> Observation:
    path = path_of(f)
    if not path or recorder.thread.in_loader:  # a dataset may load a file for each sample
        return
    loaded = yield
    recorder.event_when_open(Kind.LOAD_FILE, "", _describe_file(path, loaded))


def _describe_file(path: str, contents: Any) -> CheckpointFileDetails:
    """Return a file's path, its top-level keys, and what it holds of optimizers."""
    first_keys = islice(contents, _MAX_KEYS) if isinstance(contents, dict) else ()
    keys = [_public_key(key, position) for position, key in enumerate(first_keys)]
    optimizers = [each for each in _dictionaries(contents, _MAX_DEPTH) if "param_groups" in each]
    rates = []
    for optimizer in optimizers:
        for group in _dictionaries(optimizer["param_groups"], 1):
            rates += [group.get("lr"), group.get("initial_lr")]
    return {
        "path": without_secrets(path),
        "keys": keys,
        "optimizer_state": any(optimizer.get("state") for optimizer in optimizers),
        "rates": sorted({rate for rate in rates if isinstance(rate, float)}),
    }


def _public_key(key: object, position: int) -> str:
    """Return a key that looks like a name. Any other, such as an id or an address, is data."""
    if isinstance(key, str) and _NAME.fullmatch(key) and not key.isdigit():
        return without_secrets(str(key))
    return f"{HIDDEN_KEY}{position}"


def _dictionaries(value: Any, depth: int) -> Iterator[dict[Any, Any]]:
    """Yield the dictionaries in a nested value, down to `depth` levels below it."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list | tuple) and depth > 0:
        items = value.values() if isinstance(value, dict) else value
        for item in islice(items, _MAX_KEYS):
            yield from _dictionaries(item, depth - 1)


def _shape(value: Any) -> list[int] | None:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_nested
    return list(value.shape) if is_plain else None


def _addresses(module: Module) -> set[int]:
    return {address for address in map(_address, module.parameters()) if address}


def _address(value: Any) -> int | None:
    """Return where a dense tensor's memory lies. Equal addresses mean that it was not copied."""
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return value.data_ptr() if is_dense and is_readable(value) and value.numel() else None
