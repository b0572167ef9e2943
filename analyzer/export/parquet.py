"""Writes a run's tables as Parquet files."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import pyarrow.parquet as pq

from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.export.schemas import SCHEMAS
from ranktrace._analyzer.export.selection import ExportSelection
from ranktrace._analyzer.export.tables import batches
from ranktrace._analyzer.trace.output_file import atomic_output
from ranktrace._tracer.format.errors import TraceError


def write_parquet(
    chosen: ExportSelection, findings: Iterable[Finding], folder: Path
) -> dict[Path, int]:
    """Earlier tables are replaced once all the new ones are whole. Returns each file's rows."""
    _make(folder)
    counts = {}
    with ExitStack() as drafts:
        for name, schema in SCHEMAS.items():
            path = folder / f"{name}.parquet"
            file = drafts.enter_context(atomic_output(path, chosen.run.path, path.name))
            counts[path] = 0
            with pq.ParquetWriter(file, schema, compression="zstd") as writer:
                for batch in batches(name, chosen, lambda: findings):
                    writer.write_batch(batch)
                    counts[path] += batch.num_rows
    return counts


def _make(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        raise TraceError(f"{folder} is a file, and the tables need a folder") from error
    except OSError as error:
        raise TraceError(f"cannot write to {folder}: {error.strerror}") from error
