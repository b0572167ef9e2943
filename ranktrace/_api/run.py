"""`ranktrace.open_run()` and its `Run`, which gives a run's tables and its whole tensors."""

import os
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

import numpy as np

from ranktrace._analyzer.check.config_file import load_config
from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.export.selection import select
from ranktrace._analyzer.export.tensor_query import TensorQuery, load_tensor
from ranktrace._analyzer.report.content.run import describe_run
from ranktrace._analyzer.trace import opening
from ranktrace._analyzer.trace import run as model
from ranktrace._tracer.format.errors import TraceError

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

__all__ = ["Run", "TraceError", "open_run"]

PathLike = str | os.PathLike[str]
Numbers = SupportsIndex | Iterable[int] | None
Table = Literal["ranks", "steps", "updates", "events", "fingerprints", "findings"]


def open_run(path: PathLike | None = None, *, attempt: int | None = None) -> "Run":
    """Open a run. The default is the latest one in traces/, and its last attempt that trained.

    A running job is read as far as it has come. Open it again to see more.
    `check` covers the other attempts too, unless `attempt` is given.
    """
    return Run(opening.open_run(None if path is None else Path(path), attempt))


class Run:
    """One attempt of a recorded run, as `open_run` returns it.

    docs/export.md lists the columns of its tables.

    `rank` and `step` each take a number or several, such as `range(100, 110)`.
    """

    def __init__(self, run: model.Run) -> None:
        self._run = run

    def __repr__(self) -> str:
        return f"<Run {self.path}: {describe_run(self._run)}>"

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._run.path

    @property
    def attempt(self) -> int:
        """The attempt to which the tables and tensors belong."""
        return self._run.attempt

    @property
    def attempts(self) -> list[int]:
        """All attempts of the run, each of which `open_run` can open."""
        return list(self._run.attempts)

    @property
    def ranks(self) -> list[int]:
        """The numbers of the ranks that have a trace."""
        return list(self._run.ranks)

    @property
    def step_count(self) -> int:
        """The number of steps. As a step's number it means the tail, after the last update."""
        return self._run.step_count

    @property
    def status(self) -> str:
        """`complete`, `running`, `crashed` or `killed`."""
        return str(self._run.status)

    @property
    def warnings(self) -> list[str]:
        """What is missing from the trace, and so from every answer about it."""
        return self._run.warnings

    def steps(self, *, rank: Numbers = None, step: Numbers = None) -> "pd.DataFrame":
        """Return a row for each step of each rank, with its loss, learning rate and the like."""
        return _data_frame(self.arrow("steps", rank=rank, step=step))

    def updates(self, *, rank: Numbers = None, step: Numbers = None) -> "pd.DataFrame":
        """Return a row for each optimizer in each step, with its own loss and learning rate."""
        return _data_frame(self.arrow("updates", rank=rank, step=step))

    def events(self, *, rank: Numbers = None, step: Numbers = None) -> "pd.DataFrame":
        """Return a row for each call, with its line and its duration."""
        return _data_frame(self.arrow("events", rank=rank, step=step))

    def fingerprints(
        self,
        name: str | None = None,
        *,
        role: str | None = None,
        rank: Numbers = None,
        step: Numbers = None,
    ) -> "pd.DataFrame":
        """Return a row for each time that a tensor was read. `name` may be a glob."""
        return _data_frame(self.arrow("fingerprints", name=name, role=role, rank=rank, step=step))

    def findings(self) -> "pd.DataFrame":
        """Return a row for each finding of `trace check` in this attempt."""
        return _data_frame(self.arrow("findings"))

    def arrow(
        self,
        table: Table,
        *,
        name: str | None = None,
        role: str | None = None,
        rank: Numbers = None,
        step: Numbers = None,
    ) -> "pa.Table":
        """Return a table as `trace export` writes it. `name` and `role` narrow the fingerprints."""
        import pyarrow as pa

        from ranktrace._analyzer.export import tables
        from ranktrace._analyzer.export.schemas import SCHEMAS

        if table not in SCHEMAS:
            raise TraceError(f"there is no table '{table}'; choose from {', '.join(SCHEMAS)}")
        if table != "fingerprints" and (name or role):
            raise TraceError("only the fingerprints have a name and a role")
        selection = select(self._run, _as_iterable(rank), _as_iterable(step))
        batches = tables.table_batches(
            table, selection, lambda: check(self._run, load_config()).findings, name or "*", role
        )
        return pa.Table.from_batches(batches, SCHEMAS[table])

    def tensor(
        self,
        name: str,
        *,
        step: int,
        role: str | None = None,
        rank: int | None = None,
        model: str | None = None,
        index: int = 0,
    ) -> np.ndarray[Any, Any]:
        """Return a tensor from `--keep`, a snapshot or the black box. bfloat16 comes as float32.

        `role` defaults to the first in the step, which for a parameter is its weight before the
        update. With `rank` you get that rank's piece. Without, the lowest rank's, and shards are
        put together. `index` chooses among several in one step, such as micro-batches.
        `model` is a name such as `Linear#2`, or the variable that holds the model.
        """
        return load_tensor(self._run, TensorQuery(name, step, role, model, index), rank)


def opened(run: Run | PathLike | None) -> model.Run:
    """Return the analyzer's own object for a `Run` or a path. None means the latest run."""
    if isinstance(run, Run):
        return run._run
    return open_run(run)._run


def path_of(run: Run | PathLike | None) -> Path | None:
    """Return a `Run` or a path as a `Path`, and leave None as it is."""
    if run is None:
        return None
    return run.path if isinstance(run, Run) else Path(run)


def _as_iterable(numbers: Any) -> Iterable[int] | None:
    return [int(numbers)] if isinstance(numbers, Integral) else numbers


def _data_frame(table: "pa.Table") -> "pd.DataFrame":
    """Convert a table, and keep its integer columns with nulls from becoming floats."""
    import pandas as pd

    frame: pd.DataFrame = table.to_pandas()
    return frame.astype({name: pd.Int64Dtype() for name in ("parent", "line") if name in frame})
