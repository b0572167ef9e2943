"""Takes fingerprints, and the values of tiny tensors, without waiting for a device."""

import functools
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from ranktrace._tracer.fingerprint.host import is_tiny
from ranktrace._tracer.fingerprint.placement import Placement
from ranktrace._tracer.fingerprint.plans import TensorPlan, signature_of, suits_a_plan
from ranktrace._tracer.fingerprint.readable import PLAIN_TYPES
from ranktrace._tracer.fingerprint.tensors import Pending, fingerprint, is_readable
from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.format.schema import TINY_BYTES
from ranktrace._tracer.format.writing.heading import ReadingHeader
from ranktrace._tracer.runtime.tensors.host_copies import HostCopies, is_copyable
from ranktrace._tracer.runtime.tensors.memo import TensorBoundedCache
from ranktrace._tracer.runtime.tensors.named import (
    NamedTensor,
    Scattered,
    locate_pieces,
    piece_finders,
)
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved

_row_of_hash = struct.Struct(f"<Q{FINGERPRINT.itemsize - 8}x").pack


class FingerprintRows:
    """Fingerprints on their way, all of one owner and one set of replicas. It holds no tensor."""

    __slots__ = ("_rows", "_values", "heading", "is_on_host")

    def __init__(
        self, heading: ReadingHeader, rows: bytes | Pending, values: bytes | HostCopies
    ) -> None:
        self.heading, self._rows, self._values = heading, rows, values
        self.is_on_host = type(rows) is bytes and type(values) is bytes  # no device need be asked

    def ready(self) -> bool:
        parts = (self._rows, self._values)
        return self.is_on_host or all(isinstance(part, bytes) or part.ready() for part in parts)

    def result(self) -> tuple[bytes, bytes]:
        """Once it is `ready`: the rows of the tables `fingerprints` and `values`."""
        rows, values = self._rows, self._values
        if not isinstance(rows, bytes):
            rows = self._rows = rows.result().tobytes()
        if not isinstance(values, bytes):
            padded = (bytes(each).ljust(TINY_BYTES, b"\0") for each in values.buffers())
            values = self._values = b"".join(padded)
        self.is_on_host = True
        return rows, values


class _Routine(NamedTuple):
    heading: ReadingHeader
    plan: TensorPlan | None


_routines: TensorBoundedCache[_Routine] = TensorBoundedCache()
_joined_headings: TensorBoundedCache[ReadingHeader] = TensorBoundedCache()


def take_fingerprints(tensors: Iterable[NamedTensor]) -> tuple[TensorList, list[FingerprintRows]]:
    """The pieces of the tensors that this rank can read, and their fingerprints as they are now."""
    listing = TensorList.of(tensors)
    is_plain = PLAIN_TYPES.issuperset(map(type, listing.tensors))
    if piece_finders or not is_plain:
        listing = TensorList.of(locate_pieces(listing))
        is_plain = PLAIN_TYPES.issuperset(map(type, listing.tensors))
    if not listing.tensors:
        return listing, []
    with MetadataUnobserved():
        if is_plain and len(listing.roster.groups) == 1 and (found := _by_routine(listing)):
            return listing, [found]
        listing = listing.where(list(map(is_readable, listing.tensors)))
        parts = [listing.where(mask) for mask in listing.roster.groups]
        return listing, [(is_plain and _by_routine(part)) or _afresh(part) for part in parts]


def rows_of_hashes(hashes: Mapping[str, int]) -> FingerprintRows:
    """For state that is no tensor, where only equality has a meaning."""
    rows = b"".join(map(_row_of_hash, hashes.values()))
    return FingerprintRows(_heading_of_hashes(tuple(hashes)), rows, b"")


def merge_rows(samples: Sequence[FingerprintRows]) -> FingerprintRows:
    """They are `ready`, and have one owner and one set of replicas."""
    parts = tuple([each.heading for each in samples])
    if (heading := _joined_headings.get(parts)) is None:
        heading = ReadingHeader.joined(parts)
        _joined_headings.keep(parts, heading, len(heading.tensors))
    rows, values = zip(*[each.result() for each in samples], strict=True)
    return FingerprintRows(heading, b"".join(rows), b"".join(values))


@functools.lru_cache(64)
def _heading_of_hashes(names: tuple[str, ...]) -> ReadingHeader:
    return ReadingHeader([(name, "{}") for name in names])


def _by_routine(listing: TensorList) -> FingerprintRows | None:
    """None for anything unusual."""
    roster, tensors = listing.roster, listing.tensors
    if (signature := signature_of(tensors)) is None:
        return None
    last, routine = roster.last_use
    if signature != last:
        if (routine := _routines.get((roster, signature))) is None:
            if not all(t.layout is torch.strided and is_readable(t) for t in tensors):
                return None
            plan = TensorPlan(tensors, _placements(listing)) if suits_a_plan(tensors) else None
            routine = _routines.keep(
                (roster, signature), _Routine(_heading(listing), plan), len(tensors)
            )
        roster.last_use = (signature, routine)
    heading, plan = routine
    if plan is None or (found := plan.run(tensors)) is None:
        return None
    if isinstance(found, tuple):
        return FingerprintRows(heading, *found)
    return FingerprintRows(heading, found, _tiny_values(heading, tensors))


def _afresh(listing: TensorList) -> FingerprintRows:
    heading, tensors = _heading(listing), listing.tensors
    pending = fingerprint(tensors, _placements(listing))
    return FingerprintRows(heading, pending, _tiny_values(heading, tensors))


def _heading(listing: TensorList) -> ReadingHeader:
    _, owner, replicas, _ = listing.roster.entries[0]
    tiny = [at for at, each in enumerate(listing.tensors) if is_copyable(each) and is_tiny(each)]
    return ReadingHeader([(named.name, named.layout) for named in listing], owner, replicas, tiny)


def _placements(listing: TensorList) -> list[Placement | None]:
    return [None if isinstance(at, Scattered) else at for *_, at in listing.roster.entries]


def _tiny_values(heading: ReadingHeader, tensors: Sequence[torch.Tensor]) -> bytes | HostCopies:
    return HostCopies([tensors[position] for position in heading.tiny]) if heading.tiny else b""
