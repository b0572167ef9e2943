"""One self-contained page about a run. docs/report.md describes it."""

from collections.abc import Sequence
from pathlib import Path

from ...check import Verdict
from ...run import Run
from ...verdicts import Checked
from ..destination import replacing
from .page import render

__all__ = ["write_report"]


def write_report(
    run: Run,
    verdict: Verdict,
    path: Path,
    against: Sequence[Run] = (),
    attempts: Sequence[Checked] = (),
) -> None:
    """Raise `TraceError` if `path` cannot be written, or is part of a run.

    `attempts` are the other attempts of `run`.
    """
    with replacing(path, run.path, "report.html", others=[good.path for good in against]) as file:
        file.write(render(run, verdict, against, attempts).encode())
