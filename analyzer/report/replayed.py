"""What a kept replay says of itself, and the ops around its fault."""

from typing import Any, NamedTuple

from tracer.format.reader import Location
from tracer.format.vocabulary import Kind, Note, Role

from ..events import Event
from ..finding import Site
from ..rank import Rank
from ..run import Run
from .describe import number
from .excerpts import Excerpt, excerpts
from .labels import clipped
from .text.terminal import place

_BEFORE, _AFTER = 8, 3
_MOST_TENSORS, _MOST_SITES = 3, 3
_MATCHES = {
    "exact": "replayed exactly",
    "close": "replayed closely, but not bit for bit",
    "different": "came out differently in the replay",
}


class Op(NamedTuple):
    name: str
    module: str
    place: str
    inputs: list[tuple[str, bool]]  # a description, and whether it is finite
    outputs: list[tuple[str, bool]]
    is_fault: bool


class ReplayedFault(NamedTuple):
    kind: str
    message: str
    rank: int
    event: Event | None
    excerpts: list[Excerpt]
    ops: list[Op]


class Replayed(NamedTuple):
    step: int
    title: str
    is_exact: bool
    method: str
    of: str
    dry: range  # the steps whose computation was left out
    fault: ReplayedFault | None


def replay_note(run: Run) -> dict[str, Any] | None:
    return next(filter(None, (rank.file.note(Note.REPLAY) for rank in run.ranks.values())), None)


def dry_steps(run: Run) -> range:
    dry = (replay_note(run) or {}).get("dry")
    return range(dry[0], dry[1] + 1) if dry else range(0)


def replayed(run: Run) -> Replayed | None:
    if not (note := replay_note(run)):
        return None
    return Replayed(
        note["step"],
        f"Step {note['step']} {_MATCHES.get(note['match'], 'was replayed')}",
        note["match"] == "exact",
        note["method"],
        note["of"],
        dry_steps(run),
        note["fault"] and _fault(run, note["fault"]),
    )


def _fault(run: Run, fault: dict[str, Any]) -> ReplayedFault:
    rank = run.ranks.get(fault["rank"])
    event = next((e for e in rank.events if e.seq == fault["event"]), None) if rank else None
    sites = [Site(_location(run, event, at)) for at in fault["locations"][:_MOST_SITES]]
    return ReplayedFault(
        fault["kind"],
        clipped(fault["message"], 2000),
        fault["rank"],
        event,
        excerpts(run, sites),
        _around(run, rank, event) if rank and event else [],
    )


def _location(run: Run, event: Event | None, at: dict[str, Any]) -> Location:
    """The note's paths may be short ones, and sources go by the whole path."""
    named = (each for rank in run.ranks.values() for each in rank.file.named_notes(Note.SOURCE))
    file = next((each for each in named if run.short_path(each) == at["file"]), at["file"])
    frames = (frame for frame in (event.stack if event else ()) if frame[:2] == (file, at["line"]))
    return next(frames, Location(file, at["line"], "<module>"))


def _around(run: Run, rank: Rank, fault: Event) -> list[Op]:
    """Ops that only make a view read no tensor, and would crowd out those that tell something."""
    ops = [
        event
        for event in rank.steps[fault.step].events
        if event is fault or (event.kind == Kind.OP and event.readings)
    ]
    index = ops.index(fault)
    return [
        Op(
            op.name,
            " ".join(filter(None, [op.details.get("module"), _node(op)])),
            place(run, op.stack[0]) if op.stack else "",
            _described(op, Role.INNER_INPUT),
            _described(op, Role.INNER_OUTPUT),
            op is fault,
        )
        for op in ops[max(index - _BEFORE, 0) : index + _AFTER + 1]
    ]


def _node(op: Event) -> str:
    return f"({op.details['node']})" if op.details.get("node") else ""


def _described(op: Event, role: Role) -> list[tuple[str, bool]]:
    """Where there are too many, those that are not finite stay."""
    tensors = list(op.tensors(role).values())
    telling = sorted(range(len(tensors)), key=lambda index: tensors[index].is_finite)
    described = []
    for tensor in (tensors[index] for index in sorted(telling[:_MOST_TENSORS])):
        size = f"max {number(float(tensor.fingerprint['max_abs']))}"
        count = int(tensor.fingerprint["nonfinite"])
        shape = str(tensor.layout["shape"]).replace(" ", "")
        text = f"{tensor.layout['dtype']}{shape} {f'{count:,} NaN or Inf' if count else size}"
        described.append((text, not count))
    more = len(tensors) - len(described)
    return described + [(f"and {more} more", True)] * bool(more)
