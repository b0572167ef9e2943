"""Lists the ops that read or write certain weights and buffers, or their gradients.

The agent uses this for the tensors that a finding names. A write is recognised by a change of the
tensor's hash as well as by the op's schema, since some ops do not declare their writes, and NumPy
or native code can write without any op.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch

from ranktrace._replay.watchers.observe import dense_tensors, observe_op
from ranktrace._replay.watchers.records import ObservedOp, TensorAccess
from ranktrace._tracer.fingerprint.readable import extent_of
from ranktrace._tracer.fingerprint.tensors import fingerprint
from ranktrace._tracer.runtime.levels.op_calls import OpCall, computes_values
from ranktrace._tracer.runtime.models.weights import gradients_of
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces
from ranktrace._tracer.torch_private.tensors import operators_unobserved, storage_key

# Keeps the agent's report small when a tensor is used in a long loop.
_MAX_ACCESSES = 2000

_Part = Literal["value", "gradient"]
_Action = Literal["read", "write", "found"]


class _ByteRange(NamedTuple):
    """The bytes of a storage that a tensor spans."""

    storage: int
    start: int
    stop: int

    def overlaps(self, other: "_ByteRange") -> bool:
        return self.storage == other.storage and self.start < other.stop and other.start < self.stop


class TensorAccessWatcher:
    """An `OpWatcher` that gathers, in `accesses`, what happens to the tensors with these names."""

    def __init__(self, recorder: Recorder, names: list[str]) -> None:
        self.accesses: list[TensorAccess] = []
        self._recorder = recorder
        self._names = set(names)
        self._op_count = 0
        self._holders: list[NamedTensor] = []  # the parameters and buffers that contain them
        self._catalog_generation = -1  # when `_holders` was looked up
        self._hashes: dict[tuple[_Part, str], int] = {}  # the latest, by part and name
        self._backward_ops: dict[int, ObservedOp] = {}  # by the storage key of their results
        self._check_between_ops(ObservedOp(number=0))

    def before(self, call: OpCall) -> None:
        self._op_count += 1
        self._check_between_ops(replace(observe_op(call, self._op_count), op="", node=""))

    def after(self, call: OpCall, result: Any) -> None:
        if not computes_values(call.func):
            return
        with operators_unobserved():
            op = observe_op(call, self._op_count)
            used = [_byte_range(each) for each in dense_tensors([call.args, call.kwargs])]
            written = [_byte_range(each) for each in dense_tensors(call.arguments(written=True))]
            for part, named in self._tracked_tensors():
                tracked = _byte_range(named.tensor)
                if any(map(tracked.overlaps, used)):
                    is_written = any(map(tracked.overlaps, written))
                    self._note(part, named, op, "write" if is_written else "read")
            if call.node:
                for tensor in dense_tensors(result):
                    self._backward_ops[storage_key(tensor)] = op

    def _check_between_ops(self, place: ObservedOp) -> None:
        """Note new gradients, and writes that no op made. `place` is where the program is now."""
        with operators_unobserved():
            for part, named in self._tracked_tensors():
                if (part, named.name) in self._hashes:
                    self._note(part, named, place, None)
                elif producer := self._backward_ops.get(storage_key(named.tensor)):
                    self._note(part, named, producer, "write")
                else:
                    self._note(part, named, place, "found")

    def _note(
        self, part: _Part, named: NamedTensor, op: ObservedOp, action: _Action | None
    ) -> None:
        """Add an access. It is a write if the tensor has changed, whatever `action` says."""
        key = (part, named.name)
        digest = int(fingerprint([named.tensor]).result()["hash"][0])
        if self._hashes.get(key, digest) != digest:
            action = "write"
        self._hashes[key] = digest
        if action and len(self.accesses) < _MAX_ACCESSES:
            self.accesses.append(
                TensorAccess(**vars(op), tensor=named.name, part=part, action=action, hash=digest)
            )

    def _tracked_tensors(self) -> Iterator[tuple[_Part, NamedTensor]]:
        """Yield the values and gradients that exist now, and forget those that do not."""
        self._refresh_holders()
        parts: dict[_Part, Iterable[NamedTensor]] = {
            "value": self._holders,
            "gradient": gradients_of(self._holders),
        }
        for part, tensors in parts.items():
            present = {p.name: p for p in local_pieces(tensors) if dense_tensors(p.tensor)}
            for name in self._names:
                if name in present and present[name].tensor.layout is torch.strided:
                    yield part, present[name]
                else:
                    self._hashes.pop((part, name), None)

    def _refresh_holders(self) -> None:
        catalog = self._recorder.catalog
        is_current = self._holders and self._catalog_generation == catalog.generation
        if is_current or not self._names:
            return
        self._catalog_generation = catalog.generation
        self._holders = []
        for named in (*catalog.all_parameters(), *catalog.all_buffers()):
            if any(piece.name in self._names for piece in local_pieces([named])):
                self._holders.append(named)


def _byte_range(tensor: torch.Tensor) -> _ByteRange:
    start = int(tensor.storage_offset())
    stop = start + extent_of(tensor)
    return _ByteRange(storage_key(tensor), start * tensor.itemsize, stop * tensor.itemsize)
