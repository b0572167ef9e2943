"""The text and JSON that replays and capsules share: the outcome, an op, and the fault."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from rich.text import Text

from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.report.text.terminal import Lines, paragraph, table
from ranktrace._analyzer.words import some_of
from ranktrace._replay.capsule.run.details import CapsuleDetails
from ranktrace._replay.fault import FaultKind, ReplayFault
from ranktrace._replay.result import ReplayMatch, ReplayResult
from ranktrace._replay.watchers.records import ObservedOp, TensorAccess, TensorStats
from ranktrace._tracer.format.locations import Location

# Of an op's stack, the innermost frames are shown.
SHOWN_FRAMES = 3
_SHOWN_ACCESSES = 24
_SOURCE_COLUMN_WIDTH = 60


def outcome_json(result: ReplayResult[Any]) -> Json:
    """Return the keys that every replay's JSON begins with."""
    return {
        "step": result.step,
        "exact": result.is_exact,
        "match": str(result.match),
        "method": str(result.method),
    }


def verdict_line(result: ReplayResult[Any], subject: str, where: str) -> Text:
    """Return a headline such as "Step 5 replayed exactly on rank 0."."""
    if result.is_exact:
        return Text(f"{subject} replayed exactly {where}.", "bold green")
    if result.match == ReplayMatch.CLOSE:
        return Text(f"{subject} replayed closely, but not bit for bit", "bold yellow")
    return Text(f"{subject} replayed differently", "bold red")


def op_json(op: ObservedOp, short_path: Callable[[str], str] = str) -> Json:
    """Return an op's name and place. `short_path` shortens the names of source files."""
    return {
        "op": op.name,
        "module": op.module,
        "backward": op.node or None,
        "locations": [{"file": short_path(at.file), "line": at.line} for at in op.locations],
    }


def fault_json(fault: ReplayFault, short_path: Callable[[str], str] = str) -> Json:
    """Return the value of the key "fault"."""
    touches = []
    for access in fault.touches:
        what = {"tensor": access.tensor, "part": access.part, "action": access.action}
        touches.append(op_json(access, short_path) | what)
    return op_json(fault.op, short_path) | {
        "kind": str(fault.kind),
        "rank": fault.rank,
        "message": fault.message,
        "inputs": [asdict(each) for each in fault.op.inputs],
        "output": asdict(fault.op.output) if fault.op.output else None,
        "touches": touches,
    }


def fault_lines(
    fault: ReplayFault, place_of: Callable[[Location], str], source_of: Callable[[Location], str]
) -> Lines:
    """Show a fault. For a location, the two functions give "file:line" and the line's text."""
    if fault.kind == FaultKind.TOUCH:
        yield Text(f"Ops on the finding's tensors, rank {fault.rank}", "bold")
        yield from paragraph(fault.message, "  ")
    else:
        yield Text(f"Fault: {fault.op.name}, rank {fault.rank}", "bold red")
        yield from paragraph(fault.message, "  ")
        remark = "   <- the forward line that it differentiates" if fault.op.node else ""
        for at in fault.op.locations[:SHOWN_FRAMES]:
            yield Text.assemble(
                "  ", (f"{place_of(at)} |  ", "cyan"), source_of(at), (remark, "dim")
            )
            remark = ""

    rows = [_tensor_row(f"input {number}", each) for number, each in enumerate(fault.op.inputs)]
    if fault.op.output:
        rows.append(_tensor_row("output", fault.op.output))
    yield from table(rows, indent="    ")

    shown = fault.touches[:_SHOWN_ACCESSES]
    yield from table([_access_row(each, place_of, source_of) for each in shown], indent="    ")
    if len(fault.touches) > len(shown):
        yield Text(f"    and {len(fault.touches) - len(shown)} more")
    yield Text()


def capsule_place(location: Location) -> str:
    """Return "file:line". A capsule's paths are short already."""
    return f"{location.file}:{location.line}"


def capsule_stack_lines(
    details: CapsuleDetails, op: ObservedOp, frames: int = SHOWN_FRAMES
) -> Lines:
    """Show the source lines of an op's stack, from the text that its capsule holds."""
    locations = op.locations[:frames]
    width = max((len(capsule_place(at)) for at in locations), default=0)
    for at in locations:
        place = capsule_place(at).ljust(width)
        yield Text.assemble("  ", (f"{place} |  ", "cyan"), details.source_line(at))


def most_called_ops(calls: Mapping[str, int]) -> str:
    """Name the first few of some ops, given how often each was called."""
    return some_of([name for name, _ in Counter(calls).most_common()], 3)


def _tensor_row(label: str, stats: TensorStats) -> list[str]:
    value_range = "" if stats.min is None else f"{stats.min:.4g} to {stats.max:.4g}"
    counts = {"NaN": stats.nan, "Inf": stats.inf, "zero": stats.zeros}
    special = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    return [label, f"{stats.dtype}{stats.shape}", value_range, special]


def _access_row(
    access: TensorAccess, place_of: Callable[[Location], str], source_of: Callable[[Location], str]
) -> list[str | Text]:
    tensor = f"{access.tensor}.grad" if access.part == "gradient" else access.tensor
    if not access.stack:
        return [access.action, tensor, access.name, "", ""]
    at = access.locations[0]
    source = source_of(at)[:_SOURCE_COLUMN_WIDTH]
    return [access.action, tensor, access.name, Text(place_of(at), "cyan"), source]
