"""Matches the ranks' collectives: the n-th call of each member of a group is one operation."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import numpy as np

from ranktrace._analyzer.trace.cache import cached, cross_rank_summary
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run, is_lost_peer
from ranktrace._tracer.format.vocabulary import Kind, Note

POINT_TO_POINT = ("send", "recv")
REDUCING = ("all_reduce", "reduce_scatter", "reduce")
SAME_RESULT_FOR_ALL = ("all_reduce", "all_gather", "broadcast")
MAX_METRIC_ELEMENTS = 8  # elements, as in a loss and some counts that are averaged for the log
_TIMEOUT = re.compile(r"time(d )?out|failed to pass", re.IGNORECASE)

# The members, the group's label and backend, and the tag of a send.
_Channel = tuple[tuple[int, ...], str, str, int | None]
_CALL = np.dtype([("step", "i4"), ("seq", "i8"), ("form", "i4")])


@dataclass(frozen=True)
class MatchedCollective:
    """A collective, or a send with its receive."""

    members: tuple[int, ...]  # in the group's own order
    calls: dict[int, Event]  # by rank
    backend: str

    @property
    def absent(self) -> list[int]:
        return [rank for rank in self.members if rank not in self.calls]

    @property
    def first(self) -> Event:
        return next(iter(self.calls.values()))

    @property
    def is_mismatched(self) -> bool:
        return len({collective_signature(call) for call in self.calls.values()}) > 1


def collective_signature(call: Event) -> tuple[object, ...]:
    """What must be the same on all sides."""
    details = call.details
    name = "send" if call.subject == "recv" else call.subject
    # The others may have shares of different sizes, or a payload on the root alone.
    if name not in ("all_reduce", "broadcast", "reduce", "send"):
        return name, details.get("root"), details.get("op")
    return (
        name,
        details.get("root"),
        details.get("op"),
        details.get("dtype"),
        details.get("elements"),
    )


class _Calls(NamedTuple):
    """A rank's."""

    by_channel: dict[_Channel, np.ndarray]
    forms: list[tuple[tuple[object, ...], tuple[int, ...]]]  # signature, all-reduce's shape
    unpaired: set[tuple[str, str]]  # the groups in which it receives from any rank


@dataclass(frozen=True, eq=False)
class CollectiveSequence(Sequence[MatchedCollective]):
    """The meetings of a group, or of a pair of ranks. Only those asked for are read."""

    run: Run
    members: tuple[int, ...]
    backend: str
    calls: dict[int, np.ndarray]  # by rank

    def __len__(self) -> int:
        return max(map(len, self.calls.values()))

    @overload
    def __getitem__(self, index: int) -> MatchedCollective: ...

    @overload
    def __getitem__(self, index: slice) -> list[MatchedCollective]: ...

    def __getitem__(self, index: int | slice) -> MatchedCollective | list[MatchedCollective]:
        if isinstance(at := range(len(self))[index], range):
            return [self[each] for each in at]
        rows = {number: calls.item(at) for number, calls in self.calls.items() if at < len(calls)}
        calls = {n: self.run.ranks[n].event(step, seq) for n, (step, seq, _) in rows.items()}
        return MatchedCollective(self.members, calls, self.backend)

    def signature(self, index: int) -> tuple[object, ...]:
        """On the lowest rank, which must have come to that meeting."""
        number, calls = next(iter(self.calls.items()))
        return _calls(self.run.ranks[number]).forms[int(calls["form"][index])][0]

    def incomplete(self, first: int) -> Iterator[MatchedCollective]:
        """Those that a member with a trace never came to, and all from the index `first`."""
        traced = [number for number in self.members if number in self.run.ranks]
        start = min((len(self.calls.get(number, ())) for number in traced), default=len(self))
        return (self[index] for index in range(min(start, first), len(self)))

    def uneven(self) -> Iterator[MatchedCollective]:
        """Those whose calls differ in their signatures, or in the shapes of an all-reduce."""
        numbers: dict[object, int] = {}
        seen, differ = np.full(len(self), -1), np.zeros(len(self), bool)
        for number, calls in self.calls.items():
            forms = _calls(self.run.ranks[number]).forms
            own = np.array([numbers.setdefault(each, len(numbers)) for each in forms])[
                calls["form"]
            ]
            differ[: len(own)] |= (seen[: len(own)] >= 0) & (seen[: len(own)] != own)
            seen[: len(own)] = own
        return (self[index] for index in np.flatnonzero(differ).tolist())


@cached
def match_collectives(run: Run) -> list[CollectiveSequence]:
    """One series for each group, and for each pair of ranks that send and receive."""
    calls: dict[_Channel, dict[int, np.ndarray]] = defaultdict(dict)
    for rank in run.ranks.values():
        for channel, each in _calls(rank).by_channel.items():
            calls[channel][rank.number] = each
    unpaired = {group for rank in run.ranks.values() for group in _calls(rank).unpaired}
    return [
        CollectiveSequence(run, members, backend, by_rank)
        for (members, label, backend, tag), by_rank in calls.items()
        if tag is None or (label, backend) not in unpaired
    ]


@cross_rank_summary
def _calls(rank: Rank) -> _Calls:
    calls: dict[_Channel, list[tuple[int, int, int]]] = defaultdict(list)
    forms: dict[tuple[tuple[object, ...], tuple[int, ...]], int] = {}
    unpaired = set()
    for call, group in _calls_with_groups(rank):
        members, channel = tuple(group["ranks"]), (call.details["group"], group["backend"])
        shape = tuple(call.details.get("shape", ())) if call.subject == "all_reduce" else ()
        row = (
            call.step,
            call.seq,
            forms.setdefault((collective_signature(call), shape), len(forms)),
        )
        if call.subject not in POINT_TO_POINT:
            calls[members, *channel, None].append(row)
        elif "peer" not in call.details:
            unpaired.add(channel)
        else:
            pair = (rank.number, members[call.details["peer"]])
            pair = pair if call.subject == "send" else (pair[1], pair[0])
            tag = 0 if group["backend"] == "nccl" else call.details.get("tag", 0)  # it has none
            calls[pair, *channel, tag].append(row)
    return _Calls({key: np.array(each, _CALL) for key, each in calls.items()}, [*forms], unpaired)


def _calls_with_groups(rank: Rank) -> Iterator[tuple[Event, dict[str, Any]]]:
    for call in rank.of_kind(Kind.COLLECTIVE):
        if group := rank.file.note(Note.GROUP + call.details["group"]):
            yield call, group


def calls_by_group(rank: Rank) -> dict[str, list[Event]]:
    """By the group's label, without sends and receives."""
    found: dict[str, list[Event]] = {}
    for call in rank.of_kind(Kind.COLLECTIVE):
        if call.subject not in POINT_TO_POINT:
            found.setdefault(call.details["group"], []).append(call)
    return found


def carries_tensors(call: Event) -> bool:
    """Activations, gradients or weights, and not merely metrics."""
    is_large = call.details.get("elements", 0) > MAX_METRIC_ELEMENTS
    return is_large or len(call.details.get("shape", ())) > 1 or bool(call.inside(Kind.BACKWARD))


def repeats_previous_step(rank: Rank, call: Event) -> bool:
    """Whether the step before made the same call from the same line."""
    before = rank.steps[call.step - 1].of_kind(Kind.COLLECTIVE) if call.step else []
    return any(
        collective_signature(each) == collective_signature(call) and each.stack == call.stack
        for each in before
    )


def has_timed_out(rank: Rank) -> bool:
    error = rank.exception
    return bool(error and is_lost_peer(error) and _TIMEOUT.search(error.details["message"]))


def describe_collective(call: Event) -> str:
    """`all_reduce of 161 float32`."""
    details = call.details
    payload = f" of {details['elements']:,} {details['dtype']}" if "elements" in details else ""
    operation = f" ({details['op']})" if details.get("op", "sum") != "sum" else ""
    root = f" with root {details['root']}" if "root" in details else ""
    return f"{call.subject}{payload}{operation}{root}"
