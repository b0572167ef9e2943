"""What a kept replay says of itself, and the ops around its fault."""

from typing import Any, NamedTuple

from ranktrace._analyzer.report.content.describe import describe_run, format_number
from ranktrace._analyzer.report.content.formatting import truncated
from ranktrace._analyzer.report.content.run import ReportTable, TableRow, bounded_table
from ranktrace._analyzer.report.content.source import SourceExcerpt, source_excerpts
from ranktrace._analyzer.report.text.terminal import format_location
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.reading.reader import Location
from ranktrace._tracer.format.vocabulary import Kind, Note, Role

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
    message: str
    rank: int
    event: Event | None
    excerpts: list[SourceExcerpt]
    ops: list[Op]


class ReplaySummary(NamedTuple):
    step: int
    title: str
    is_exact: bool
    method: str
    of: str
    dry: range  # the steps whose computation was left out
    fault: ReplayedFault | None
    touches: ReportTable | None  # the ops that read or wrote the tensors of a finding


def describe_run_or_replay(run: Run) -> str:
    """A replay is stopped on purpose, so its status would mislead."""
    note = run.replay_note
    return (
        f"{counted(len(run.ranks), 'rank')}, replayed to step {note['step']}"
        if note
        else describe_run(run)
    )


def summarize_replay(run: Run) -> ReplaySummary | None:
    if not (note := run.replay_note):
        return None
    fault, dry = note["fault"], note["dry"]
    is_blamed = fault and fault["kind"] != "touch"  # those ops only handle a finding's tensors
    return ReplaySummary(
        note["step"],
        f"Step {note['step']} {_MATCHES.get(note['match'], 'was replayed')}",
        note["match"] == "exact",
        note["method"],
        note["of"],
        range(dry[0], dry[1] + 1) if dry else range(0),
        _fault(run, fault) if is_blamed else None,
        _touches(fault) if fault and fault.get("touches") else None,
    )


def _touches(fault: dict[str, Any]) -> ReportTable:
    rows: list[TableRow] = [
        (
            each["op"] or "no torch op",
            each["action"],
            each["tensor"] + ".grad" * (each["part"] == "gradient"),
            "".join(f"{at['file']}:{at['line']}" for at in each["locations"][:1]),
        )
        for each in fault["touches"]
    ]
    return bounded_table((f"Op on rank {fault['rank']}", "Does", "Tensor", "Line"), rows)


def _fault(run: Run, fault: dict[str, Any]) -> ReplayedFault:
    rank = run.ranks.get(fault["rank"])
    event = next((e for e in rank.events if e.seq == fault["event"]), None) if rank else None
    sites = [Site(_location(run, event, at)) for at in fault["locations"][:_MOST_SITES]]
    return ReplayedFault(
        truncated(fault["message"], 2000),
        fault["rank"],
        event,
        source_excerpts(run, sites),
        _around(run, rank, event, fault.get("inputs")) if rank and event else [],
    )


def _location(run: Run, event: Event | None, at: dict[str, Any]) -> Location:
    """The note's paths may be short ones, and sources go by the whole path."""
    named = (each for rank in run.ranks.values() for each in rank.file.named_notes(Note.SOURCE))
    file = next((each for each in named if run.short_path(each) == at["file"]), at["file"])
    frames = (frame for frame in (event.stack if event else ()) if frame[:2] == (file, at["line"]))
    return next(frames, Location(file, at["line"], "<module>"))


def _around(run: Run, rank: Rank, fault: Event, inputs: list[dict[str, Any]] | None) -> list[Op]:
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
            format_location(run, op.stack[0]) if op.stack else "",
            [*map(_exactly, inputs)]
            if op is fault and inputs
            else _described(op, Role.INNER_INPUT),
            _described(op, Role.INNER_OUTPUT),
            op is fault,
        )
        for op in ops[max(index - _BEFORE, 0) : index + _AFTER + 1]
    ]


def _exactly(seen: dict[str, Any]) -> tuple[str, bool]:
    """The replay saw the faulty op's inputs whole, and their zeros and signs often explain it."""
    parts = [f"{format_number(seen['min'])} to {format_number(seen['max'])}"] * (
        seen.get("min") is not None
    )
    parts += [counted(seen["zeros"], "zero")] if seen.get("zeros") else []
    bad = [f"{seen[name.lower()]:,} {name}" for name in ("NaN", "Inf") if seen.get(name.lower())]
    return f"{_type(seen)} {', '.join(parts + bad)}", not bad


def _type(layout: dict[str, Any]) -> str:
    return f"{layout['dtype']}{layout['shape']}".replace(" ", "")


def _node(op: Event) -> str:
    return f"({op.details['node']})" if op.details.get("node") else ""


def _described(op: Event, role: Role) -> list[tuple[str, bool]]:
    """Where there are too many, those that are not finite stay."""
    tensors = list(op.tensors(role).values())
    telling = sorted(range(len(tensors)), key=lambda index: tensors[index].is_finite)
    described = []
    for tensor in (tensors[index] for index in sorted(telling[:_MOST_TENSORS])):
        size = f"|max| {format_number(float(tensor.fingerprint['max_abs']))}"
        count = int(tensor.fingerprint["nonfinite"])
        text = f"{_type(tensor.layout)} {f'{count:,} NaN or Inf' if count else size}"
        described.append((text, not count))
    more = len(tensors) - len(described)
    return described + [(f"and {more} more", True)] * bool(more)
