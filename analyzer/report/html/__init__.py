"""One self-contained page about a run. docs/report.md describes it."""

from collections.abc import Sequence
from pathlib import Path

from ...check import Verdict
from ...run import Run
from ..destination import replacing
from .page import render

__all__ = ["write_report"]


def write_report(run: Run, verdict: Verdict, path: Path, against: Sequence[Run] = ()) -> None:
    """Raise `TraceError` if `path` cannot be written, or is part of a run."""
    with replacing(path, run.path, "report.html", others=[good.path for good in against]) as file:
        file.write(render(run, verdict, against).encode())
