"""Finds the module and line at which compiled code begins to differ from eager code.

Nothing is compiled anew. Both runs list the values that pass through the dispatcher, each by two
norms. The compiled run hides some, since it fuses ops. So the origin is the first value of the
eager run that the compiled run lacks, along with all that is computed from it.
"""

import math
import sys
from collections import defaultdict
from dataclasses import dataclass
from traceback import walk_stack
from typing import Any, NamedTuple

import torch

from ranktrace._replay.subjects.compiled.call import CompiledCall
from ranktrace._replay.subjects.compiled.results import ResultKey
from ranktrace._replay.subjects.compiled.tensor_state import plain_parts, tensors_among
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.torch_private.autograd import (
    current_backward_node,
    last_sequence_number,
    node_sequence_number,
)
from ranktrace._tracer.torch_private.dispatcher import DispatchMode
from ranktrace._tracer.torch_private.tensors import storage_key

# Two values are the same if their norms are this close, in units of their dtype's epsilon. Rounding
# errors average out in a norm, so 16 bits need no more than the cap.
_SAME_NORM_EPSILONS = 100
_MAX_NORM_DIFFERENCE = 1e-3


class Origin(NamedTuple):
    """A place in the eager code."""

    stack: Stack
    module: str  # such as "encoder.0 (Attention)", or empty outside any module
    label: str


class _Norms(NamedTuple):
    elements: int
    absolute_sum: float
    euclidean: float
    tolerance: float


@dataclass
class _EagerValue:
    norms: _Norms
    sources: list[int]  # the positions of the values that it was computed from
    stack: Stack  # for a gradient, that of the forward op
    module: str
    is_gradient: bool
    is_random: bool


def find_origin(call: CompiledCall, keys: list[ResultKey], draws_differ: bool) -> Origin | None:
    """Return where the results named by `keys` begin to differ, if that can be told.

    With `draws_differ`, a random op may give other values without being at fault.
    """
    eager = _EagerValues(call)
    call.run_eagerly(listener=eager)
    are_gradients = all(key.is_gradient for key in keys)
    is_state = all(key.kind in ("state", "counter") for key in keys)
    if is_state and not are_gradients and (writes := eager.last_writes(keys)):
        return Origin(writes[0].stack, writes[0].module, "eager code changes the state here")

    compiled = _CompiledValues()
    call.run_compiled(mode=compiled)
    missing = _missing(eager.values, compiled) if compiled.by_size else []
    if missing and not (draws_differ and missing[0].is_random):
        for value in missing:
            if value.is_gradient == are_gradients:
                what = "gradients" if are_gradients else "values"
                label = f"from here on, compiled code has other {what}"
                return Origin(value.stack, value.module, label)
    # Backward runs from the last op to the first, and spoils all that lies before its fault.
    if are_gradients and (uses := eager.first_uses(keys)):
        return Origin(uses[-1].stack, uses[-1].module, "the last weight whose gradient differs")
    return None


class _EagerValues:
    """An `OpListener` that lists the values of a run, and who read and wrote the state."""

    def __init__(self, call: CompiledCall) -> None:
        self.values: list[_EagerValue] = []
        self._call = call
        self._latest: dict[int, int] = {}  # by storage, the position of the value in it
        self._first_readers: dict[int, int] = {}  # the same for the value computed from it first
        self._node_places: dict[int, tuple[Stack, str]] = {}  # by sequence number

    def __call__(self, op: Any, inputs: list[torch.Tensor], computed: list[torch.Tensor]) -> None:
        node = current_backward_node()
        if node is None:
            place = self._place()
            self._node_places.setdefault(last_sequence_number(), place)
        else:
            place = self._node_places.get(node_sequence_number(node), ((), ""))
        read = [storage_key(tensor) for tensor in inputs if plain_parts(tensor)]
        sources = [self._latest[storage] for storage in read if storage in self._latest]
        is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        for tensor in computed:
            if "empty" in op.name():  # uninitialised memory
                self._latest.pop(storage_key(tensor), None)
                continue
            for storage in read:
                self._first_readers.setdefault(storage, len(self.values))
            self._latest[storage_key(tensor)] = len(self.values)
            value = _EagerValue(_norms(tensor), sources, *place, node is not None, is_random)
            self.values.append(value)

    def first_uses(self, keys: list[ResultKey]) -> list[_EagerValue]:
        """Return, in order, the first value that was computed from each of these tensors."""
        return self._of_tensors(self._first_readers, [k.name.removesuffix(".grad") for k in keys])

    def last_writes(self, keys: list[ResultKey]) -> list[_EagerValue]:
        """Return, in order, the last value that was written to each of these tensors."""
        return self._of_tensors(self._latest, [key.name for key in keys])

    def _of_tensors(self, positions: dict[int, int], names: list[str]) -> list[_EagerValue]:
        tensors = [self._call.tensors[name] for name in names if name in self._call.tensors]
        storages = {storage_key(part) for tensor in tensors for part in plain_parts(tensor)}
        found = sorted(positions[storage] for storage in storages & positions.keys())
        return [self.values[position] for position in found]

    def _place(self) -> tuple[Stack, str]:
        names = self._call.state.module_names
        for frame, _ in walk_stack(sys._getframe()):
            if frame.f_code is CompiledCall.run_eagerly.__code__:
                break
            if frame.f_code.co_name == "forward":
                module = frame.f_locals.get("self")
                if names.get(id(module)):
                    return current_stack(), f"{names[id(module)]} ({type(module).__name__})"
        return current_stack(), ""


class _CompiledValues(DispatchMode):
    """Lists the values that compiled code gives to torch's own kernels, and gets from them."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.by_size: dict[int, list[_Norms]] = defaultdict(list)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        for tensor in tensors_among([args, result]):
            for part in plain_parts(tensor):
                self.by_size[part.numel()].append(_norms(part))
        return result

    def has(self, norms: _Norms) -> bool:
        """Whether a value with these norms was seen."""
        return any(
            math.isclose(norms.absolute_sum, other.absolute_sum, rel_tol=norms.tolerance)
            and math.isclose(norms.euclidean, other.euclidean, rel_tol=norms.tolerance)
            for other in self.by_size.get(norms.elements, ())
        )


def _missing(values: list[_EagerValue], compiled: _CompiledValues) -> list[_EagerValue]:
    """Return, in order, the values that the compiled run lacks, and from which it has nothing."""
    is_shared = [False] * len(values)
    missing = []
    for position, value in reversed(list(enumerate(values))):
        is_seen = compiled.has(value.norms)
        # Zeros are the same everywhere, and say nothing of their sources.
        if is_shared[position] or (is_seen and value.norms.euclidean):
            for source in value.sources:
                # A gradient may be right although the activation that it reads is not.
                is_shared[source] |= values[source].is_gradient == value.is_gradient
        elif not is_seen:
            missing.append(value)
    return missing[::-1]


def _norms(tensor: torch.Tensor) -> _Norms:
    epsilon = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0
    values = tensor.detach()
    values = (values.abs() if values.is_complex() else values).double().nan_to_num(0, 0, 0)
    tolerance = min(_SAME_NORM_EPSILONS * epsilon, _MAX_NORM_DIFFERENCE)
    return _Norms(tensor.numel(), float(values.abs().sum()), float(values.norm()), tolerance)
