"""The part of a run that is wanted."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.settings import parse_settings


@dataclass(frozen=True)
class ExportSelection:
    run: Run
    ranks: list[Rank]
    steps: frozenset[int] | None = None  # None for all

    def covers(self, step: int) -> bool:
        return self.steps is None or step in self.steps

    def steps_of(self, rank: Rank) -> Iterator[Step]:
        return (step for step in rank.steps if self.covers(step.number))


def select(
    run: Run, ranks: Iterable[int] | None = None, steps: Iterable[int] | None = None
) -> ExportSelection:
    """A range of steps may reach past the run's end, as a slice may, but it must meet the run."""
    chosen = list(run.ranks.values()) if ranks is None else [*map(run.rank, sorted(set(ranks)))]
    if steps is None:
        return ExportSelection(run, chosen)
    wanted = steps if isinstance(steps, range) else set(steps)
    if not (present := frozenset(n for n in range(run.step_count + 1) if n in wanted)):
        for first in wanted:
            run.require_step(first)
        raise TraceError("no step is chosen")
    return ExportSelection(run, chosen, present)


def steps_named(run: Run, text: str) -> list[int]:
    """`text` is as for `trace record --steps`."""
    settings = parse_settings(level="op", steps=text, free_bytes=0)
    covered = list(filter(settings.covers, range(run.step_count + 1)))
    return covered or [settings.steps[0][0] or 0]
