"""Turns what the ranks' experiments measured into rules that hold their faults already.

The engine of `trace check` then treats them as it does any rule: it files each finding under its
cause, applies the user's settings and comments, and lists what was skipped.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ranktrace._analyzer.check.experiments import DeclaredExperiment
from ranktrace._analyzer.check.finding import Fault, Severity
from ranktrace._analyzer.check.rule import Rule
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site
from ranktrace._analyzer.words import some_of
from ranktrace._replay.verify.experiment import ExperimentOutcome, SourceLine, Violation
from ranktrace._tracer.format.locations import LibraryLocation, Location


class ExperimentResult(NamedTuple):
    """What came of one experiment on all ranks."""

    experiment: DeclaredExperiment
    step: int | None  # None if no step was replayed for it
    outcomes: Mapping[int, ExperimentOutcome]  # by rank
    library_files: frozenset[str] = frozenset()  # the stacks' files that are of installed packages

    @property
    def skip_reason(self) -> str | None:
        """Why no rank could run the experiment, or None if one did."""
        outcomes = self.outcomes.values()
        if any(outcome.examined for outcome in outcomes):
            return None
        return next(obstacle for outcome in outcomes for obstacle in outcome.obstacles)

    @property
    def traceback(self) -> str | None:
        """That of a rank on which the experiment failed by an exception, if there is one."""
        return max(outcome.traceback for outcome in self.outcomes.values()) or None

    @property
    def notes(self) -> list[str]:
        """Sentences on what an experiment that ran has left unexamined."""
        if self.skip_reason:
            return []
        ranks_by_note: dict[str, list[int]] = {}
        for rank, outcome in self.outcomes.items():
            obstacles = [f"A part of the step was left out, as {why}." for why in outcome.obstacles]
            for note in dict.fromkeys(outcome.notes + obstacles):
                ranks_by_note.setdefault(note, []).append(rank)
        notes = []
        for note, ranks in ranks_by_note.items():
            where = self.experiment.name
            if len(ranks) < len(self.outcomes):
                where += f" on rank {some_of([str(rank) for rank in ranks], 3)}"
            notes.append(f"{where}: {note}")
        return notes


def skipped_experiment(experiment: DeclaredExperiment, reason: str) -> ExperimentResult:
    """Return the result of an experiment that could not even be tried."""
    return ExperimentResult(experiment, None, {0: ExperimentOutcome(obstacles=[reason])})


def as_rule(result: ExperimentResult, replayed: Run) -> Rule:
    """Return a rule that reports an experiment's violations, or is skipped for its reason."""
    faults = _faults(result)

    def was_replayed(run: Run) -> str | None:
        if run.attempt == replayed.attempt:
            return None
        return f"only attempt {replayed.attempt} was replayed"

    return replace(
        result.experiment.rule,
        needs=(was_replayed,),
        silence_needs=(lambda _run: result.skip_reason,),
        check=lambda _run: faults,
    )


def _faults(result: ExperimentResult) -> list[Fault]:
    """Return one fault for each place. Ranks and micro-batches measure one cause differently."""
    by_place: dict[object, Fault] = {}
    for rank, outcome in result.outcomes.items():
        for violation in outcome.violations:
            fault = _as_fault(violation, rank, result)
            place = (tuple(fault.sites[:1]), fault.remedy, fault.severity)
            first = by_place.get(place, fault)
            by_place[place] = replace(first, ranks=sorted({*first.ranks, rank}))
    return list(by_place.values())


def _as_fault(violation: Violation, rank: int, result: ExperimentResult) -> Fault:
    return Fault(
        step=result.step or 0,
        ranks=[rank],
        message=violation.message,
        remedy=violation.remedy,
        sites=_sites(violation.lines, result.library_files),
        consequence=violation.consequence,
        tensors=list(violation.tensors),
        severity=Severity(violation.severity) if violation.severity else None,
    )


def _sites(lines: Sequence[SourceLine], library_files: frozenset[str]) -> list[Site]:
    """A line of an installed package is shown, since a model's layers are often in one."""
    sites = []
    for stack, label in lines:
        if not stack:
            continue
        innermost, *callers = (Location(*frame) for frame in stack)
        if innermost.file in library_files:
            innermost = LibraryLocation(*innermost)
            innermost.caller = callers[0] if callers else None
        sites.append(Site(innermost, label))
    return sites
