"""Checks and holds the ranks and steps that the user wants exported."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.settings import parse_settings


@dataclass(frozen=True)
class ExportSelection:
    """Some ranks and steps of a run. Make one with `select`."""

    run: Run
    ranks: list[Rank]
    steps: frozenset[int] | None = None  # None for all

    def covers(self, step: int) -> bool:
        """Return whether the step of that number is selected."""
        return self.steps is None or step in self.steps

    def steps_of(self, rank: Rank) -> Iterator[Step]:
        """Yield a rank's selected steps."""
        for step in rank.steps:
            if self.covers(step.number):
                yield step

    def events_of(self, rank: Rank) -> Iterator[Event]:
        """Yield the events of a rank's selected steps."""
        for step in self.steps_of(rank):
            yield from step.events


def select(
    run: Run, ranks: Iterable[int] | None = None, steps: Iterable[int] | None = None
) -> ExportSelection:
    """Return a selection, in which None means all. Raise `TraceError` if the run lacks a rank.

    `steps` may reach past the run's end, as a slice may, but at least one must be in the run.
    """
    if ranks is None:
        selected_ranks = list(run.ranks.values())
    else:
        selected_ranks = [run.rank(number) for number in sorted(set(ranks))]
    if steps is None:
        return ExportSelection(run, selected_ranks)
    wanted = steps if isinstance(steps, range) else set(steps)  # a range may be huge
    present = frozenset(step for step in range(run.step_count + 1) if step in wanted)
    if not present:
        if wanted:
            run.require_step(next(iter(wanted)))  # raises, and says which steps there are
        raise TraceError("no step is chosen")
    return ExportSelection(run, selected_ranks, present)


def steps_named(run: Run, text: str) -> list[int]:
    """Return the run's steps that `text` names, in the syntax of `trace record --steps`.

    If it names none of them, return the first step that it does name, for `select` to refuse.
    """
    settings = parse_settings(level="op", steps=text, free_bytes=0)
    covered = [step for step in range(run.step_count + 1) if settings.covers(step)]
    if covered:
        return covered
    start, _ = settings.steps[0]
    return [start or 0]
