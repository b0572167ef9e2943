"""Renders `trace show --tensor`: a row for each step, or with --step for each fingerprint."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from rich.text import Text

from ranktrace._analyzer.compare.divergence import kind_of_role
from ranktrace._analyzer.report.content.formatting import format_number
from ranktrace._analyzer.report.content.source import format_location
from ranktrace._analyzer.report.content.tensor_history import TensorHistoryEntry, replica_distances
from ranktrace._analyzer.report.text.terminal import Lines, heading, table
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.training.models import model_titles
from ranktrace._analyzer.training.update_ratios import relative_change
from ranktrace._analyzer.words import counted, short_percent, span_of_ranks
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# A longer history is cut down to both ends, an even spread, and the notable steps.
_MAX_STEPS = 40
_STEPS_AT_EACH_END = 8
_SPREAD_STEPS = _MAX_STEPS // 3

_HASH_DIGITS = 8
# These are gradients on their way to being averaged or accumulated.
_PARTIAL_GRADIENT_ROLES = (Role.LOCAL_GRADIENT, Role.CARRIED_GRADIENT)
_STATE_KINDS = ("weight", "buffer")  # they last from step to step, so their change is shown


class _StepColumn(NamedTuple):
    title: str
    cells: Mapping[int, str | Text]  # by step
    notable_steps: Sequence[int] = ()  # these are never left out


def reading_lines(run: Run, entries: Sequence[TensorHistoryEntry]) -> Lines:
    """Yield a row for each fingerprint within one step. Equal hashes mean equal values."""
    rows: list[Sequence[str | Text]] = [
        heading("rank", "tensor", "as", "norm", "largest", "hash", "at", "")
    ]
    for entry in entries:
        tensor = entry.tensor
        stack = entry.event.stack
        row: list[str | Text] = [
            str(entry.rank),
            entry.name,
            entry.role,
            _magnitude_cell(tensor),
            format_number(float(tensor.fingerprint["max_abs"])),
            f"{tensor.hash:016x}"[:_HASH_DIGITS],
            entry.event.name,
            Text(format_location(run, stack[0]) if stack else "", "cyan"),
        ]
        rows.append(row)
    yield Text(f"Readings in step {entries[0].event.step}", "bold")
    yield from table(rows, right=[0, 3, 4], indent="  ")


def history_lines(run: Run, entries: Sequence[TensorHistoryEntry]) -> Lines:
    """Yield a table by step for each tensor, as the lowest rank that holds it saw it."""
    by_tensor: dict[tuple[str, str], list[TensorHistoryEntry]] = {}
    for entry in entries:
        by_tensor.setdefault((entry.model, entry.name), []).append(entry)
    for index, of_tensor in enumerate(by_tensor.values()):
        if index:
            yield Text()
        rank = of_tensor[0].rank
        of_rank = [entry for entry in of_tensor if entry.rank == rank]
        other_ranks = {entry.rank for entry in of_tensor} - {rank}
        yield _title(run, of_rank, other_ranks)
        before_exit = [entry for entry in of_rank if entry.event.kind != Kind.EXIT]
        yield from _steps_table(run, before_exit or of_rank)


def _title(run: Run, entries: Sequence[TensorHistoryEntry], other_ranks: set[int]) -> Text:
    # A sharded weight may be read whole elsewhere. After an update it is the rank's own piece.
    updated = [entry for entry in entries if entry.role == Role.UPDATED_WEIGHT]
    entry = updated[0] if updated else entries[0]
    name = entry.name
    if model := model_titles(run.rank(entry.rank)).get(entry.model, entry.model):
        name += f" of {model}"
    shape = ""
    if tensor_layout := entry.tensor.layout:
        shape = f", {tensor_layout['dtype']} {tensor_layout['shape']}"
        if "whole_shape" in tensor_layout:
            shape += f" of {tensor_layout['whole_shape']}"
    hint = f" (--rank shows {span_of_ranks(other_ranks)})" if other_ranks else ""
    return Text.assemble((f"{name} on rank {entry.rank}", "bold"), shape, (hint, "dim"))


def _steps_table(run: Run, entries: Sequence[TensorHistoryEntry]) -> Lines:
    columns = []
    steps: set[int] = set()
    for kind, tensors in _last_in_each_step(entries).items():
        steps.update(tensors)
        columns.append(_magnitude_column(kind, tensors))
        if kind in _STATE_KINDS:
            columns.append(_StepColumn("moved by", _change_cells(entries)))
        if kind in ("weight", "gradient"):
            distances = replica_distances(run, entries[0], of_weights=kind == "weight")
            if distances:
                columns.append(_replicas_column(distances))

    notable = set(chain.from_iterable(column.notable_steps for column in columns))
    shown = _steps_to_show(sorted(steps), notable)
    titles = heading("step", *(column.title for column in columns))
    rows: list[Sequence[str | Text]] = [titles]
    for step in shown:
        rows.append([str(step), *(column.cells.get(step, "-") for column in columns)])
    yield from table(rows, right=range(len(titles)), indent="  ")
    if hidden := len(steps) - len(shown):
        yield Text(f"  {counted(hidden, 'step')} left out; --format json has all.", "dim")


def _last_in_each_step(
    entries: Sequence[TensorHistoryEntry],
) -> dict[str, dict[int, RecordedTensor]]:
    """Return the last fingerprint by kind, such as `weight` or `gradient`, and then by step."""
    last: dict[str, dict[int, RecordedTensor]] = {}
    for entry in entries:
        if entry.role not in _PARTIAL_GRADIENT_ROLES:
            kind = kind_of_role(entry.role).removeprefix("inner_").replace("_", " ")
            last.setdefault(kind, {})[entry.event.step] = entry.tensor
    return last


def _magnitude_column(kind: str, tensors: dict[int, RecordedTensor]) -> _StepColumn:
    """Return a column of norms, or of values for a scalar. Its peak and first NaN are notable."""
    is_scalar = all(tensor.value is not None for tensor in tensors.values())
    cells = {step: _magnitude_cell(tensor, is_scalar) for step, tensor in tensors.items()}
    peak = max(tensors, key=lambda step: tensors[step].norm)
    non_finite = [step for step, tensor in tensors.items() if not tensor.is_finite]
    return _StepColumn(kind if is_scalar else f"{kind} norm", cells, [peak, *non_finite[:1]])


def _replicas_column(distances: dict[int, float]) -> _StepColumn:
    """Return a column of how far the replicas are apart. Their first difference is notable."""
    cells = {step: _distance_cell(distance) for step, distance in distances.items()}
    differing = [step for step, distance in distances.items() if distance]
    return _StepColumn("replicas", cells, differing[:1])


def _change_cells(entries: Sequence[TensorHistoryEntry]) -> dict[int, str]:
    """Return how far a weight or a buffer moved in each step.

    That is from its last fingerprint before the step, or else its first in the step, to its last.
    Only fingerprints of the same piece of a sharded tensor are compared.
    """
    cells = {}
    latest: dict[str, RecordedTensor] = {}  # by piece
    at_step_start: dict[tuple[int, str], RecordedTensor] = {}  # by step and piece
    for entry in entries:
        if kind_of_role(entry.role) not in _STATE_KINDS:
            continue
        new = entry.tensor
        piece = str(new.layout)
        old = at_step_start.setdefault((entry.event.step, piece), latest.get(piece, new))
        latest[piece] = new
        if old is not new:
            cells[entry.event.step] = _change_cell(old, new)
    return cells


def _change_cell(old: RecordedTensor, new: RecordedTensor) -> str:
    if old.same_as(new):
        return "0"
    change = relative_change([(old, new)])
    if change is None or not math.isfinite(change):
        return "-"
    return short_percent(change)


def _steps_to_show(steps: list[int], notable: set[int]) -> list[int]:
    """Return both ends, an even spread, and each notable step with the one before it."""
    if len(steps) <= _MAX_STEPS:
        return steps
    spread = steps[:: math.ceil(len(steps) / _SPREAD_STEPS)]
    wanted = {*steps[:_STEPS_AT_EACH_END], *steps[-_STEPS_AT_EACH_END:], *spread, *notable}
    return [step for step in steps if step in wanted or step + 1 in notable]


def _magnitude_cell(tensor: RecordedTensor, as_value: bool = False) -> str | Text:
    if count := int(tensor.fingerprint["nonfinite"]):
        return Text(f"{count:,} not finite", "bold red")
    return format_number(tensor.value if as_value else tensor.norm)


def _distance_cell(distance: float) -> str | Text:
    if not distance:
        return "equal"
    if math.isnan(distance):
        return Text("differ", "red")
    return Text(f"{short_percent(distance)} apart", "red")
