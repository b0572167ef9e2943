"""Turns a run into the rows of the exported tables, as Arrow record batches of bounded size.

Each row is a tuple whose values are in the order of the table's columns in `schemas`.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from ranktrace._analyzer.check.config import matches_any
from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.export.schemas import SCHEMAS
from ranktrace._analyzer.export.selection import ExportSelection
from ranktrace._analyzer.report.content.events import exception_of
from ranktrace._analyzer.report.json import dump_json
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.tensor_names import full_tensor_name
from ranktrace._analyzer.training.step_metrics import all_step_metrics, measure_updates
from ranktrace._analyzer.training.update_ratios import stack_fingerprints
from ranktrace._analyzer.words import span_of_ranks
from ranktrace._tracer.format.fingerprint import SKETCH_BUCKETS
from ranktrace._tracer.format.locations import Location
from ranktrace._tracer.format.tensor import RecordedTensor

_Row = tuple[Any, ...]

_ROWS_AT_ONCE = 65_536  # bounds the memory that the export of a long run takes

# These last columns of the table `fingerprints` are copied from NumPy arrays, and `sketch` follows.
_FINGERPRINT_COLUMNS = ("hash", "norm", "max_abs", "nonfinite")


def table_batches(
    table: str,
    selection: ExportSelection,
    findings: Callable[[], Iterable[Finding]],
    name: str = "*",
    role: str | None = None,
) -> Iterator[pa.RecordBatch]:
    """Return the batches of the table that `table` names.

    `findings` is called only for the table of findings, since a check takes time. The glob `name`
    and `role` narrow the table of fingerprints.
    """
    if table == "fingerprints":
        return _fingerprint_batches(selection, name, role)
    if table == "findings":
        rows = _finding_rows(selection, findings())
    else:
        rows = _ROW_FUNCTIONS[table](selection)
    schema = SCHEMAS[table]
    return (pa.record_batch(_to_columns(schema, chunk), schema) for chunk in _chunks(rows))


def _rank_rows(selection: ExportSelection) -> Iterator[_Row]:
    for rank in selection.ranks:
        host = rank.process.get("host")
        started_ns = int(rank.process.get("started", 0) * 1e9)
        yield rank.number, selection.run.attempt, host, started_ns, rank.step_count, rank.ended_well


def _step_rows(selection: ExportSelection) -> Iterator[_Row]:
    for rank in selection.ranks:
        for metrics in all_step_metrics(selection.run, rank):
            if selection.covers(metrics.step):
                yield (rank.number, *metrics)


def _update_rows(selection: ExportSelection) -> Iterator[_Row]:
    for rank in selection.ranks:
        for step in selection.steps_of(rank):
            if step.updates:
                for measured in measure_updates(rank, step):
                    yield (rank.number, *measured.metrics)


def _event_rows(selection: ExportSelection) -> Iterator[_Row]:
    file_and_line = functools.cache(functools.partial(_file_and_line, selection.run))
    for rank in selection.ranks:
        for event in selection.events_of(rank):
            yield (
                rank.number,
                event.step,
                event.seq,
                event.parent.seq if event.parent else None,
                event.kind,
                event.subject,
                event.thread,
                event.start_ns,
                event.seconds,
                exception_of(event),
                *file_and_line(event.stack[:1]),
                dump_json(event.details | event.outcome, indent=None),
            )


_ROW_FUNCTIONS = {
    "ranks": _rank_rows,
    "steps": _step_rows,
    "updates": _update_rows,
    "events": _event_rows,
}


def _finding_rows(selection: ExportSelection, findings: Iterable[Finding]) -> Iterator[_Row]:
    selected_ranks = {rank.number for rank in selection.ranks}
    for finding in findings:
        affected = finding.ranks or selected_ranks  # a finding without ranks is about all
        if not selection.covers(finding.step) or selected_ranks.isdisjoint(affected):
            continue
        yield (
            finding.rule,
            finding.category,
            finding.severity,
            finding.step,
            list(finding.ranks),
            list(finding.blame),
            [_valid_utf8(name) for name in finding.tensors],
            finding.message,
            finding.consequence,
            finding.remedy,
            *_file_and_line(selection.run, [site.location for site in finding.sites]),
        )


def _fingerprint_batches(
    selection: ExportSelection, name: str, role: str | None
) -> Iterator[pa.RecordBatch]:
    schema = SCHEMAS["fingerprints"]
    for chunk in _chunks(_selected_tensors(selection, name, role)):
        rows, tensors = zip(*chunk, strict=True)
        columns = _to_columns(schema, rows)
        fingerprints = stack_fingerprints(tensors)
        for column in _FINGERPRINT_COLUMNS:
            values = np.ascontiguousarray(fingerprints[column])
            columns.append(pa.array(values, schema.field(column).type))
        sketches = fingerprints["sketch"].ravel()
        columns.append(pa.FixedSizeListArray.from_arrays(sketches, SKETCH_BUCKETS))
        yield pa.record_batch(columns, schema)


def _selected_tensors(
    selection: ExportSelection, glob: str, role: str | None
) -> Iterator[tuple[_Row, RecordedTensor]]:
    """Yield each tensor that matches, after its row's values up to the fingerprint's columns."""

    @functools.cache
    def is_wanted(name: str) -> bool:
        return name == glob or matches_any(name, [glob])

    rank_ranges = functools.cache(_rank_ranges)
    for rank in selection.ranks:
        for event in selection.events_of(rank):
            for reading in event.readings if role is None else event.readings_of(role):
                model = rank.shared_name(reading.owner) or None
                where = (rank.number, event.step, event.seq, reading.role, model)
                replicas = rank_ranges(reading.replicas)
                for stored_name, tensor in reading.tensors().items():
                    name = full_tensor_name(event, reading.role, stored_name)
                    if is_wanted(name):
                        yield (*where, name, *_layout_of(tensor), replicas, tensor.value), tensor


def _layout_of(tensor: RecordedTensor) -> _Row:
    if not tensor.layout:
        return None, None, None
    return tensor.layout.get("dtype"), tensor.layout.get("shape"), tensor.layout.get("whole_shape")


def _rank_ranges(ranks: Sequence[int]) -> str | None:
    """Return rank numbers as `0-3, 8`, or None if there are none."""
    _noun, _, ranges = span_of_ranks(ranks).partition(" ")
    return ranges or None


def _file_and_line(run: Run, stack: Sequence[Location]) -> _Row:
    if not stack:
        return None, None
    return run.short_path(stack[0].file), stack[0].line


def _chunks(rows: Iterator[_Row]) -> Iterator[list[_Row]]:
    while chunk := list(islice(rows, _ROWS_AT_ONCE)):
        yield chunk


def _to_columns(schema: pa.Schema, rows: Sequence[_Row]) -> list[pa.Array]:
    """Return the schema's first columns, as many as the rows have values."""
    values_by_column = zip(*rows, strict=True)
    return list(map(_to_array, schema.types, values_by_column))


def _to_array(data_type: pa.DataType, values: _Row) -> pa.Array:
    try:
        return pa.array(values, data_type)
    except UnicodeError:
        return pa.array([_valid_utf8(text) if text else text for text in values], data_type)


def _valid_utf8(text: str) -> str:
    """Escape the lone surrogates of a file name that is not UTF-8, since Arrow refuses them."""
    return text.encode(errors="backslashreplace").decode()
