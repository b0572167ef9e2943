"""What a report says about a replay that was saved with `trace replay -o`.

Such a run has a replay note with the verdict and the fault. The HTML and Markdown reports show
those, with the ops around the fault, which come from the run's own events.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ranktrace._analyzer.report.content.formatting import (
    ReportTable,
    TableRow,
    bounded_table,
    format_number,
    truncated,
)
from ranktrace._analyzer.report.content.run import describe_run
from ranktrace._analyzer.report.content.source import (
    SourceExcerpt,
    format_location,
    source_excerpts,
)
from ranktrace._analyzer.trace.events import Event, is_kind
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.locations import Location
from ranktrace._tracer.format.vocabulary import Kind, Note, Role

# The table of ops has this many before the faulty one, and this many after it.
_OPS_BEFORE = 8
_OPS_AFTER = 3
_SHOWN_TENSORS = 3  # of an op's inputs, and of its outputs
_SHOWN_FRAMES = 3
_MAX_MESSAGE_LENGTH = 2000
_PHRASE_BY_MATCH = {
    "exact": "replayed exactly",
    "close": "replayed closely, but not bit for bit",
    "different": "came out differently in the replay",
}


class DescribedTensor(NamedTuple):
    """A cell of the table of ops. The HTML report highlights one that is not finite."""

    text: str
    is_finite: bool


class OpNearFault(NamedTuple):
    """A row of the table of ops around the fault."""

    name: str
    module: str  # with the autograd node, for a backward op
    place: str
    inputs: list[DescribedTensor]
    outputs: list[DescribedTensor]
    is_fault: bool


class FaultSummary(NamedTuple):
    """The op that a saved replay blames, with its source lines and its neighbours."""

    message: str
    rank: int
    event: Event | None  # None if the fault was seen in another attempt than the saved one
    excerpts: list[SourceExcerpt]
    ops: list[OpNearFault]


class ReplaySummary(NamedTuple):
    """All that a report shows of a saved replay."""

    step: int
    title: str
    is_exact: bool
    method: str
    of: str  # the path of the run that was replayed
    dry: range  # the steps whose computation was left out
    fault: FaultSummary | None
    touches: ReportTable | None  # the ops that read or wrote the tensors of a finding


def describe_run_or_replay(run: Run) -> str:
    """Describe a run in a phrase. A replay is killed on purpose, so its status would mislead."""
    if note := run.replay_note:
        return f"{counted(len(run.ranks), 'rank')}, replayed to step {note['step']}"
    return describe_run(run)


def summarize_replay(run: Run) -> ReplaySummary | None:
    """Return what a run's replay note says, or None if the run is not a replay."""
    note = run.replay_note
    if not note:
        return None
    fault = note["fault"]
    dry = note["dry"]
    is_op_blamed = fault and fault["kind"] != "touch"  # those ops only handle a finding's tensors
    return ReplaySummary(
        step=note["step"],
        title=f"Step {note['step']} {_PHRASE_BY_MATCH.get(note['match'], 'was replayed')}",
        is_exact=note["match"] == "exact",
        method=note["method"],
        of=note["of"],
        dry=range(dry[0], dry[1] + 1) if dry else range(0),
        fault=_summarize_fault(run, fault) if is_op_blamed else None,
        touches=_accesses_table(fault) if fault and fault.get("touches") else None,
    )


def _accesses_table(fault: dict[str, Any]) -> ReportTable:
    rows: list[TableRow] = []
    for access in fault["touches"]:
        tensor = access["tensor"]
        if access["part"] == "gradient":
            tensor += ".grad"
        locations = access["locations"]
        line = f"{locations[0]['file']}:{locations[0]['line']}" if locations else ""
        rows.append((access["op"] or "no torch op", access["action"], tensor, line))
    return bounded_table((f"Op on rank {fault['rank']}", "Does", "Tensor", "Line"), rows)


def _summarize_fault(run: Run, fault: dict[str, Any]) -> FaultSummary:
    rank = run.ranks.get(fault["rank"])
    event = _event_with_seq(rank, fault["event"]) if rank else None
    sites = [Site(_full_location(run, event, at)) for at in fault["locations"][:_SHOWN_FRAMES]]
    return FaultSummary(
        message=truncated(fault["message"], _MAX_MESSAGE_LENGTH),
        rank=fault["rank"],
        event=event,
        excerpts=source_excerpts(run, sites),
        ops=_ops_near(run, rank, event, fault.get("inputs")) if rank and event else [],
    )


def _event_with_seq(rank: Rank, seq: int | None) -> Event | None:
    for event in rank.events:
        if event.seq == seq:
            return event
    return None


def _full_location(run: Run, event: Event | None, noted: dict[str, Any]) -> Location:
    """Return a location of the note with the whole path, by which the run's sources are found."""
    file = _full_path(run, noted["file"])
    if event:
        for frame in event.stack:
            if frame.file == file and frame.line == noted["line"]:
                return frame
    return Location(file, noted["line"], "<module>")


def _full_path(run: Run, short_path: str) -> str:
    for rank in run.ranks.values():
        for file in rank.file.named_notes(Note.SOURCE):
            if run.short_path(file) == short_path:
                return file
    return short_path


def _ops_near(
    run: Run, rank: Rank, fault: Event, noted_inputs: list[dict[str, Any]] | None
) -> list[OpNearFault]:
    # Ops that only make a view read no tensor, and would crowd out those that tell something.
    events = rank.steps[fault.step].events
    ops = [each for each in events if each is fault or (each.kind == Kind.OP and each.readings)]
    position = ops.index(fault)
    rows = []
    for op in ops[max(position - _OPS_BEFORE, 0) : position + _OPS_AFTER + 1]:
        if op is fault and noted_inputs:
            inputs = [_describe_noted_input(each) for each in noted_inputs]
        else:
            inputs = _describe_fingerprints(op, Role.INNER_INPUT)
        outputs = _describe_fingerprints(op, Role.INNER_OUTPUT)
        place = format_location(run, op.stack[0]) if op.stack else ""
        rows.append(OpNearFault(op.name, _module_and_node(op), place, inputs, outputs, op is fault))
    return rows


def _module_and_node(op: Event) -> str:
    if not is_kind(op, Kind.OP):
        return ""
    module = op.details.get("module") or ""
    node = op.details.get("node")
    return f"{module} ({node})".lstrip() if node else module


def _describe_noted_input(stats: dict[str, Any]) -> DescribedTensor:
    """The note has exact figures for the faulty op's inputs, whose zeros often explain it."""
    parts = []
    if stats.get("min") is not None:
        parts.append(f"{format_number(stats['min'])} to {format_number(stats['max'])}")
    if stats.get("zeros"):
        parts.append(counted(stats["zeros"], "zero"))
    if stats.get("nan"):
        parts.append(f"{stats['nan']:,} NaN")
    if stats.get("inf"):
        parts.append(f"{stats['inf']:,} Inf")
    is_finite = not stats.get("nan") and not stats.get("inf")
    return DescribedTensor(f"{_dtype_and_shape(stats)} {', '.join(parts)}", is_finite)


def _describe_fingerprints(op: Event, role: Role) -> list[DescribedTensor]:
    """Describe an op's first few tensors. Of too many, those that are not finite are preferred."""
    tensors = list(op.tensors(role).values())
    by_priority = sorted(range(len(tensors)), key=lambda index: tensors[index].is_finite)
    described = []
    for index in sorted(by_priority[:_SHOWN_TENSORS]):
        tensor = tensors[index]
        non_finite = int(tensor.fingerprint["nonfinite"])
        if non_finite:
            values = f"{non_finite:,} NaN or Inf"
        else:
            values = f"|max| {format_number(float(tensor.fingerprint['max_abs']))}"
        text = f"{_dtype_and_shape(tensor.layout)} {values}"
        described.append(DescribedTensor(text, is_finite=not non_finite))
    if left_out := len(tensors) - len(described):
        described.append(DescribedTensor(f"and {left_out} more", is_finite=True))
    return described


def _dtype_and_shape(layout: Mapping[str, Any]) -> str:
    return f"{layout['dtype']}{layout['shape']}".replace(" ", "")
