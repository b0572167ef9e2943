"""The columns of the exported tables, which docs/export.md explains.

Users' queries depend on these names and types, so they must stay. `tables` makes the rows, with
their values in the same order.
"""

import pyarrow as pa

from ranktrace._tracer.format.fingerprint import SKETCH_BUCKETS

VERSION = 1  # stored in the metadata of each table

# Hashes apart, every whole number is an int64, so that no arithmetic on a column wraps.
_INT = pa.int64()
_INTS = pa.list_(_INT)
_FLOAT = pa.float64()
_TEXT = pa.string()
_TIME = pa.timestamp("ns", "UTC")


def _schema(**columns: pa.DataType) -> pa.Schema:
    return pa.schema(columns.items(), {"ranktrace.schema": str(VERSION)})


SCHEMAS = {
    "ranks": _schema(
        rank=_INT, attempt=_INT, host=_TEXT, started=_TIME, steps=_INT, ended_well=pa.bool_()
    ),
    "steps": _schema(
        rank=_INT,
        step=_INT,
        ending=_TEXT,
        loss=_FLOAT,
        learning_rate=_FLOAT,
        gradient_norm=_FLOAT,
        update_ratio=_FLOAT,
        loss_scale=_FLOAT,
        seconds=_FLOAT,
        gradient_norm_before_clipping=_FLOAT,
        optimizer=_TEXT,
        segment=_INT,
    ),
    "updates": _schema(
        rank=_INT,
        step=_INT,
        segment=_INT,
        optimizer=_TEXT,
        loss=_FLOAT,
        learning_rate=_FLOAT,
        gradient_norm=_FLOAT,
        gradient_norm_before_clipping=_FLOAT,
    ),
    "events": _schema(
        rank=_INT,
        step=_INT,
        event=_INT,
        parent=_INT,
        kind=_TEXT,
        subject=_TEXT,
        thread=_INT,
        start=_TIME,
        seconds=_FLOAT,
        raised=_TEXT,
        file=_TEXT,
        line=_INT,
        details=_TEXT,
    ),
    "fingerprints": _schema(
        rank=_INT,
        step=_INT,
        event=_INT,
        role=_TEXT,
        model=_TEXT,
        name=_TEXT,
        dtype=_TEXT,
        shape=_INTS,
        whole_shape=_INTS,
        replicas=_TEXT,
        value=_FLOAT,
        hash=pa.uint64(),
        norm=_FLOAT,
        max_abs=_FLOAT,
        nonfinite=_INT,
        sketch=pa.list_(pa.float32(), SKETCH_BUCKETS),
    ),
    "findings": _schema(
        rule=_TEXT,
        category=_TEXT,
        severity=_TEXT,
        step=_INT,
        ranks=_INTS,
        blame=_INTS,
        tensors=pa.list_(_TEXT),
        message=_TEXT,
        consequence=_TEXT,
        remedy=_TEXT,
        file=_TEXT,
        line=_INT,
    ),
}
