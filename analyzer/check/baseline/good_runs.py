"""Applies a rule to a run beside each good run, and keeps what held in all of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import permutations

from ranktrace._analyzer.check.baseline.change import Change, ChangeEvidence
from ranktrace._analyzer.check.baseline.divergence import HARMLESS_STAGES
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.baseline.run_pair import RunPair
from ranktrace._analyzer.check.baseline.source_hints import is_another_program
from ranktrace._analyzer.check.finding import Fault, Severity
from ranktrace._analyzer.check.rule import Rule
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._tracer.format.errors import TraceError

_MOST_FURTHER_CHANGES = 3


class Baseline:
    def __init__(self, run: Run, good_runs: Sequence[Run]) -> None:
        self._good_runs = good_runs
        self._pairings = [RunPair(run, good) for good in good_runs]

    @property
    def notes(self) -> list[str]:
        """What limits the comparison."""
        return [note for pairing in self._pairings for note in _notes(pairing)]

    def lack(self, rule: Rule) -> str | None:
        """Why the rule can be applied with none of the good runs."""
        lacks = [_lack(rule, pairing) for pairing in self._pairings]
        return next(iter(lacks), "no good run was given (add --against)") if all(lacks) else None

    def changes(self, rule: Rule) -> list[Fault]:
        """At most one, for all that the rule finds."""
        first, *others = (_changes(rule, p) for p in self._pairings if not _lack(rule, p))
        changes = [
            change
            for change in first
            if all(any(_overlap(change, each) for each in other) for other in others)
        ]
        for pairing in self._among_the_good if changes else ():
            usual = [] if _lack(rule, pairing) else _changes(rule, pairing)
            changes = [c for c in changes if not any(_covers(each, c) for each in usual)]
        return [_joined(changes)] if changes else []

    @cached_property
    def _among_the_good(self) -> list[RunPair]:
        """Where the good runs differ from each other, nothing held."""
        pairings = []
        for run, good in permutations(self._good_runs, 2):
            try:
                pairings.append(RunPair(run, good))
            except TraceError:  # each has another of the run's models
                continue
        return pairings


def _notes(pairing: RunPair) -> Iterator[str]:
    good = pairing.good
    if good.status != RunStatus.COMPLETE:
        verb = {RunStatus.RUNNING: "is", RunStatus.KILLED: "was"}.get(good.status, "has")
        yield f"The good run {good.path} {verb} {good.status}."
    if is_another_program(pairing.run, good):
        yield f"{good.path} is a run of another program, so differences from it may be no faults."
    if not pairing.same_layout:
        yield f"{good.path} has other ranks or shards, so the first rank stands for all."
    ends = pairing.partings.values()
    if not pairing.can_keep_step or any(
        e.stage in HARMLESS_STAGES and not e.event.step for e in ends
    ):
        yield (
            f"{good.path} has another seed, data or set-up, so the two were not compared value by "
            "value, which finds more."
        )


def _lack(rule: Rule, pairing: RunPair) -> str | None:
    if not pairing.sides:
        return "the run has no training step"
    return next(
        filter(None, (need(RankPair(pairing, *pairing.sides[0])) for need in rule.needs)), None
    )


def _changes(rule: Rule, pairing: RunPair) -> list[Change]:
    """One for each topic, with all its ranks."""
    topics: dict[str, Change] = {}
    for pair in (RankPair(pairing, *sides) for sides in pairing.sides):
        ranks = (pair.ours.rank.number,) if pairing.same_layout else tuple(pairing.run.ranks)
        for change in rule.check(pair):
            assert isinstance(change, Change)
            change = replace(change, ranks=change.ranks or ranks)
            # The good run ended before this, so it may be a later phase of the training.
            if change.step > pairing.good.step_count - (not pairing.same_plan) and not (
                change.severity or change.step == pair.first_step
            ):
                change = replace(change, severity=Severity.INFO)
            known = topics.get(change.topic, change)
            topics[change.topic] = replace(
                min(known, change, key=_order),
                ranks=tuple(sorted({*known.ranks, *change.ranks})),
                tensors=list(dict.fromkeys([*known.tensors, *change.tensors])),
            )
    return list(topics.values())


def _overlap(a: Change, b: Change) -> bool:
    return a.topic == b.topic and (not a.tensors or not set(a.tensors).isdisjoint(b.tensors))


def _covers(usual: Change, change: Change) -> bool:
    return usual.topic == change.topic and set(usual.tensors) >= set(change.tensors)


def _order(change: Change) -> tuple[bool, ChangeEvidence, int]:
    return change.severity == Severity.INFO, change.evidence, change.step


def _joined(changes: list[Change]) -> Change:
    first, *rest = sorted(changes, key=_order)
    further = [each for each in rest if each.evidence == ChangeEvidence.HABIT][
        :_MOST_FURTHER_CHANGES
    ]
    sentences = [f"Also, in step {each.step}: {each.message}" for each in further]
    return replace(
        first,
        consequence=" ".join(filter(None, [first.consequence, *sentences])),
        tensors=list(dict.fromkeys(name for each in (first, *further) for name in each.tensors)),
    )
