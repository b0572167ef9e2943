"""General ways in which something can hold in a good run, and no longer in the current one.

A `-changed` rule passes in a function that extracts its own facts from a rank or a step. These
functions apply it to both runs, and decide which differences are more than chance.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.steps import Step

Fact = TypeVar("Fact", bound=Hashable)
Value = TypeVar("Value", bound=Hashable)

# A new fact is an invariant only once it has held in this many steps in a row, up to the end.
_MIN_STEPS_OF_NEW_FACT = 3
# A fact that is missing from this many last steps is gone, however long it held before.
_LAST_STEPS_WITHOUT_FACT = 2
# Comparing ranks reads every rank, so only this many first steps and as many later ones are used.
_STEPS_COMPARED_ACROSS_RANKS = 16


class FactChange(NamedTuple, Generic[Fact]):
    """A fact about steps, such as "has a clipping", that only one of the two runs has."""

    fact: Fact
    is_lost: bool  # only the good run has it; otherwise only the current run does
    step: int
    event: Event  # that shows the fact, in the run that has it
    is_in_every_step: bool = True  # of the run that has it


def changed_step_facts(
    pair: RankPair, facts_of: Callable[[MatchedRank, Step], Mapping[Fact, Event]]
) -> Iterator[FactChange[Fact]]:
    """Yield the facts that every step of one run has, and that the other run lacks.

    If both runs follow the same plan, also yield those that the good run has in any step, and the
    current run in none.
    """
    current = {step.number: facts_of(pair.current, step) for step in pair.current.steps}
    good = {step.number: facts_of(pair.good, step) for step in pair.good.steps}
    invariants = _facts_of_every_step(good)
    first_good_step = good[pair.good.steps[0].number]
    for fact, event in invariants.items():
        start = 0 if fact in first_good_step else event.step
        step = _step_of_loss(fact, current, start)
        if step is not None:
            yield FactChange(fact, is_lost=True, step=step, event=event)

    ever_in_good = _first_events(good.values())
    for fact, event in _first_events(current.values()).items():
        if fact not in ever_in_good and _lasts(fact, current, event.step):
            yield FactChange(fact, is_lost=False, step=event.step, event=event)

    if pair.runs.same_plan:
        ever_in_current = _first_events(facts_of(pair.current, s) for s in pair.current.rank.steps)
        good_tail = facts_of(pair.good, pair.good.rank.steps[-1])
        for fact, event in _first_events([*good.values(), good_tail]).items():
            if fact not in ever_in_current and fact not in invariants:
                yield FactChange(fact, True, event.step, event, is_in_every_step=False)


def _first_events(steps: Iterable[Mapping[Fact, Event]]) -> dict[Fact, Event]:
    """Return every fact of some steps, with the first event that shows it."""
    first: dict[Fact, Event] = {}
    for facts in steps:
        for fact, event in facts.items():
            first.setdefault(fact, event)
    return first


def _facts_of_every_step(by_step: Mapping[int, Mapping[Fact, Event]]) -> dict[Fact, Event]:
    required = list(by_step.values())
    if len(required) > 2:
        # The first step may lack a fact, since what follows an update belongs to the next step.
        required = required[1:]
    first = _first_events(by_step.values())
    return {fact: event for fact, event in first.items() if all(fact in step for step in required)}


def _step_of_loss(
    fact: Fact, by_step: Mapping[int, Mapping[Fact, Event]], start: int
) -> int | None:
    """Return the first step from `start` on without a fact, if most steps or the last lack it."""
    due = [number for number in by_step if number >= start]
    missing = [number for number in due if fact not in by_step[number]]
    if not missing:
        return None
    is_mostly_missing = 2 * len(missing) > len(due)
    is_gone_in_the_end = missing[-_LAST_STEPS_WITHOUT_FACT:] == due[-_LAST_STEPS_WITHOUT_FACT:]
    return missing[0] if is_mostly_missing or is_gone_in_the_end else None


def _lasts(fact: Fact, by_step: Mapping[int, Mapping[Fact, Event]], start: int) -> bool:
    since = [facts for number, facts in by_step.items() if number >= start]
    is_long_enough = len(since) >= min(_MIN_STEPS_OF_NEW_FACT, len(by_step))
    return is_long_enough and all(fact in facts for facts in since)


class ObservedValue(NamedTuple, Generic[Fact, Value]):
    """A value that something had at an event, such as the dtype of a weight."""

    subject: Fact
    value: Value
    event: Event


class NewValue(NamedTuple, Generic[Fact, Value]):
    """A value that a subject has in the current run, and never had in the good run."""

    subject: Fact
    value: Value
    event: Event
    good_value: Value  # the first that it had in the good run


def new_values(
    pair: RankPair, observe: Callable[[MatchedRank], Iterable[ObservedValue[Fact, Value]]]
) -> Iterator[NewValue[Fact, Value]]:
    """For each subject that both runs have, yield the first value that is new in the current."""
    good_values: dict[Fact, set[Value]] = defaultdict(set)
    first_good_value: dict[Fact, Value] = {}
    for subject, value, _ in observe(pair.good):
        good_values[subject].add(value)
        first_good_value.setdefault(subject, value)
    for subject, value, event in observe(pair.current):
        if subject in good_values and value not in good_values[subject]:
            yield NewValue(subject, value, event, first_good_value[subject])
            del good_values[subject]


def scale_factor(current: Sequence[float], good: Sequence[float], at_least: float) -> float | None:
    """Return the ratio of the means of two series, if even their nearest values are far apart.

    The result is None if those are less than `at_least` times apart, or if any value is not
    positive and finite.
    """
    if not current or not good:
        return None
    if not all(0 < value < math.inf for value in (*current, *good)):
        return None
    is_larger = min(current) >= at_least * max(good)
    is_smaller = at_least * max(current) <= min(good)
    if not is_larger and not is_smaller:
        return None
    return sum(current) / len(current) / (sum(good) / len(good))


def describe_factor(factor: float) -> str:
    """Return a phrase such as `4 times as large as`, or `4 times smaller than`."""
    rounded = float(f"{max(factor, 1 / factor):.2g}")
    comparison = "as large as" if factor > 1 else "smaller than"
    return f"{rounded:,g} times {comparison}"


class AgreementChange(NamedTuple, Generic[Fact]):
    """Something on which the ranks of only one of the two runs agree."""

    subject: Fact
    step: int
    now_differs: bool  # the current run's ranks differ; otherwise they agree, and did not before


def changed_rank_agreement(
    pair: RankPair, values_of: Callable[[MatchedRank, Step], Mapping[Fact, Hashable]]
) -> Iterator[AgreementChange[Fact]]:
    """Yield what the ranks always agreed on in the good run and do not now, or the reverse.

    This looks at all ranks, so it yields something only for the first pair of ranks.
    """
    runs = pair.runs
    if not pair.is_first or not runs.same_sharding:
        return
    if len(runs.current_ranks) < 2 or len(runs.good_ranks) < 2:
        return
    current = _count_distinct_values(runs.current_ranks, values_of)
    good = _count_distinct_values(runs.good_ranks, values_of)
    for subject, count_by_step in current.items():
        if subject not in good:
            continue
        good_counts = set(good[subject].values())
        # A count above 1, as of one value for each tensor-parallel group, depends on the layout.
        if good_counts == {1} or (len(good_counts) == 1 and runs.same_layout):
            with_more = [step for step, count in count_by_step.items() if count > max(good_counts)]
            if with_more:
                yield AgreementChange(subject, with_more[0], now_differs=True)
        if 1 not in good_counts and set(count_by_step.values()) == {1}:
            yield AgreementChange(subject, min(count_by_step), now_differs=False)


def _count_distinct_values(
    ranks: Sequence[MatchedRank], values_of: Callable[[MatchedRank, Step], Mapping[Fact, Hashable]]
) -> dict[Fact, dict[int, int]]:
    """Return how many different values the ranks have, by subject and then by step."""
    numbers = [step.number for step in ranks[0].steps]
    for matched in ranks:
        if [step.number for step in matched.steps] != numbers:
            return {}  # as under Join, where equal step numbers are not the same point of training
    stride = max(1, len(numbers) // _STEPS_COMPARED_ACROSS_RANKS)
    sampled = {*numbers[:_STEPS_COMPARED_ACROSS_RANKS], *numbers[::-stride]}
    counts: dict[Fact, dict[int, int]] = {}
    for number in sorted(sampled):
        by_subject: dict[Fact, list[Hashable]] = defaultdict(list)
        for matched in ranks:
            for subject, value in values_of(matched, matched.rank.steps[number]).items():
                by_subject[subject].append(value)
        for subject, values in by_subject.items():
            if len(values) > 1:
                counts.setdefault(subject, {})[number] = len(set(values))
    return counts
