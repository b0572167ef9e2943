"""Matches collectives across ranks: the n-th call of each member of a group is one operation.

`match_collectives` is the only matching; the rules, `diff` and the report all use it. It works on
the ranks' indexes, and builds events only for the collectives that a caller asks for.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, overload

import numpy as np

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import CollectiveEvent
from ranktrace._analyzer.trace.index.collectives import (
    CollectiveArgs,
    CollectiveSignature,
    CollectiveTable,
    RecordedGroup,
    signature_of,
)
from ranktrace._analyzer.trace.index.rank_index import index_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run, is_lost_peer
from ranktrace._tracer.format.vocabulary import Kind

REDUCING = ("all_reduce", "reduce_scatter", "reduce")
SAME_RESULT_FOR_ALL = ("all_reduce", "all_gather", "broadcast")
# A payload up to this size is taken for metrics, such as a loss and some counts for the log.
MAX_METRIC_ELEMENTS = 8
_TIMEOUT_MESSAGE = re.compile(r"time(d )?out|failed to pass", re.IGNORECASE)


class ProcessGroupKey(NamedTuple):
    """Names a process group in the same way on all of its members."""

    label: str
    ranks: tuple[int, ...]  # in ascending order


class CollectiveChannel(NamedTuple):
    """Within a channel, the ranks' calls are matched by their order."""

    members: tuple[int, ...]  # in the group's own order; or the sender and the receiver
    group: str  # its label
    backend: str
    tag: int | None  # of a send and its receive; None for the collectives of a group


@dataclass(frozen=True)
class MatchedCollective:
    """The calls of all ranks that make up one collective, or a send and its receive."""

    members: tuple[int, ...]  # in the group's own order
    calls: dict[int, CollectiveEvent]  # by rank
    backend: str

    @property
    def absent(self) -> list[int]:
        """The members that never made the call, or have no trace."""
        return [rank for rank in self.members if rank not in self.calls]

    @property
    def first(self) -> CollectiveEvent:
        """The call of the lowest rank that made one."""
        return next(iter(self.calls.values()))

    @property
    def is_mismatched(self) -> bool:
        """Whether the ranks called different operations, or with different arguments."""
        return len({collective_signature(call) for call in self.calls.values()}) > 1


@dataclass(frozen=True, eq=False)
class CollectiveSequence(Sequence[MatchedCollective]):
    """The collectives of one channel, in order. Indexing it reads the steps that it needs."""

    run: Run
    channel: CollectiveChannel
    rows: dict[int, np.ndarray]  # by rank: the rows of its `CollectiveTable` in this channel

    @property
    def members(self) -> tuple[int, ...]:
        return self.channel.members

    @property
    def group_key(self) -> ProcessGroupKey:
        return ProcessGroupKey(self.channel.group, tuple(sorted(self.channel.members)))

    @property
    def is_point_to_point(self) -> bool:
        return self.channel.tag is not None

    def __len__(self) -> int:
        return max(map(len, self.rows.values()))

    @overload
    def __getitem__(self, index: int) -> MatchedCollective: ...

    @overload
    def __getitem__(self, index: slice) -> list[MatchedCollective]: ...

    def __getitem__(self, index: int | slice) -> MatchedCollective | list[MatchedCollective]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        index = range(len(self))[index]  # resolves a negative index, and raises IndexError
        calls = {}
        for number, rows in self.rows.items():
            if index < len(rows):
                calls[number] = self.run.ranks[number].of_kind(Kind.COLLECTIVE)[rows.item(index)]
        return MatchedCollective(self.members, calls, self.channel.backend)

    def signature(self, index: int) -> CollectiveSignature:
        """Return a collective's signature on the lowest rank, which must have made that call."""
        number, rows = next(iter(self.rows.items()))
        table = self._table(number)
        args_id: int = table.args_ids.item(rows.item(index))
        return table.args[args_id].signature

    def input_factors(self, index: int) -> list[float | None]:
        """Return each member's `input_factor` in a collective that all of them have called."""
        factors = []
        for number in self.members:
            table = self._table(number)
            factors.append(table.args[table.args_ids.item(self.rows[number].item(index))].factor)
        return factors

    def seqs(self, number: int) -> np.ndarray:
        """Return the sequence numbers of one rank's calls."""
        return self._table(number).seqs.take(self.rows[number])

    def complete_count(self) -> int:
        """Return how many collectives were called by every member that has a trace."""
        traced = [number for number in self.members if number in self.run.ranks]
        return min((len(self.rows.get(number, ())) for number in traced), default=len(self))

    def uneven(self) -> Iterator[MatchedCollective]:
        """Yield the collectives whose calls differ in signature, or in an all-reduce's shape."""
        ids: dict[object, int] = {}

        def id_of(args: CollectiveArgs) -> int:
            return ids.setdefault((args.signature, args.shape), len(ids))

        previous_ids = np.full(len(self), -1)  # of the last rank that made each call
        differs = np.zeros(len(self), bool)
        for number, rows in self.rows.items():
            own_ids = self._table(number).column(id_of, int).take(rows)
            others = previous_ids[: len(rows)]
            differs[: len(rows)] |= (others >= 0) & (others != own_ids)
            previous_ids[: len(rows)] = own_ids
        return (self[index] for index in np.flatnonzero(differs).tolist())

    def _table(self, number: int) -> CollectiveTable:
        return index_of(self.run.ranks[number]).collectives


@cached
def match_collectives(run: Run) -> list[CollectiveSequence]:
    """Return a sequence for each process group, and for each sender and receiver within one."""
    rows: dict[CollectiveChannel, dict[int, np.ndarray]] = defaultdict(dict)
    # If a rank receives from any sender, no send in that group can be paired by order.
    unpairable: set[tuple[str, str]] = set()
    for rank in run.ranks.values():
        table = index_of(rank).collectives
        for channel, rows_of_rank in _rows_by_channel(rank.number, table).items():
            rows[channel][rank.number] = rows_of_rank
        for args in table.args:
            group = table.groups[args.group]
            if group is not None and args.is_point_to_point and args.peer is None:
                unpairable.add((args.group, group.backend))

    sequences = []
    for channel, rows_by_rank in rows.items():
        if channel.tag is None or (channel.group, channel.backend) not in unpairable:
            sequences.append(CollectiveSequence(run, channel, rows_by_rank))
    return sequences


def _rows_by_channel(number: int, table: CollectiveTable) -> dict[CollectiveChannel, np.ndarray]:
    ids: dict[CollectiveChannel, int] = {}

    def channel_id(args: CollectiveArgs) -> int:
        channel = _channel_of(number, args, table.groups[args.group])
        return -1 if channel is None else ids.setdefault(channel, len(ids))

    row_ids = table.column(channel_id, int)
    return {channel: np.flatnonzero(row_ids == id_).astype("i4") for channel, id_ in ids.items()}


def _channel_of(
    number: int, args: CollectiveArgs, group: RecordedGroup | None
) -> CollectiveChannel | None:
    """Return the channel of a call of the rank `number`, or None if it cannot be matched."""
    if group is None:
        return None
    if not args.is_point_to_point:
        return CollectiveChannel(group.members, args.group, group.backend, None)
    if args.peer is None:
        return None
    peer = group.members[args.peer]
    pair = (number, peer) if args.operation == "send" else (peer, number)
    tag = 0 if group.backend == "nccl" else args.tag  # NCCL ignores tags
    return CollectiveChannel(pair, args.group, group.backend, tag)


def collective_signature(call: CollectiveEvent) -> CollectiveSignature:
    """Return the arguments of a call that must be the same on all ranks that take part."""
    return signature_of(call.subject, call.details)


def carries_tensors(call: CollectiveEvent) -> bool:
    """Return whether a collective moves activations, gradients or weights, not merely metrics."""
    is_large = call.details.get("elements", 0) > MAX_METRIC_ELEMENTS
    has_rows_and_columns = len(call.details.get("shape", ())) > 1
    return is_large or has_rows_and_columns or call.inside(Kind.BACKWARD) is not None


def repeats_previous_step(rank: Rank, call: CollectiveEvent) -> bool:
    """Return whether the step before made the same collective call from the same line."""
    if call.step == 0:
        return False
    signature = collective_signature(call)
    for earlier in rank.steps[call.step - 1].of_kind(Kind.COLLECTIVE):
        if collective_signature(earlier) == signature and earlier.stack == call.stack:
            return True
    return False


def has_timed_out(rank: Rank) -> bool:
    """Return whether a rank ended with the error that a collective raises when it times out."""
    error = rank.exception
    if error is None or not is_lost_peer(error):
        return False
    return _TIMEOUT_MESSAGE.search(error.details["message"]) is not None


def describe_collective(call: CollectiveEvent) -> str:
    """Return a phrase for a call, such as `all_reduce of 161 float32`."""
    details = call.details
    phrase = call.subject
    if "elements" in details:
        phrase += f" of {details['elements']:,} {details['dtype']}"
    if details.get("op", "sum") != "sum":
        phrase += f" ({details['op']})"
    if "root" in details:
        phrase += f" with root {details['root']}"
    return phrase
