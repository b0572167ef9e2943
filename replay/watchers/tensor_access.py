"""Notes the ops that read or write certain weights, buffers or their gradients."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ranktrace._replay.mailbox import Sighting
from ranktrace._replay.watchers.observe import plain_tensors, sighting
from ranktrace._tracer.fingerprint.readable import extent_of
from ranktrace._tracer.fingerprint.tensors import fingerprint
from ranktrace._tracer.runtime.levels.op_calls import OpCall, computes_values
from ranktrace._tracer.runtime.models.weights import gradients_of
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces
from ranktrace._tracer.torch_private.tensors import operators_unobserved, storage_key

_MOST_TOUCHES = 2000
_NOWHERE: Sighting = {"module": "", "stack": (), "event": None, "number": 0}


class _Extent(NamedTuple):
    storage: int
    start: int
    stop: int

    def overlaps(self, other: "_Extent") -> bool:
        return self.storage == other.storage and self.start < other.stop and other.start < self.stop


class Touches:
    """An `OpWatcher`. A write is known by the hash, since some ops do not declare theirs."""

    def __init__(self, recorder: Recorder, names: list[str]) -> None:
        self._recorder, self._names = recorder, set(names)
        self.seen: list[Sighting] = []
        self._count = 0
        self._holders: list[NamedTensor] = []
        self._generation = -1
        self._hashes: dict[tuple[str, str], int] = {}
        self._makers: dict[int, Sighting] = {}  # of storages, in backward
        self._look_at_all(None)

    def before(self, call: OpCall) -> None:
        self._count += 1
        self._look_at_all(call)

    def after(self, call: OpCall, result: Any) -> None:
        if not computes_values(call.func):
            return
        with operators_unobserved():
            seen = sighting(call, self._count)
            used = [_extent(each) for each in plain_tensors([call.args, call.kwargs])]
            written = [_extent(each) for each in plain_tensors(call.arguments(written=True))]
            for part, piece in self._tracked():
                extent = _extent(piece.tensor)
                if any(map(extent.overlaps, used)):
                    wrote = any(map(extent.overlaps, written))
                    self._look(part, piece, seen, "write" if wrote else "read")
            if call.node:
                self._makers |= {storage_key(each): seen for each in plain_tensors(result)}

    def _look_at_all(self, coming: OpCall | None) -> None:
        """Finds new gradients, and writes that no op made. Those have no `op`."""
        unseen = (sighting(coming, self._count) if coming else _NOWHERE) | {"op": "", "node": ""}
        with operators_unobserved():
            for part, piece in self._tracked():
                if (part, piece.name) in self._hashes:
                    self._look(part, piece, unseen, "")
                elif maker := self._makers.get(storage_key(piece.tensor)):
                    self._look(part, piece, maker, "write")
                else:
                    self._look(part, piece, unseen, "found")

    def _look(self, part: str, piece: NamedTensor, seen: Sighting, action: str) -> None:
        key, digest = (part, piece.name), int(fingerprint([piece.tensor]).result()["hash"][0])
        action = action if self._hashes.get(key, digest) == digest else "write"
        self._hashes[key] = digest
        if action and len(self.seen) < _MOST_TOUCHES:
            facts = {"tensor": piece.name, "part": part, "action": action, "hash": digest}
            self.seen.append(seen | facts)

    def _tracked(self) -> Iterator[tuple[str, NamedTensor]]:
        catalog = self._recorder.catalog
        if self._names and (self._generation != catalog.generation or not self._holders):
            self._generation = catalog.generation
            self._holders = [
                named
                for named in (*catalog.all_parameters(), *catalog.all_buffers())
                if any(piece.name in self._names for piece in local_pieces([named]))
            ]
        for part, tensors in (("value", self._holders), ("gradient", gradients_of(self._holders))):
            present = {p.name: p for p in local_pieces(tensors) if plain_tensors(p.tensor)}
            for name in self._names:
                if name in present and present[name].tensor.layout is torch.strided:
                    yield part, present[name]
                else:
                    self._hashes.pop((part, name), None)


def _extent(tensor: torch.Tensor) -> _Extent:
    start, size = int(tensor.storage_offset()), tensor.itemsize
    return _Extent(storage_key(tensor), start * size, (start + extent_of(tensor)) * size)
