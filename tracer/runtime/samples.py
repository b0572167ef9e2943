"""Takes fingerprints, and the values of tiny tensors, without waiting for a device."""

import functools
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from ranktrace._tracer.fingerprint.host import is_tiny
from ranktrace._tracer.fingerprint.placement import Placement
from ranktrace._tracer.fingerprint.plans import Plan, signature_of, suits_a_plan
from ranktrace._tracer.fingerprint.readable import PLAIN_TYPES
from ranktrace._tracer.fingerprint.tensors import Pending, fingerprint, is_readable
from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.format.heading import Heading
from ranktrace._tracer.format.schema import TINY_BYTES
from ranktrace._tracer.runtime.copies import Copies, is_copyable
from ranktrace._tracer.runtime.listing import Listing
from ranktrace._tracer.runtime.memo import Memo
from ranktrace._tracer.runtime.pieces import Named, Scattered, located, piece_finders
from ranktrace._tracer.torch_private import MetadataUnobserved

_row_of_hash = struct.Struct(f"<Q{FINGERPRINT.itemsize - 8}x").pack


class Sample:
    """Fingerprints on their way, all of one owner and one set of replicas. It holds no tensor."""

    __slots__ = ("_rows", "_values", "heading", "is_here")

    def __init__(self, heading: Heading, rows: bytes | Pending, values: bytes | Copies) -> None:
        self.heading, self._rows, self._values = heading, rows, values
        self.is_here = type(rows) is bytes and type(values) is bytes  # no device need be asked

    def ready(self) -> bool:
        parts = (self._rows, self._values)
        return self.is_here or all(isinstance(part, bytes) or part.ready() for part in parts)

    def result(self) -> tuple[bytes, bytes]:
        """Once it is `ready`: the rows of the tables `fingerprints` and `values`."""
        rows, values = self._rows, self._values
        if not isinstance(rows, bytes):
            rows = self._rows = rows.result().tobytes()
        if not isinstance(values, bytes):
            padded = (bytes(each).ljust(TINY_BYTES, b"\0") for each in values.buffers())
            values = self._values = b"".join(padded)
        self.is_here = True
        return rows, values


class _Routine(NamedTuple):
    heading: Heading
    plan: Plan | None


_routines: Memo[_Routine] = Memo()
_joined_headings: Memo[Heading] = Memo()


def sample(tensors: Iterable[Named]) -> tuple[Listing, list[Sample]]:
    """The pieces of the tensors that this rank can read, and their fingerprints as they are now."""
    listing = Listing.of(tensors)
    is_plain = PLAIN_TYPES.issuperset(map(type, listing.tensors))
    if piece_finders or not is_plain:
        listing = Listing.of(located(listing))
        is_plain = PLAIN_TYPES.issuperset(map(type, listing.tensors))
    if not listing.tensors:
        return listing, []
    with MetadataUnobserved():
        if is_plain and len(listing.roster.groups) == 1 and (found := _by_routine(listing)):
            return listing, [found]
        listing = listing.where(list(map(is_readable, listing.tensors)))
        parts = [listing.where(mask) for mask in listing.roster.groups]
        return listing, [(is_plain and _by_routine(part)) or _afresh(part) for part in parts]


def sample_of_hashes(hashes: Mapping[str, int]) -> Sample:
    """For state that is no tensor, where only equality has a meaning."""
    rows = b"".join(map(_row_of_hash, hashes.values()))
    return Sample(_heading_of_hashes(tuple(hashes)), rows, b"")


def merged(samples: Sequence[Sample]) -> Sample:
    """They are `ready`, and have one owner and one set of replicas."""
    parts = tuple([each.heading for each in samples])
    if (heading := _joined_headings.get(parts)) is None:
        heading = Heading.joined(parts)
        _joined_headings.keep(parts, heading, len(heading.tensors))
    rows, values = zip(*[each.result() for each in samples], strict=True)
    return Sample(heading, b"".join(rows), b"".join(values))


@functools.lru_cache(64)
def _heading_of_hashes(names: tuple[str, ...]) -> Heading:
    return Heading([(name, "{}") for name in names])


def _by_routine(listing: Listing) -> Sample | None:
    """None for anything unusual."""
    roster, tensors = listing.roster, listing.tensors
    if (signature := signature_of(tensors)) is None:
        return None
    last, routine = roster.last_use
    if signature != last:
        if (routine := _routines.get((roster, signature))) is None:
            if not all(t.layout is torch.strided and is_readable(t) for t in tensors):
                return None
            plan = Plan(tensors, _placements(listing)) if suits_a_plan(tensors) else None
            routine = _routines.keep(
                (roster, signature), _Routine(_heading(listing), plan), len(tensors)
            )
        roster.last_use = (signature, routine)
    heading, plan = routine
    if plan is None or (found := plan.run(tensors)) is None:
        return None
    if isinstance(found, tuple):
        return Sample(heading, *found)
    return Sample(heading, found, _tiny_values(heading, tensors))


def _afresh(listing: Listing) -> Sample:
    heading, tensors = _heading(listing), listing.tensors
    pending = fingerprint(tensors, _placements(listing))
    return Sample(heading, pending, _tiny_values(heading, tensors))


def _heading(listing: Listing) -> Heading:
    _, owner, replicas, _ = listing.roster.entries[0]
    tiny = [at for at, each in enumerate(listing.tensors) if is_copyable(each) and is_tiny(each)]
    return Heading([(named.name, named.layout) for named in listing], owner, replicas, tiny)


def _placements(listing: Listing) -> list[Placement | None]:
    return [None if isinstance(at, Scattered) else at for *_, at in listing.roster.entries]


def _tiny_values(heading: Heading, tensors: Sequence[torch.Tensor]) -> bytes | Copies:
    return Copies([tensors[position] for position in heading.tiny]) if heading.tiny else b""
