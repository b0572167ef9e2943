"""Replays a step from plan to verdict."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from analyzer.opening import open_run
from tracer.format import folder as layout
from tracer.format.errors import TraceError

from .plan import Plan
from .rerun import Options, Rerun, rerun
from .verdict import Verdict, judge

METHOD = "rerun"


@dataclass(frozen=True)
class Result:
    plan: Plan
    rerun: Rerun
    verdict: Verdict
    changed_sources: list[str]


def replay(
    plan: Plan, options: Options, output: Path | None, progress: Callable[[int], None]
) -> Result:
    """The replay's own trace is kept only if `output` says where."""
    changed = list(plan.changed_sources())
    with tempfile.TemporaryDirectory(prefix="ranktrace-") as scratch:
        folder = output or Path(scratch, "replay")
        outcome = rerun(plan, folder, options, progress)
        if not layout.is_run(folder):
            said = next(filter(str.strip, reversed(outcome.last_output)), "")
            cause = ": ".join(filter(None, [outcome.shortfall, said.strip()]))
            raise TraceError(f"the replay recorded nothing, because {cause}")
        replayed = open_run(folder, 0)
        return Result(plan, outcome, judge(plan, replayed), changed)
