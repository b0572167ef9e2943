"""One self-contained page about a run. docs/report.md describes it."""

from collections.abc import Sequence
from pathlib import Path

from ranktrace._analyzer.check import Verdict
from ranktrace._analyzer.report.destination import replacing
from ranktrace._analyzer.report.html.page import render
from ranktrace._analyzer.run import Run
from ranktrace._analyzer.verdicts import Checked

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
