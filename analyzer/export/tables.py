"""A run as Arrow record batches, a bounded number of rows at a time."""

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
from ranktrace._analyzer.report.content.describe import exception_of
from ranktrace._analyzer.report.json import dump_json
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.tensor_names import full_tensor_name
from ranktrace._analyzer.training.step_metrics import all_step_metrics, measure_updates
from ranktrace._analyzer.training.update_ratios import stack_fingerprints
from ranktrace._analyzer.words import span_of_ranks
from ranktrace._tracer.format.fingerprint import SKETCH_BUCKETS
from ranktrace._tracer.format.reading.reader import Location, RecordedTensor

Row = tuple[Any, ...]
Batches = Iterator[pa.RecordBatch]

_ROWS_AT_ONCE = 65_536


def batches(
    table: str,
    chosen: ExportSelection,
    findings: Callable[[], Iterable[Finding]],
    name: str = "*",
    role: str | None = None,
) -> Batches:
    """The glob `name` and `role` narrow the fingerprints."""
    if table == "fingerprints":
        return _fingerprints(chosen, name, role)
    if table == "findings":
        rows = _findings(chosen, findings())
    else:
        makers = {"ranks": _ranks, "steps": _steps, "updates": _updates, "events": _events}
        rows = makers[table](chosen)
    schema = SCHEMAS[table]
    return (pa.record_batch(_columns(schema, chunk), schema) for chunk in _chunks(rows))


def _ranks(chosen: ExportSelection) -> Iterator[Row]:
    return (
        (
            rank.number,
            chosen.run.attempt,
            rank.process.get("host"),
            int(rank.process.get("started", 0) * 1e9),
            rank.step_count,
            rank.ended_well,
        )
        for rank in chosen.ranks
    )


def _steps(chosen: ExportSelection) -> Iterator[Row]:
    return (
        (rank.number, *each)
        for rank in chosen.ranks
        for each in all_step_metrics(chosen.run, rank)
        if chosen.covers(each.step)
    )


def _updates(chosen: ExportSelection) -> Iterator[Row]:
    for rank in chosen.ranks:
        for step in chosen.steps_of(rank):
            if step.updates:
                for measured in measure_updates(rank, step):
                    yield (rank.number, *measured.figures)


def _events(chosen: ExportSelection) -> Iterator[Row]:
    place = functools.cache(functools.partial(_place, chosen.run))
    return (
        (
            rank.number,
            event.step,
            event.seq,
            event.parent and event.parent.seq,
            event.kind,
            event.subject,
            event.thread,
            event.start_ns,
            event.seconds,
            exception_of(event),
            *place(event.stack[:1]),
            dump_json(event.details | event.outcome, indent=None),
        )
        for rank in chosen.ranks
        for step in chosen.steps_of(rank)
        for event in step.events
    )


def _findings(chosen: ExportSelection, findings: Iterable[Finding]) -> Iterator[Row]:
    numbers = {rank.number for rank in chosen.ranks}
    return (
        (
            *(each.rule, each.category, each.severity, each.step),
            *map(list, (each.ranks, each.blame, map(_encodable, each.tensors))),
            *(each.message, each.consequence, each.remedy),
            *_place(chosen.run, [site.location for site in each.sites]),
        )
        for each in findings
        if chosen.covers(each.step) and numbers.intersection(each.ranks or numbers)
    )


def _fingerprints(chosen: ExportSelection, name: str, role: str | None) -> Batches:
    schema = SCHEMAS["fingerprints"]
    for chunk in _chunks(_read_tensors(chosen, name, role)):
        described, tensors = zip(*chunk, strict=True)
        rows = stack_fingerprints(tensors)
        columns = _columns(schema, described)
        for field in schema.names[len(columns) : -1]:
            columns.append(pa.array(np.ascontiguousarray(rows[field]), schema.field(field).type))
        sketches = pa.FixedSizeListArray.from_arrays(rows["sketch"].ravel(), SKETCH_BUCKETS)
        yield pa.record_batch([*columns, sketches], schema)


def _read_tensors(
    chosen: ExportSelection, glob: str, role: str | None
) -> Iterator[tuple[Row, RecordedTensor]]:
    is_wanted = functools.cache(lambda name: name == glob or matches_any(name, [glob]))
    holders = functools.cache(lambda ranks: span_of_ranks(ranks).partition(" ")[2] or None)
    for rank in chosen.ranks:
        for event in (event for step in chosen.steps_of(rank) for event in step.events):
            for reading in event.readings if role is None else event.readings_of(role):
                model = rank.shared_name(reading.owner) or None
                head = (rank.number, event.step, event.seq, reading.role, model)
                replicas = holders(reading.replicas)
                for own_name, tensor in reading.tensors().items():
                    if is_wanted(name := full_tensor_name(event, reading.role, own_name)):
                        layout = map((tensor.layout or {}).get, ("dtype", "shape", "whole_shape"))
                        yield (*head, name, *layout, replicas, tensor.value), tensor


def _place(run: Run, stack: Sequence[Location]) -> Row:
    return (run.short_path(stack[0].file), stack[0].line) if stack else (None, None)


def _chunks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    while chunk := list(islice(rows, _ROWS_AT_ONCE)):
        yield chunk


def _columns(schema: pa.Schema, rows: Sequence[Row]) -> list[pa.Array]:
    """The schema's first columns, as many as the rows have."""
    return [*map(_column, schema.types, zip(*rows, strict=True))]


def _column(kind: pa.DataType, values: Row) -> pa.Array:
    try:
        return pa.array(values, kind)
    except UnicodeError:
        return pa.array([value and _encodable(value) for value in values], kind)


def _encodable(text: str) -> str:
    """A file name that is not UTF-8 has lone surrogates, and Arrow holds nothing but UTF-8."""
    return text.encode(errors="backslashreplace").decode()
