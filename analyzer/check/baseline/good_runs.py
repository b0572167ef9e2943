"""Applies a `-changed` rule against each good run, and keeps what held in all of them.

The engine makes one `Baseline` for a check, and asks it about each rule that needs a good run.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import permutations

from ranktrace._analyzer.check.baseline.change import Change, ChangeEvidence
from ranktrace._analyzer.check.baseline.divergence import HARMLESS_STAGES
from ranktrace._analyzer.check.baseline.rank_pair import RankPair, rank_pairs
from ranktrace._analyzer.check.baseline.run_pair import RunPair
from ranktrace._analyzer.check.baseline.source_hints import is_another_program
from ranktrace._analyzer.check.finding import Fault, Severity
from ranktrace._analyzer.check.rule import Rule
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._tracer.format.errors import TraceError

# A rule's further changes are added to its finding as sentences. More would bury the first.
_MAX_FURTHER_CHANGES = 3


class Baseline:
    """The good runs that the user has given with `--against`, each paired with the current run."""

    def __init__(self, run: Run, good_runs: Sequence[Run]) -> None:
        self._good_runs = good_runs
        self._run_pairs = [RunPair(run, good) for good in good_runs]

    @property
    def notes(self) -> list[str]:
        """Sentences for the summary that say what limits the comparison."""
        notes: list[str] = []
        for runs in self._run_pairs:
            notes.extend(_limits_of(runs))
        return notes

    def skip_reason(self, rule: Rule) -> str | None:
        """Return why a rule cannot be applied against any of the good runs, or None if it can."""
        if not self._run_pairs:
            return "no good run was given (add --against)"
        reasons = [_skip_reason(rule, runs) for runs in self._run_pairs]
        return reasons[0] if all(reasons) else None

    def changes(self, rule: Rule) -> list[Fault]:
        """Return one fault for all that a rule finds against every good run, or an empty list."""
        usable = [runs for runs in self._run_pairs if not _skip_reason(rule, runs)]
        changes = _find_changes(rule, usable[0])
        for runs in usable[1:]:
            others = _find_changes(rule, runs)
            changes = [each for each in changes if any(_overlaps(each, other) for other in others)]
        if changes:
            changes = self._without_what_varies(rule, changes)
        return [_join(changes)] if changes else []

    def _without_what_varies(self, rule: Rule, changes: list[Change]) -> list[Change]:
        """Drop the changes that the good runs also show against each other."""
        variations = []
        for runs in self._pairs_of_good_runs:
            if not _skip_reason(rule, runs):
                variations += _find_changes(rule, runs)
        return [each for each in changes if not any(_covers(other, each) for other in variations)]

    @cached_property
    def _pairs_of_good_runs(self) -> list[RunPair]:
        pairs = []
        for one, other in permutations(self._good_runs, 2):
            # Two good runs are unrelated if each has a different one of the current run's models.
            with suppress(TraceError):
                pairs.append(RunPair(one, other))
        return pairs


def _limits_of(runs: RunPair) -> Iterator[str]:
    good = runs.good
    if good.status != RunStatus.COMPLETE:
        verb = {RunStatus.RUNNING: "is", RunStatus.KILLED: "was"}.get(good.status, "has")
        yield f"The good run {good.path} {verb} {good.status}."
    if is_another_program(runs.current, good):
        yield f"{good.path} is a run of another program, so differences from it may be no faults."
    if not runs.same_layout:
        yield f"{good.path} has other ranks or shards, so the first rank stands for all."
    harmless = [each for each in runs.divergences.values() if each.stage in HARMLESS_STAGES]
    differs_from_the_start = any(divergence.event.step == 0 for divergence in harmless)
    if not runs.can_compare_values or differs_from_the_start:
        yield (
            f"{good.path} has another seed, data or set-up, so the two were not compared value by "
            "value, which finds more."
        )


def _skip_reason(rule: Rule, runs: RunPair) -> str | None:
    pairs = rank_pairs(runs)
    if not pairs:
        return "the run has no training step"
    for need in rule.needs:
        if reason := need(pairs[0]):
            return reason
    return None


def _find_changes(rule: Rule, runs: RunPair) -> list[Change]:
    """Apply a rule to each pair of ranks. Return one change for each topic, with all its ranks."""
    by_topic: dict[str, Change] = {}
    for pair in rank_pairs(runs):
        for change in rule.check(pair):
            assert isinstance(change, Change)
            change = replace(change, ranks=change.ranks or pair.represented_ranks)
            if not change.severity and _may_be_a_later_phase(pair, change.step):
                change = replace(change, severity=Severity.INFO)
            by_topic[change.topic] = _merge(by_topic.get(change.topic, change), change)
    return list(by_topic.values())


def _may_be_a_later_phase(pair: RankPair, step: int) -> bool:
    """Return whether the good run ended before a step, and so says nothing about it."""
    last_comparable = pair.runs.good.step_count  # the tail, which follows the last step
    if not pair.runs.same_plan:
        last_comparable -= 1
    return step > last_comparable and step != pair.first_step


def _merge(one: Change, other: Change) -> Change:
    """Return the more telling of two changes of one topic, with the ranks and tensors of both."""
    return replace(
        min(one, other, key=_most_telling_first),
        ranks=tuple(sorted({*one.ranks, *other.ranks})),
        tensors=list(dict.fromkeys([*one.tensors, *other.tensors])),
    )


def _overlaps(change: Change, other: Change) -> bool:
    if change.topic != other.topic:
        return False
    return not change.tensors or not set(change.tensors).isdisjoint(other.tensors)


def _covers(variation: Change, change: Change) -> bool:
    return variation.topic == change.topic and set(variation.tensors) >= set(change.tensors)


def _most_telling_first(change: Change) -> tuple[bool, ChangeEvidence, int]:
    return change.severity == Severity.INFO, change.evidence, change.step


def _join(changes: list[Change]) -> Change:
    """Return the most telling change, with a sentence for each further change of behaviour."""
    first, *rest = sorted(changes, key=_most_telling_first)
    further = [change for change in rest if change.evidence == ChangeEvidence.BEHAVIOUR]
    sentences = [first.consequence] if first.consequence else []
    tensors = list(first.tensors)
    for change in further[:_MAX_FURTHER_CHANGES]:
        sentences.append(f"Also, in step {change.step}: {change.message}")
        tensors += change.tensors
    return replace(first, consequence=" ".join(sentences), tensors=list(dict.fromkeys(tensors)))
