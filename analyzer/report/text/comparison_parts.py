"""The sections of a diff around its first divergence."""

import math

from rich.text import Text

from ranktrace._analyzer.diff.result import DiffResult
from ranktrace._analyzer.diff.sections import CallEdit, EditKind
from ranktrace._analyzer.report.text.terminal import (
    Lines,
    format_location,
    heading,
    paragraph,
    table,
)
from ranktrace._analyzer.words import counted, percent, span_of

_MOST_SETTINGS, _MOST_HUNKS, _MOST_EDITS, _WIDEST = 14, 3, 16, 44
_MARKS = {
    EditKind.SAME: (" ", "dim"),
    EditKind.MISSING: ("-", "red"),
    EditKind.INSERTED: ("+", "green"),
    EditKind.MOVED_FROM: ("-", "yellow"),
    EditKind.MOVED_TO: ("+", "yellow"),
}


def setup_lines(comparison: DiffResult, everything: bool) -> Lines:
    if not comparison.setup:
        return
    shown = comparison.setup[: None if everything else _MOST_SETTINGS]
    rows = [[each.topic, each.name, *_shortened(each.a, each.b, everything)] for each in shown]
    yield Text("Set up differently", "bold")
    yield from table([heading("", "", *comparison.sides), *rows], indent="  ")
    yield from _more(len(comparison.setup) - len(shown), "difference")
    yield Text()


def _shortened(a: str | None, b: str | None, everything: bool) -> list[str]:
    """Long values are shown from just before where they part."""
    texts = [a or "-", b or "-"]
    if everything or max(map(len, texts)) <= _WIDEST:
        return texts
    same = next((at for at, (x, y) in enumerate(zip(*texts, strict=False)) if x != y), None)
    start = max((min(map(len, texts)) if same is None else same) - _WIDEST // 3, 0)
    return [
        "..." * (start > 0) + text[start : start + _WIDEST] + "..." * (len(text) > start + _WIDEST)
        for text in texts
    ]


def resume_lines(comparison: DiffResult) -> Lines:
    if not (resume := comparison.resume):
        return
    earlier, later = comparison.sides
    source = f", from {resume.checkpoint}" if resume.checkpoint else ""
    title = f"{later} continues {earlier}{source}: its step 0 is step {resume.step} here"
    yield Text(title, "bold")
    states = {True: ("restored", "green"), False: ("not restored", "red"), None: ("unknown", "")}
    rows = [[Text(p.name), Text(*states[p.restored]), Text(p.detail)] for p in resume.parts]
    yield from table(rows, indent="  ")
    yield Text()


def element_lines(comparison: DiffResult) -> Lines:
    if not (exact := comparison.elements) or not exact.largest:
        return
    if exact.flipped_bit is not None:
        part = f", in the {exact.bit_is_of}"
        doubt = ", which rounding changes too" if exact.flipped_bit == 0 else ""
        yield Text(f"  It is bit {exact.flipped_bit}{part}{doubt}:")
    elif exact.differing > len(exact.largest):
        yield Text("  The elements that differ most:")
    rows = [[str(list(each.place)), f"{each.a:.9g}", f"{each.b:.9g}"] for each in exact.largest]
    yield from table([heading("element", *comparison.sides), *rows], right=[1, 2], indent="    ")


def order_lines(comparison: DiffResult, everything: bool) -> Lines:
    shown = comparison.order[: None if everything else _MOST_HUNKS]
    for hunk in shown:
        a, b = comparison.sides
        rank = f", rank {hunk.ranks[0]}" if len(comparison.runs[0].ranks) > 1 else ""
        where = span_of(hunk.steps, "step", 6) + (rank if not comparison.ranks else "")
        yield Text()
        yield Text.assemble((f"Calls in {where}", "bold"), f" (- {a}, + {b})")
        edits = hunk.edits[: None if everything else _MOST_EDITS]
        lines = table([_edit(comparison, edit) for edit in edits], indent="  ")
        for edit, line in zip(edits, lines, strict=True):
            yield from [Text("    ...", "dim")] * edit.follows_gap + [line]
        yield from _more(len(hunk.edits) - len(edits), "call")
    yield from _more(len(comparison.order) - len(shown), "way in which the calls differ")


def _edit(comparison: DiffResult, edit: CallEdit) -> list[Text]:
    run, (mark, style) = comparison.runs[edit.side], _MARKS[edit.change]
    moved = " (moved)" if edit.change in (EditKind.MOVED_FROM, EditKind.MOVED_TO) else ""
    line = next(iter(edit.event.stack), None)
    return [
        Text(f"{mark} {edit.event.name}{moved}", style),
        Text(f"{format_location(run, line)} |" if line else "", "cyan"),
        Text(run.source_line(line) if line else ""),
    ]


def expected_lines(comparison: DiffResult) -> Lines:
    if not comparison.expected:
        return
    rows = [
        [
            each.kind,
            f"{counted(each.steps, 'step')} from {each.step}",
            "" if math.isnan(each.distance) else percent(each.distance, estimate=True),
            each.reason,
        ]
        for each in comparison.expected
    ]
    yield Text()
    yield Text.assemble(("Expected differences", "bold"), f" of {' and '.join(comparison.sides)}")
    yield from table(rows, indent="  ")


def _more(count: int, noun: str) -> Lines:
    if count > 0:
        first, _, rest = noun.partition(" ")
        more = f"and {counted(count, f'more {first}')} {rest}".strip()
        yield from paragraph(f"{more}, which --all shows", "  ", "dim")
