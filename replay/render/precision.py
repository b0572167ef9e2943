"""Renders what `--precision` has found, as text and as JSON.

The float64 comparison always runs on a capsule, so a run's step is first saved as one.
"""

from collections.abc import Iterator

from rich.text import Text

from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.report.text.terminal import Lines, paragraph
from ranktrace._analyzer.words import counted, some_of
from ranktrace._replay.capsule.run.details import CapsuleDetails, PrecisionLoss, PrecisionReport
from ranktrace._replay.render.common import capsule_stack_lines, most_called_ops, op_json
from ranktrace._replay.result import ReplayResult

# Flagged lines are always shown. Others fill the list up to this length.
_SHOWN_LINES = 5


def precision_json(details: CapsuleDetails) -> Json:
    """Return the value of the key "precision", for a capsule that was run with it."""
    report = details.precision
    assert report is not None
    return {
        "lines": [_loss_json(loss) for loss in report.lines],
        "errors": report.errors,
        "shadowed": report.shadowed,
        "unshadowed": report.unshadowed,
        "notes": list(_notes(details, report)),
    }


def precision_lines(result: ReplayResult[CapsuleDetails]) -> Lines:
    """Show the lines that lose the most accuracy, and the errors of the step's results."""
    details = result.details
    report = details.precision
    assert report is not None
    heading = f"Precision on rank {result.ranks[0]}"
    flagged = sum(loss.flagged for loss in report.lines)
    if flagged:
        verb = "loses" if flagged == 1 else "lose"
        yield Text(f"{heading}: {counted(flagged, 'line')} {verb} much accuracy.", "bold red")
    else:
        yield Text(f"{heading}: no line loses much accuracy.", "bold green")
    for loss in report.lines[: max(_SHOWN_LINES, flagged)]:
        yield from capsule_stack_lines(details, loss.op, frames=1)
        yield from paragraph(_describe_loss(loss), "    ", "" if loss.flagged else "dim")
    for note in _notes(details, report):
        yield from paragraph(note)
    summary = f"Ran {counted(report.shadowed, 'op')} in float64 as well."
    if errors := [_describe_error(role, error) for role, error in report.errors.items()]:
        summary += f" The relative error is {some_of(errors, 3)}."
    yield from paragraph(summary, style="dim")
    yield Text()


def _loss_json(loss: PrecisionLoss) -> Json:
    return op_json(loss.op) | {
        "dtype": loss.dtype,
        "digits": loss.digits,
        "error_before": loss.error_before,
        "error_after": loss.error_after,
        "flagged": loss.flagged,
    }


def _notes(details: CapsuleDetails, report: PrecisionReport) -> Iterator[str]:
    if report.unshadowed:
        yield f"Not judged, for lack of a float64 kernel: {most_called_ops(report.unshadowed)}."
    if details.compiled_calls:
        yield "What torch.compile fused is not judged. Replay without it to see those lines."
    if details.stopped:
        yield f"The shadow ends where {details.stopped}."


def _describe_loss(loss: PrecisionLoss) -> str:
    return (
        f"{loss.digits:.1f} digits lost in {loss.op.title}: the error of its "
        f"{loss.dtype} result is {loss.error_after:.1e}, from {loss.error_before:.1e}"
    )


def _describe_error(role: str, error: float) -> str:
    noun = role if role == "loss" else f"{role}s"
    return f"{error:.1e} in the {noun}"
