"""Writes a run's tables as Parquet files, for `trace export`."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import pyarrow.parquet as pq

from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.export.schemas import SCHEMAS
from ranktrace._analyzer.export.selection import ExportSelection
from ranktrace._analyzer.export.tables import table_batches
from ranktrace._analyzer.trace.output_file import atomic_output
from ranktrace._tracer.format.errors import TraceError


def write_parquet(
    selection: ExportSelection, findings: Iterable[Finding], folder: Path
) -> dict[Path, int]:
    """Write a file for each table into `folder`, and return the number of rows in each.

    The files of an earlier export are replaced only once all the new ones are complete.
    """
    _make_folder(folder)
    row_counts = {}
    with contextlib.ExitStack() as outputs:
        for name, schema in SCHEMAS.items():
            path = folder / f"{name}.parquet"
            file = outputs.enter_context(atomic_output(path, selection.run.path, path.name))
            row_counts[path] = 0
            with pq.ParquetWriter(file, schema, compression="zstd") as writer:
                for batch in table_batches(name, selection, lambda: findings):
                    writer.write_batch(batch)
                    row_counts[path] += batch.num_rows
    return row_counts


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        raise TraceError(f"{folder} is a file, and the tables need a folder") from error
    except OSError as error:
        raise TraceError(f"cannot write to {folder}: {error.strerror}") from error
