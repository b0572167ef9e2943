"""Renders `trace diff` for the terminal.

From top to bottom: how the sides were set up, what a resume restored, the first divergence and its
explanation, the differing calls, how the distance grows, and the expected differences.
"""

import math
import os
from collections.abc import Sequence

from rich.text import Text

from ranktrace._analyzer.compare.align import EditKind
from ranktrace._analyzer.compare.divergence import Divergence
from ranktrace._analyzer.diff.result import DiffResult
from ranktrace._analyzer.diff.sections import CallEdit, CallHunk, DivergenceOrigin
from ranktrace._analyzer.report.content.comparison import describe_compared, describe_divergence
from ranktrace._analyzer.report.content.formatting import MAX_RANGES, format_number
from ranktrace._analyzer.report.content.source import format_location
from ranktrace._analyzer.report.text.terminal import Lines, heading, paragraph, source_lines, table
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.words import counted, percent, short_percent, span_of, span_of_ranks

# How much each section shows without --all.
_MAX_SETTINGS = 14
_MAX_SETTING_WIDTH = 44
_MAX_HUNKS = 3
_MAX_EDITS = 16
_MAX_GROWTH_STEPS = 12
# These hold with --all too.
_MAX_FRAMES = 2
_MAX_TENSORS = 6
_MAX_RANK_GROUPS = 4

_ORIGINS = {
    DivergenceOrigin.MODEL: "the models have different parameters",
    DivergenceOrigin.INITIAL_WEIGHTS: "the runs start from different weights",
    DivergenceOrigin.CHECKPOINT: "what was loaded from a checkpoint",
    DivergenceOrigin.DATA: "different data, or different code before this call",
    DivergenceOrigin.RNG: "different random numbers",
    DivergenceOrigin.HYPERPARAMETERS: "different hyperparameters",
    DivergenceOrigin.CALLS: "the programs make different calls",
    DivergenceOrigin.COMPUTATION: "equal inputs gave a different output",
    DivergenceOrigin.COMMUNICATION: "equal inputs to a collective gave a different result",
    DivergenceOrigin.UPDATE: (
        "equal gradients gave a different update; see the optimizer and its state"
    ),
    DivergenceOrigin.OVERWRITTEN: "something other than the optimizer changed the weights",
    DivergenceOrigin.DRIFT: (
        "no step stands out. Training amplifies rounding in the same way, which "
        "--noise with a second good run can tell from a fault"
    ),
}
# Each of these has a text and its style.
_EDIT_MARKERS = {
    EditKind.SAME: (" ", "dim"),
    EditKind.MISSING: ("-", "red"),
    EditKind.INSERTED: ("+", "green"),
    EditKind.MOVED_FROM: ("-", "yellow"),
    EditKind.MOVED_TO: ("+", "yellow"),
}
_RESTORED_LABELS = {
    True: ("restored", "green"),
    False: ("not restored", "red"),
    None: ("unknown", ""),
}


def comparison_lines(run: Run, diff: DiffResult, *, everything: bool = False) -> Lines:
    """Yield the output of `trace diff`. `everything` is the option --all."""
    yield from _setup_lines(diff, everything)
    yield from _resume_lines(diff)
    yield from _outcome_lines(run, diff)
    details = [
        *_call_order_lines(diff, everything),
        *_growth_lines(diff, everything),
        *_expected_lines(diff),
    ]
    yield from details
    if not diff.equal or details:
        yield Text()
    yield from _closing_lines(diff)


def divergence_lines(run: Run, diff: DiffResult, divergence: Divergence) -> Lines:
    """Yield a first divergence: what differs, at which line, and the tensors furthest apart."""
    yield from paragraph(f"First, {describe_divergence(diff, divergence)}.", "  ")
    sites = [(frame, "") for frame in divergence.site.stack[:_MAX_FRAMES]]
    yield from source_lines(diff.run_of(divergence) or run, sites)

    differences = divergence.tensors
    if not differences or len(differences.tensors) <= 1:
        return
    count = len(differences.tensors)
    yield Text(f"  {count} of the {differences.compared} values read there differ:")
    names = differences.furthest_first
    rows = [[name, _distance_cell(differences.tensors[name])] for name in names[:_MAX_TENSORS]]
    if len(names) > _MAX_TENSORS:
        rows.append([f"and {len(names) - _MAX_TENSORS} more", ""])
    yield from table(rows, right=[1], indent="    ")


def _setup_lines(diff: DiffResult, everything: bool) -> Lines:
    if not diff.setup:
        return
    shown = diff.setup if everything else diff.setup[:_MAX_SETTINGS]
    rows = []
    for setting in shown:
        values = [setting.a or "-", setting.b or "-"]
        if not everything:
            values = _shorten_values(*values)
        rows.append([setting.topic, setting.name, *values])
    yield Text("Set up differently", "bold")
    yield from table([heading("", "", *diff.sides), *rows], indent="  ")
    yield from _omitted_lines(len(diff.setup) - len(shown), "difference")
    yield Text()


def _shorten_values(a: str, b: str) -> list[str]:
    """Cut two long values down to a window that begins shortly before their first difference."""
    if max(len(a), len(b)) <= _MAX_SETTING_WIDTH:
        return [a, b]
    common_length = len(os.path.commonprefix([a, b]))  # noqa: RUF071 (these are not paths)
    start = max(common_length - _MAX_SETTING_WIDTH // 3, 0)
    end = start + _MAX_SETTING_WIDTH
    shortened = []
    for value in (a, b):
        before = "..." if start > 0 else ""
        after = "..." if len(value) > end else ""
        shortened.append(before + value[start:end] + after)
    return shortened


def _resume_lines(diff: DiffResult) -> Lines:
    resume = diff.resume
    if not resume:
        return
    earlier, later = diff.sides
    source = f", from {resume.checkpoint}" if resume.checkpoint else ""
    title = f"{later} continues {earlier}{source}: its step 0 is step {resume.step} here"
    yield Text(title, "bold")
    rows = []
    for part in resume.parts:
        rows.append([Text(part.name), Text(*_RESTORED_LABELS[part.restored]), Text(part.detail)])
    yield from table(rows, indent="  ")
    yield Text()


def _outcome_lines(run: Run, diff: DiffResult) -> Lines:
    """Yield the diff's answer, and if the sides differ, its explanation."""
    sides = span_of_ranks(diff.ranks) if len(diff.ranks) > 2 else " and ".join(diff.sides)
    if first := diff.first:
        yield Text(f"{sides} part ways in step {first.step}", "bold red")
        yield from divergence_lines(run, diff, first)
        yield from _explanation_lines(diff)
    elif stop := diff.stop:
        yield Text(f"{stop.summary}; until then {sides} show no difference", "bold red")
        yield from paragraph(stop.detail, "  ")
        yield from source_lines(stop.run, [(line, "") for line in stop.lines])
    elif any(each.status != RunStatus.COMPLETE for each in diff.runs):
        yield Text(f"{sides} show no difference as far as they go", "bold")
    elif diff.resume and not diff.measured:
        yield Text(f"{sides} are equal at the checkpoint", "bold green")
    elif not diff.tolerance.is_exact:
        yield Text(f"{sides} are equal within the tolerance", "bold green")
    elif diff.growth:
        yield Text(f"{sides} are equal as far as sketches can tell", "bold green")
    else:
        yield Text(f"{sides} are equal, bit for bit, in all that should be", "bold green")


def _explanation_lines(diff: DiffResult) -> Lines:
    yield from _element_lines(diff)
    yield from _agreement_lines(diff.explanation.groups)
    if diff.explanation.origin:
        origin = _ORIGINS[diff.explanation.origin]
        if diff.explanation.module:
            origin += f", in the module {diff.explanation.module}"
        elif diff.explanation.module == "":  # and None if the trace does not go down to modules
            origin += ", outside all submodules"
        yield from paragraph(f"Origin: {origin}.", "  ")
    for remark in diff.explanation.remarks:
        yield from paragraph(remark, "  ")
    if not diff.ranks:  # the sides are two runs
        for later in diff.later:
            sentence = f"Then in step {later.step}, {describe_divergence(diff, later)}."
            yield from paragraph(sentence, "  ", "dim")


def _element_lines(diff: DiffResult) -> Lines:
    """Yield the differing elements of the first tensor, if both traces hold it whole."""
    elements = diff.explanation.elements
    if not elements or not elements.largest:
        return
    if elements.flipped_bit is not None:
        doubt = ", which rounding changes too" if elements.flipped_bit == 0 else ""
        yield Text(f"  It is bit {elements.flipped_bit}, in the {elements.bit_is_of}{doubt}:")
    elif elements.differing > len(elements.largest):
        yield Text("  The elements that differ most:")
    rows = [[str(list(each.place)), f"{each.a:.9g}", f"{each.b:.9g}"] for each in elements.largest]
    yield from table([heading("element", *diff.sides), *rows], right=[1, 2], indent="    ")


def _agreement_lines(groups: Sequence[Sequence[int]]) -> Lines:
    """Yield which ranks agree with each other. `groups` has the largest group first."""
    if sum(map(len, groups)) <= 2:
        return
    if len(groups[0]) <= 1:
        yield from paragraph("No two ranks agree.", "  ")
        return
    labels = [span_of(group, "rank", MAX_RANGES) for group in groups[:_MAX_RANK_GROUPS]]
    if len(groups) > _MAX_RANK_GROUPS:
        labels.append(f"{len(groups) - _MAX_RANK_GROUPS} more")
    yield from paragraph(f"Alike among themselves: {'; '.join(labels)}.", "  ")


def _call_order_lines(diff: DiffResult, everything: bool) -> Lines:
    hunks = diff.order if everything else diff.order[:_MAX_HUNKS]
    for hunk in hunks:
        yield Text()
        yield from _hunk_lines(diff, hunk, everything)
    yield from _omitted_lines(len(diff.order) - len(hunks), "way", " in which the calls differ")


def _hunk_lines(diff: DiffResult, hunk: CallHunk, everything: bool) -> Lines:
    """Yield one difference in the order of calls, in the style of a unified diff."""
    where = span_of(hunk.steps, "step", MAX_RANGES)
    if not diff.ranks and len(diff.runs[0].ranks) > 1:
        where += f", rank {hunk.ranks[0]}"
    side_a, side_b = diff.sides
    yield Text.assemble((f"Calls in {where}", "bold"), f" (- {side_a}, + {side_b})")
    edits = hunk.edits if everything else hunk.edits[:_MAX_EDITS]
    lines = table([_edit_cells(diff, edit) for edit in edits], indent="  ")
    for edit, line in zip(edits, lines, strict=True):
        if edit.follows_gap:
            yield Text("    ...", "dim")
        yield line
    yield from _omitted_lines(len(hunk.edits) - len(edits), "call")


def _edit_cells(diff: DiffResult, edit: CallEdit) -> list[Text]:
    marker, style = _EDIT_MARKERS[edit.change]
    moved = " (moved)" if edit.change in (EditKind.MOVED_FROM, EditKind.MOVED_TO) else ""
    call = Text(f"{marker} {edit.event.name}{moved}", style)
    if not edit.event.stack:
        return [call, Text("", "cyan"), Text("")]
    run = diff.runs[edit.side]
    location = edit.event.stack[0]
    place = Text(f"{format_location(run, location)} |", "cyan")
    return [call, place, Text(run.source_line(location))]


def _growth_lines(diff: DiffResult, everything: bool) -> Lines:
    """Yield a table of the distance by step, with the learning rates if those ever differ."""
    distances = {each.step: (each.gradients, each.weights) for each in diff.growth}
    steps_with_unequal_rates = [step for step, rates in diff.rates.items() if rates.a != rates.b]
    steps = sorted({*distances, *steps_with_unequal_rates})
    if not steps:
        return
    shown = set(steps) if everything else _evenly_spread(steps, _MAX_GROWTH_STEPS)
    if diff.first and diff.first.step in steps:
        shown.add(diff.first.step)

    rate_titles = ["", ""]
    if steps_with_unequal_rates:
        rate_titles = [f"lr in {side}" for side in diff.sides]
    rows: list[Sequence[str | Text]] = [heading("step", "gradients", "weights", *rate_titles)]
    for step in sorted(shown):
        distance_cells = map(_distance_cell, distances.get(step, (None, None)))
        rate_cells = map(format_number, diff.rates.get(step, (None, None)))
        rows.append([str(step), *distance_cells, *rate_cells])
    yield Text()
    yield Text.assemble(("How far apart", "bold"), " (estimated, relative to the larger norm)")
    yield from table(rows, right=range(len(rows[0])), indent="  ")


def _evenly_spread(steps: list[int], limit: int) -> set[int]:
    """Return at most `limit` of `steps`, including the first and the last."""
    count = min(len(steps), limit)
    stride = (len(steps) - 1) / max(count - 1, 1)
    return {steps[round(index * stride)] for index in range(count)}


def _expected_lines(diff: DiffResult) -> Lines:
    if not diff.expected:
        return
    rows = []
    for each in diff.expected:
        steps = f"{counted(each.steps, 'step')} from {each.step}"
        distance = "" if math.isnan(each.distance) else percent(each.distance, estimate=True)
        rows.append([each.kind, steps, distance, each.reason])
    yield Text()
    yield Text.assemble(("Expected differences", "bold"), f" of {' and '.join(diff.sides)}")
    yield from table(rows, indent="  ")


def _closing_lines(diff: DiffResult) -> Lines:
    """Yield the notes, the tolerance, and how much was compared."""
    already_said = f"{diff.stop.summary}." if diff.stop and not diff.first else None
    for note in diff.notes:
        if note != already_said:
            yield from paragraph(note)
    if not diff.tolerance.is_exact:
        yield from paragraph(f"Allowed for: {diff.tolerance.describe()}.", style="dim")
    if diff.compared.total():
        yield from paragraph(f"Compared: {describe_compared(diff)}.", style="dim")


def _omitted_lines(count: int, noun: str, after_noun: str = "") -> Lines:
    if count > 0:
        more = counted(count, f"more {noun}")
        yield from paragraph(f"and {more}{after_noun}, which --all shows", "  ", "dim")


def _distance_cell(distance: float | None) -> str:
    if distance is None:
        return "-"
    if math.isnan(distance):
        return "unknown"
    return short_percent(distance)
