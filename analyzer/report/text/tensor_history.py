"""One tensor's history: a row for each step, or within a step for each time that it was read."""

import math
from collections.abc import Sequence

from rich.text import Text

from ranktrace._analyzer.diff.result import kind_of_role
from ranktrace._analyzer.report.content.describe import format_number
from ranktrace._analyzer.report.text.terminal import Lines, format_location, heading, table
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.tensor_names import TensorHistoryEntry, replica_distances
from ranktrace._analyzer.training.models import model_titles
from ranktrace._analyzer.training.update_ratios import relative_change
from ranktrace._analyzer.words import counted, short_percent, span_of_ranks
from ranktrace._tracer.format.reading.reader import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

_MOST_STEPS, _AT_EACH_END = 40, 8
_UNFINISHED = (Role.LOCAL_GRADIENT, Role.CARRIED_GRADIENT)

Column = dict[int, str | Text]  # by step


def reading_lines(run: Run, appearances: Sequence[TensorHistoryEntry]) -> Lines:
    """Equal hashes mean equal values."""
    rows: list[Sequence[str | Text]] = [
        heading("rank", "tensor", "as", "norm", "largest", "hash", "at", "")
    ]
    for rank, event, role, _, name, tensor in appearances:
        sizes = _size(tensor), format_number(float(tensor.fingerprint["max_abs"]))
        line = Text(format_location(run, event.stack[0]) if event.stack else "", "cyan")
        rows.append([str(rank), name, role, *sizes, f"{tensor.hash:016x}"[:8], event.name, line])
    yield Text(f"Readings in step {appearances[0].event.step}", "bold")
    yield from table(rows, right=[0, 3, 4], indent="  ")


def history_lines(run: Run, appearances: Sequence[TensorHistoryEntry]) -> Lines:
    """Of the lowest rank that holds each tensor."""
    by_tensor: dict[tuple[str, str], list[TensorHistoryEntry]] = {}
    for each in appearances:
        by_tensor.setdefault((each.model, each.name), []).append(each)
    for index, every in enumerate(by_tensor.values()):
        yield from [Text()] * bool(index)
        own = [each for each in every if each.rank == every[0].rank]
        yield _title(run, own, sorted({each.rank for each in every[len(own) :]}))
        yield from _steps(run, [each for each in own if each.event.kind != Kind.EXIT] or own)


def _title(run: Run, own: Sequence[TensorHistoryEntry], others: Sequence[int]) -> Text:
    first = next((each for each in own if each.role == Role.UPDATED_WEIGHT), own[0])
    layout = first.tensor.layout or {}
    size = f", {layout['dtype']} {layout['shape']}" if layout else ""
    size += f" of {layout['whole_shape']}" if "whole_shape" in layout else ""
    title = model_titles(run.rank(first.rank)).get(first.model, first.model)
    model = f" of {title}" if title else ""
    rest = f" (--rank shows {span_of_ranks(others)})" if others else ""
    return Text.assemble((f"{first.name}{model} on rank {first.rank}", "bold"), size, (rest, "dim"))


def _steps(run: Run, own: Sequence[TensorHistoryEntry]) -> Lines:
    last: dict[str, dict[int, RecordedTensor]] = {}
    for each in own:
        if each.role not in _UNFINISHED:
            kind = kind_of_role(each.role).removeprefix("inner_").replace("_", " ")
            last.setdefault(kind, {})[each.event.step] = each.tensor
    columns: list[tuple[str, Column]] = []
    notable: set[int] = set()
    for kind, tensors in last.items():
        is_number = all(each.value is not None for each in tensors.values())
        cells = {step: _size(each, as_value=is_number) for step, each in tensors.items()}
        columns.append((kind if is_number else f"{kind} norm", cells))
        notable.add(max(tensors, key=lambda step: tensors[step].norm))
        notable.update([step for step, each in tensors.items() if not each.is_finite][:1])
        if kind in ("weight", "buffer"):
            columns.append(("moved by", _changes(own)))
        if kind in ("weight", "gradient") and (
            apart := replica_distances(run, own[0], of_weights=kind == "weight")
        ):
            columns.append(("replicas", {step: _apart(each) for step, each in apart.items()}))
            notable.update([step for step, distance in apart.items() if distance][:1])
    steps = sorted({step for tensors in last.values() for step in tensors})
    shown = _thinned(steps, notable)
    rows = [[str(step), *(cells.get(step, "-") for _, cells in columns)] for step in shown]
    titles = heading("step", *(title for title, _ in columns))
    yield from table([titles, *rows], right=range(len(titles)), indent="  ")
    if hidden := len(steps) - len(shown):
        yield Text(f"  {counted(hidden, 'step')} left out; --format json has all.", "dim")


def _changes(own: Sequence[TensorHistoryEntry]) -> Column:
    """From each step's first view of a piece, or the step before's last, to its last."""
    changes: Column = {}
    latest: dict[str, RecordedTensor] = {}
    starts: dict[tuple[int, str], RecordedTensor] = {}
    for each in own:
        if kind_of_role(each.role) in ("weight", "buffer"):
            piece, step, new = str(each.tensor.layout), each.event.step, each.tensor
            old = starts.setdefault((step, piece), latest.get(piece, new))
            latest[piece] = new
            if old is not new:
                change = relative_change([(old, new)])
                shown = (
                    short_percent(change) if change is not None and math.isfinite(change) else "-"
                )
                changes[step] = "0" if old.same_as(new) else shown
    return changes


def _thinned(steps: Sequence[int], notable: set[int]) -> list[int]:
    """Both ends, an even spread, and each notable step with the one before it."""
    if len(steps) <= _MOST_STEPS:
        return list(steps)
    spread = steps[:: -(-len(steps) // (_MOST_STEPS // 3))]
    wanted = {*steps[:_AT_EACH_END], *steps[-_AT_EACH_END:], *spread, *notable}
    return [step for step in steps if step in wanted or step + 1 in notable]


def _size(tensor: RecordedTensor, as_value: bool = False) -> str | Text:
    if count := int(tensor.fingerprint["nonfinite"]):
        return Text(f"{count:,} not finite", "bold red")
    return format_number(tensor.value if as_value else tensor.norm)


def _apart(distance: float) -> str | Text:
    if not distance:
        return "equal"
    return Text("differ" if math.isnan(distance) else f"{short_percent(distance)} apart", "red")
