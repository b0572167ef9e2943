"""Takes the fingerprints of named tensors, and the values of tiny ones, for `Recorder.read`.

Nothing here waits for a device: the result may be pending, and is written once it has arrived.
The same tensors are read in every step, so how to read them is cached as a recipe.
"""

import functools
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from ranktrace._tracer.fingerprint.deferred import DeviceBatch
from ranktrace._tracer.fingerprint.host import is_tiny
from ranktrace._tracer.fingerprint.placement import Placement
from ranktrace._tracer.fingerprint.plans import TensorPlan, signature_of, suits_a_plan
from ranktrace._tracer.fingerprint.readable import PLAIN_TYPES, is_readable
from ranktrace._tracer.fingerprint.ring import Slot
from ranktrace._tracer.fingerprint.tensors import PendingFingerprints, fingerprint
from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.format.writing.reading_header import ReadingHeader
from ranktrace._tracer.runtime.tensors.host_copies import is_copyable
from ranktrace._tracer.runtime.tensors.named import (
    NamedTensor,
    Scattered,
    locate_pieces,
    piece_finders,
)
from ranktrace._tracer.runtime.tensors.tensor_list import TensorBoundedCache, TensorList
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved

# A row of the table `fingerprints` that holds a 64-bit hash and is otherwise zero.
_row_of_hash = struct.Struct(f"<Q{FINGERPRINT.itemsize - 8}x").pack


class FingerprintRows:
    """The fingerprints of tensors of one owner and one set of replicas. It holds no tensor."""

    __slots__ = ("_pending", "_result", "heading", "is_on_host")

    def __init__(
        self,
        heading: ReadingHeader,
        rows: bytes | DeviceBatch | PendingFingerprints,
        values: bytes = b"",
    ) -> None:
        """Pending `rows` bring their own values."""
        self.heading = heading
        self._pending: DeviceBatch | PendingFingerprints | None = None
        if isinstance(rows, bytes):
            self._result = (rows, values)
        else:
            self._pending = rows
        self.is_on_host = self._pending is None  # complete from the start

    def ready(self) -> bool:
        """Return whether the device has sent everything. Any thread may ask, at any time."""
        pending = self._pending
        return pending is None or pending.ready()

    def slot_in_ring(self) -> Slot | None:
        """Return where work that is queued next on the same stream can read the rows, if it can."""
        pending = self._pending
        return pending.slot_of_rows() if isinstance(pending, DeviceBatch) else None

    def result(self) -> tuple[bytes, bytes]:
        """Return the rows for the tables `fingerprints` and `values`. They must be `ready`."""
        pending = self._pending
        if pending is not None:
            self._result = pending.packed()
            self._pending = None
        return self._result


class _Recipe(NamedTuple):
    """All that can be prepared for reading tensors of given names, shapes and dtypes."""

    heading: ReadingHeader
    plan: TensorPlan | None


_recipes: TensorBoundedCache[_Recipe] = TensorBoundedCache()
_joined_headings: TensorBoundedCache[ReadingHeader] = TensorBoundedCache()


def take_fingerprints(tensors: Iterable[NamedTensor]) -> tuple[TensorList, list[FingerprintRows]]:
    """Return the pieces of the tensors that this rank can read, and their fingerprints."""
    pieces = TensorList.of(tensors)
    is_plain = PLAIN_TYPES.issuperset(map(type, pieces.tensors))
    if piece_finders or not is_plain:
        pieces = TensorList.of(locate_pieces(pieces))
        is_plain = PLAIN_TYPES.issuperset(map(type, pieces.tensors))
    if not pieces.tensors:
        return pieces, []
    with MetadataUnobserved():
        if is_plain and len(pieces.keys.groups) == 1:  # the usual case
            rows = _read_by_recipe(pieces)
            if rows:
                return pieces, [rows]
        pieces = pieces.where(list(map(is_readable, pieces.tensors)))
        fingerprints = []
        for mask in pieces.keys.groups:
            group = pieces.where(mask)
            rows = _read_by_recipe(group) if is_plain else None
            fingerprints.append(rows or _read_without_recipe(group))
        return pieces, fingerprints


def rows_of_hashes(hashes: Mapping[str, int]) -> FingerprintRows:
    """Return fingerprints for state that is not a tensor, where only equality has a meaning."""
    rows = b"".join(map(_row_of_hash, hashes.values()))
    return FingerprintRows(_heading_of_hashes(tuple(hashes)), rows, b"")


def merge_rows(parts: Sequence[FingerprintRows]) -> FingerprintRows:
    """Concatenate fingerprints that are `ready`, and have one owner and one set of replicas."""
    headings = tuple([part.heading for part in parts])
    heading = _joined_headings.get(headings)
    if heading is None:
        heading = ReadingHeader.joined(headings)
        _joined_headings.keep(headings, heading, len(heading.tensors))
    rows, values = zip(*[part.result() for part in parts], strict=True)
    return FingerprintRows(heading, b"".join(rows), b"".join(values))


@functools.lru_cache(64)
def _heading_of_hashes(names: tuple[str, ...]) -> ReadingHeader:
    return ReadingHeader([(name, "{}") for name in names])


def _read_by_recipe(pieces: TensorList) -> FingerprintRows | None:
    """Take the fast path, or return None if any tensor is too unusual for it."""
    keys, tensors = pieces.keys, pieces.tensors
    signature = signature_of(tensors)
    if signature is None:
        return None
    last_signature, recipe = keys.last_use
    if signature != last_signature:
        recipe = _recipes.get((keys, signature))
        if recipe is None:
            if not all(t.layout is torch.strided and is_readable(t) for t in tensors):
                return None
            plan = TensorPlan(tensors, _placements(pieces)) if suits_a_plan(tensors) else None
            recipe = _recipes.keep((keys, signature), _Recipe(_heading(pieces), plan), len(tensors))
        keys.last_use = (signature, recipe)
    heading, plan = recipe
    if plan is None:
        return None
    result = plan.run(tensors)
    if result is None:
        return None
    if isinstance(result, tuple):  # computed on the host, with the tiny values
        return FingerprintRows(heading, *result)
    return FingerprintRows(heading, result)


def _read_without_recipe(pieces: TensorList) -> FingerprintRows:
    heading = _heading(pieces)
    return FingerprintRows(heading, fingerprint(pieces.tensors, _placements(pieces), heading.tiny))


def _heading(pieces: TensorList) -> ReadingHeader:
    _, owner, replicas, _ = pieces.keys.entries[0]
    tiny = [index for index, t in enumerate(pieces.tensors) if is_copyable(t) and is_tiny(t)]
    return ReadingHeader([(piece.name, piece.layout) for piece in pieces], owner, replicas, tiny)


def _placements(pieces: TensorList) -> list[Placement | None]:
    entries = pieces.keys.entries
    return [None if isinstance(placement, Scattered) else placement for *_, placement in entries]
