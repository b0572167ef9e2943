"""One self-contained page about a run. docs/report.md describes it."""

from collections.abc import Sequence
from pathlib import Path

from ranktrace._analyzer.check.attempts import CheckedAttempt
from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.report.html.page import render
from ranktrace._analyzer.trace.output_file import atomic_output
from ranktrace._analyzer.trace.run import Run

__all__ = ["write_report"]


def write_report(
    run: Run,
    verdict: CheckResult,
    path: Path,
    against: Sequence[Run] = (),
    attempts: Sequence[CheckedAttempt] = (),
) -> None:
    """Raise `TraceError` if `path` cannot be written, or is part of a run.

    `attempts` are the other attempts of `run`.
    """
    with atomic_output(
        path, run.path, "report.html", others=[good.path for good in against]
    ) as file:
        file.write(render(run, verdict, against, attempts).encode())
