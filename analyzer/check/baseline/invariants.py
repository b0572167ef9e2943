"""The ways in which something can hold in a good run, and no longer in another."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.steps import Step

Fact = TypeVar("Fact", bound=Hashable)
Value = TypeVar("Value", bound=Hashable)

_STEPS_ACROSS_RANKS = 16


class Break(NamedTuple, Generic[Fact]):
    fact: Fact
    is_lost: bool  # or else new
    step: int
    event: Event  # of the good run if it is lost
    is_regular: bool = True  # in every step of the run that has it


def broken_habits(
    pair: RankPair, facts: Callable[[MatchedRank, Step], Mapping[Fact, Event]]
) -> Iterator[Break[Fact]]:
    """What every step of one run has and the other lacks; with the same plan, what any step has."""
    ours, theirs = (
        {step.number: facts(side, step) for step in side.steps} for side in (pair.ours, pair.theirs)
    )
    regular = _in_every_step(theirs)
    for fact, event in regular.items():
        due = [number for number in ours if number >= event.step or event is _first(theirs, fact)]
        missing = [number for number in due if fact not in ours[number]]
        if missing and (2 * len(missing) > len(due) or missing[-2:] == due[-2:]):
            yield Break(fact, True, missing[0], event)
    known = {fact for each in theirs.values() for fact in each}
    for fact, event in _first_of_each(ours).items():
        since = [number for number in ours if number >= event.step]
        is_lasting = len(since) >= min(3, len(ours)) and all(fact in ours[n] for n in since)
        if fact not in known and is_lasting:
            yield Break(fact, False, event.step, event)
    if pair.runs.same_plan:
        seen = {fact for step in pair.ours.rank.steps for fact in facts(pair.ours, step)}
        theirs[pair.theirs.rank.step_count] = facts(pair.theirs, pair.theirs.rank.steps[-1])
        for fact, event in _first_of_each(theirs).items():
            if fact not in seen and fact not in regular:
                yield Break(fact, True, event.step, event, is_regular=False)


def _in_every_step(steps: Mapping[int, Mapping[Fact, Event]]) -> dict[Fact, Event]:
    """The first may lack it, since what follows an update belongs to the next step."""
    later = list(steps.values())[len(steps) > 2 :]
    return {f: event for f, event in _first_of_each(steps).items() if all(f in s for s in later)}


def _first(steps: Mapping[int, Mapping[Fact, Event]], fact: Fact) -> Event | None:
    return next(iter(steps.values())).get(fact)


def _first_of_each(steps: Mapping[int, Mapping[Fact, Event]]) -> dict[Fact, Event]:
    first: dict[Fact, Event] = {}
    for facts in steps.values():
        for fact, event in facts.items():
            first.setdefault(fact, event)
    return first


class Novelty(NamedTuple, Generic[Fact, Value]):
    subject: Fact
    value: Value
    event: Event
    usual: Value  # the good run's first


def new_values(
    pair: RankPair, facts: Callable[[MatchedRank], Iterable[tuple[Fact, Value, Event]]]
) -> Iterator[Novelty[Fact, Value]]:
    """For each subject that both runs have, the first value that it never had in the good run."""
    known: dict[Fact, dict[Value, None]] = {}
    for subject, value, _ in facts(pair.theirs):
        known.setdefault(subject, {})[value] = None
    for subject, value, event in facts(pair.ours):
        if subject in known and value not in known[subject]:
            yield Novelty(subject, value, event, next(iter(known.pop(subject))))


def factor_apart(ours: Sequence[float], theirs: Sequence[float], least: float) -> float | None:
    """The ratio of two series of positive figures, if their nearest are `least` times apart."""
    if not (ours and theirs and all(0 < each < float("inf") for each in (*ours, *theirs))):
        return None
    is_apart = min(ours) >= least * max(theirs) or least * max(ours) <= min(theirs)
    return sum(ours) / len(ours) / (sum(theirs) / len(theirs)) if is_apart else None


def times(factor: float) -> str:
    """`4 times as large as`, or `4 times smaller than`."""
    size = float(f"{max(factor, 1 / factor):.2g}")
    return f"{size:,g} times {'as large as' if factor > 1 else 'smaller than'}"


class Split(NamedTuple, Generic[Fact]):
    fact: Fact
    step: int
    is_apart: bool  # or else the ranks agree, and did not


def split_ranks(
    pair: RankPair, facts: Callable[[MatchedRank, Step], Mapping[Fact, Hashable]]
) -> Iterator[Split[Fact]]:
    """What the ranks always agreed on in the good run and do not now, or the reverse."""
    runs = pair.runs
    if not (pair.leads and runs.same_sharding) or min(len(runs.ours), len(runs.theirs)) < 2:
        return
    ours, theirs = _variants(runs.ours, facts), _variants(runs.theirs, facts)
    for fact in (fact for fact in ours if fact in theirs):
        usual = set(theirs[fact].values())
        if len(usual) == 1 and (runs.same_layout or usual == {1}):
            step = next((n for n, count in ours[fact].items() if count > max(usual)), None)
            if step is not None:
                yield Split(fact, step, True)
        if 1 not in usual and set(ours[fact].values()) == {1}:
            yield Split(fact, min(ours[fact]), False)


def _variants(
    sides: Sequence[MatchedRank], facts: Callable[[MatchedRank, Step], Mapping[Fact, Hashable]]
) -> dict[Fact, dict[int, int]]:
    """How many different values the ranks have, in the first steps and in some later ones."""
    numbers = [step.number for step in sides[0].steps]
    if any([step.number for step in side.steps] != numbers for side in sides):
        return {}  # as under Join, where equal numbers are not the same moment
    later = numbers[:: -max(1, len(numbers) // _STEPS_ACROSS_RANKS)]
    counts: dict[Fact, dict[int, int]] = {}
    for number in sorted({*numbers[:_STEPS_ACROSS_RANKS], *later}):
        held: dict[Fact, list[Hashable]] = {}
        for side in sides:
            for fact, value in facts(side, side.rank.steps[number]).items():
                held.setdefault(fact, []).append(value)
        for fact, values in held.items():
            if len(values) > 1:
                counts.setdefault(fact, {})[number] = len(set(values))
    return counts
