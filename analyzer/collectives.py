"""Matches the ranks' collectives: the n-th call of each member of a group is one operation."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any

from tracer.format.vocabulary import Kind, Note

from .events import Event
from .rank import Rank
from .remembering import remembered
from .run import Run, is_lost_peer

POINT_TO_POINT = ("send", "recv")
REDUCING = ("all_reduce", "reduce_scatter", "reduce")
SCALAR = 8  # elements, as in a loss and some counts that are averaged for the log
_TIMEOUT = re.compile(r"time(d )?out|failed to pass", re.IGNORECASE)

# The members, the group's label and backend, and the tag of a send.
_Channel = tuple[tuple[int, ...], str, str, int | None]


@dataclass(frozen=True)
class Meeting:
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
        return len({signature(call) for call in self.calls.values()}) > 1


def signature(call: Event) -> tuple[object, ...]:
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


@remembered
def meetings(run: Run) -> list[list[Meeting]]:
    """One sequence for each group, and for each pair of ranks that send and receive."""
    calls: dict[_Channel, dict[int, list[Event]]] = defaultdict(lambda: defaultdict(list))
    unpaired = set()
    for rank in run.ranks.values():
        for call, group in _calls_with_groups(rank):
            members, channel = tuple(group["ranks"]), (call.details["group"], group["backend"])
            if call.subject not in POINT_TO_POINT:
                calls[members, *channel, None][rank.number].append(call)
            elif "peer" not in call.details:  # it receives from any rank
                unpaired.add(channel)
            else:
                pair = (rank.number, members[call.details["peer"]])
                pair = pair if call.subject == "send" else (pair[1], pair[0])
                tag = 0 if group["backend"] == "nccl" else call.details.get("tag", 0)  # it has none
                calls[pair, *channel, tag][rank.number].append(call)
    sequences = []
    for (members, label, backend, tag), by_rank in calls.items():
        if tag is None or (label, backend) not in unpaired:
            rows = (zip(by_rank, row, strict=True) for row in zip_longest(*by_rank.values()))
            sequences.append(
                [Meeting(members, {r: call for r, call in row if call}, backend) for row in rows]
            )
    return sequences


def _calls_with_groups(rank: Rank) -> Iterator[tuple[Event, dict[str, Any]]]:
    for call in rank.of_kind(Kind.COLLECTIVE):
        if group := rank.file.note(Note.GROUP + call.details["group"]):
            yield call, group


def carries_tensors(call: Event) -> bool:
    """Activations, gradients or weights, and not merely metrics."""
    is_large = call.details.get("elements", 0) > SCALAR
    return is_large or len(call.details.get("shape", ())) > 1 or bool(call.inside(Kind.BACKWARD))


def is_routine(rank: Rank, call: Event) -> bool:
    """Whether the step before made the same call from the same line."""
    before = rank.steps[call.step - 1].of_kind(Kind.COLLECTIVE) if call.step else []
    return any(signature(each) == signature(call) and each.stack == call.stack for each in before)


@dataclass(frozen=True)
class Wait:
    """A meeting that some ranks wait in, and that others never came to."""

    meeting: Meeting
    waiting: list[Rank]
    absent: list[Rank]

    @property
    def since(self) -> float:
        return max(self.meeting.calls[rank.number].start_ns for rank in self.waiting) / 1e9

    @property
    def seconds(self) -> float:
        return max(rank.last_alive for rank in self.waiting) - self.since


@remembered
def open_waits(run: Run) -> list[Wait]:
    """The first of each sequence. That a call returned proves nothing: NCCL only enqueues it."""
    awaited = {wait.link for rank in run.ranks.values() for wait in rank.of_kind(Kind.WAIT)}

    def waits_in(rank: Rank, call: Event) -> bool:
        is_only_posted = call.details.get("direct") and call not in awaited
        # A trace that stops while its peers go on shows a full disk and no hang.
        return not (rank.ended_well or is_only_posted or rank.step_count > call.step + 2)

    def waits(sequence: list[Meeting]) -> Iterator[Wait]:
        for meeting in sequence:
            if absent := [run.ranks[number] for number in meeting.absent if number in run.ranks]:
                present = [run.ranks[number] for number in meeting.calls]
                if waiting := [r for r in present if waits_in(r, meeting.calls[r.number])]:
                    yield Wait(meeting, waiting, absent)

    return [wait for sequence in meetings(run) for wait in islice(waits(sequence), 1)]


def has_timed_out(rank: Rank) -> bool:
    error = rank.exception
    return bool(error and is_lost_peer(error) and _TIMEOUT.search(error.details["message"]))


def describe_call(call: Event) -> str:
    """`all_reduce of 161 float32`."""
    details = call.details
    payload = f" of {details['elements']:,} {details['dtype']}" if "elements" in details else ""
    operation = f" ({details['op']})" if details.get("op", "sum") != "sum" else ""
    root = f" with root {details['root']}" if "root" in details else ""
    return f"{call.subject}{payload}{operation}{root}"
