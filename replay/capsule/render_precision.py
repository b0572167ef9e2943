"""What the float64 shadow found, as JSON and as text."""

from collections.abc import Iterator

from rich.text import Text

from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.report.text.terminal import Lines, paragraph
from ranktrace._analyzer.words import counted, some_of
from ranktrace._replay.capsule.render_sites import call_json, describe_call, listed, site_lines
from ranktrace._replay.capsule.result import CapsuleResult, Loss

_SHOWN_LINES = 5


def precision_json(result: CapsuleResult) -> Json | None:
    if (precision := result.precision) is None:
        return None
    return {
        "lines": [
            call_json(loss.call)
            | {
                "dtype": loss.dtype,
                "digits": loss.digits,
                "error_before": loss.error_before,
                "error_after": loss.error_after,
                "flagged": loss.flagged,
            }
            for loss in precision.lines
        ],
        "errors": precision.errors,
        "shadowed": precision.shadowed,
        "unshadowed": precision.unshadowed,
        "notes": list(_precision_notes(result)),
    }


def precision_lines(result: CapsuleResult) -> Lines:
    if (precision := result.precision) is None:
        return
    flagged = [loss for loss in precision.lines if loss.flagged]
    if flagged:
        verb = "loses" if len(flagged) == 1 else "lose"
        heading = f"{counted(len(flagged), 'line')} {verb} much accuracy"
        yield Text(f"Precision on rank {result.rank}: {heading}.", "bold red")
    else:
        yield Text(f"Precision on rank {result.rank}: no line loses much accuracy.", "bold green")
    for loss in precision.lines[: max(_SHOWN_LINES, len(flagged))]:
        yield from site_lines(result, loss.call.site, frames=1)
        yield from paragraph(_describe_loss(loss), "    ", "" if loss.flagged else "dim")
    for note in _precision_notes(result):
        yield from paragraph(note)
    errors = [f"{error:.1e} in the {_plural(role)}" for role, error in precision.errors.items()]
    found = f" The relative error is {some_of(errors, 3)}." if errors else ""
    ran = f"Ran {counted(precision.shadowed, 'op')} in float64 as well."
    yield from paragraph(ran + found, style="dim")


def _precision_notes(result: CapsuleResult) -> Iterator[str]:
    assert result.precision is not None
    if unshadowed := result.precision.unshadowed:
        yield f"Not judged, for lack of a float64 kernel: {listed(unshadowed)}."
    if result.compiled_calls:
        yield "What torch.compile fused is not judged. Replay without it to see those lines."
    if result.stopped:
        yield f"The shadow ends where {result.stopped}."


def _describe_loss(loss: Loss) -> str:
    return (
        f"{loss.digits:.1f} digits lost in {describe_call(loss.call)}: the error of its "
        f"{loss.dtype} result is {loss.error_after:.1e}, from {loss.error_before:.1e}"
    )


def _plural(role: str) -> str:
    return role if role == "loss" else f"{role}s"
