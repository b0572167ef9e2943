"""Compares each step's calls with a good run's: which, how many, and in which order."""

from collections.abc import Iterator
from itertools import combinations

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule
from ranktrace._analyzer.check.baseline.divergence import DivergenceStage
from ranktrace._analyzer.check.baseline.invariants import (
    ObservedValue,
    changed_step_facts,
    new_values,
)
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.baseline.step_calls import (
    BACKWARD,
    CLIPPING,
    call_counts,
    named_calls,
    usual_call_counts,
)
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.compare.calls import see_same_backwards
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind

# With fewer steps, the good run's constant number of micro-batches may be chance.
_MIN_STEPS_FOR_CONSTANT_ACCUMULATION = 4


@baseline_rule(
    "calls-changed",
    Category.UPDATE,
    explained_by=[
        "update",
        "sync",
        "replica",
        "gradients-still-scaled",
        "resume-without-optimizer-state",
        "mode-changed",
        "trained-parameters-changed",
    ],
)
def check(pair: RankPair) -> Iterator[Change]:
    """A step makes other calls than in the good run, or more or fewer, or in another order.

    These are the calls of each model, backward, clipping with its limit, and each update. An
    optimizer that is built anew in mid-training counts too.

    **Why it matters.** A clipping that is gone, or an update after each micro-batch, changes the
    training without an error.

    **Fix.** Compare `trace show --step N` of both runs.

    **Not reported.** Evaluation, a short last accumulation, counts that vary within a run, and
    another number of micro-batches that keeps the global batch on another number of ranks.
    """
    yield from _lost_or_new_calls(pair)
    if change := _changed_call_count(pair) or _step_with_other_accumulation(pair):
        yield change
    if change := _changed_order(pair):
        yield change
    if change := _rebuilt_optimizer(pair):
        yield change
    yield from _changed_clipping_limit(pair)


def _lost_or_new_calls(pair: RankPair) -> Iterator[Change]:
    for call, is_lost, step, event, is_in_every_step in changed_step_facts(pair, _first_calls):
        if call == BACKWARD and not _counts_backwards_alike(pair):
            continue
        if is_lost:
            how_often = " in every step" if is_in_every_step else ""
            yield Change(
                topic=call,
                step=step,
                message=f"There is no {call}. The good run has one"
                f"{how_often}{pair.good_location(event)}.",
                sites=pair.sites_around_missing(event, step),
                remedy="Bring the call back, or see why its condition no longer holds.",
            )
        elif not call.startswith("no-grad"):  # which may only compute a metric
            yield Change(
                topic=call,
                step=step,
                message=f"Every step has this {call}, and the good run has none.",
                sites=site(event) + pair.call_sites(step, Kind.BACKWARD, Kind.OPTIMIZER_STEP),
                remedy="Remove the call, unless it is meant.",
            )


def _counts_backwards_alike(pair: RankPair) -> bool:
    return see_same_backwards(pair.current.rank, pair.good.rank)


def _first_calls(matched: MatchedRank, step: Step) -> dict[str, Event]:
    """Return the first event of each of a step's calls, by the name of the call."""
    return dict(reversed(list(named_calls(matched, step))))


def _changed_call_count(pair: RankPair) -> Change | None:
    """Find a call that the steps usually make more or less often than in the good run."""
    counts = usual_call_counts(pair.current)
    good_counts = usual_call_counts(pair.good)
    other_accumulation = counts.get(BACKWARD, 0) != good_counts.get(BACKWARD, 0)
    if other_accumulation and pair.current.rank.world_size != pair.good.rank.world_size:
        return None  # this may keep the global batch the same
    changed = [call for call in counts if call in good_counts and counts[call] != good_counts[call]]
    if BACKWARD in changed and not _counts_backwards_alike(pair):
        changed.remove(BACKWARD)
    if not changed:
        return None
    call = BACKWARD if BACKWARD in changed else min(changed)
    event = _first_event_of(pair.current, call)
    update = pair.call_sites(event.step, Kind.OPTIMIZER_STEP)
    return Change(
        topic="count",
        step=event.step,
        message=f"A step has the {call} {counted(counts[call], 'time')}, and in the good "
        f"run {counted(good_counts[call], 'time')}.",
        sites=update + site(event) if call == BACKWARD else site(event) + update,
        remedy="See how often the loop calls it between two updates.",
    )


def _first_event_of(matched: MatchedRank, call: str) -> Event:
    for step in matched.steps:
        if event := _first_calls(matched, step).get(call):
            return event
    raise AssertionError(f"no step has the {call}")


def _step_with_other_accumulation(pair: RankPair) -> Change | None:
    """Find a single step with another number of micro-batches, where the usual number is equal."""
    if not _counts_backwards_alike(pair):
        return None
    counts = _backwards_by_step(pair.current)
    good_counts = _backwards_by_step(pair.good)
    suspects = _irregular_steps(pair, counts, good_counts)
    if divergence := pair.divergence_at(DivergenceStage.CALLS):
        suspects.insert(0, divergence.event.step)
    for step in suspects:
        if step in good_counts and counts.get(step) != good_counts[step]:
            return Change(
                topic="grouping",
                step=step,
                message=f"This step has {counted(counts.get(step, 0), BACKWARD)}, and in the good "
                f"run {good_counts[step]}.",
                sites=pair.call_sites(step, Kind.OPTIMIZER_STEP, Kind.BACKWARD),
                remedy="See when the loop updates, above all at the start and the end of an epoch.",
            )
    return None


def _backwards_by_step(matched: MatchedRank) -> dict[int, int]:
    return {step.number: call_counts(matched, step)[BACKWARD] for step in matched.steps}


def _irregular_steps(
    pair: RankPair, counts: dict[int, int], good_counts: dict[int, int]
) -> list[int]:
    """Return the steps that depart from a number of micro-batches that the good run always has."""
    runs = pair.runs
    if not (runs.same_layout and runs.same_data_size and runs.are_complete):
        return []
    if len(good_counts) < _MIN_STEPS_FOR_CONSTANT_ACCUMULATION:
        return []
    if len(set(good_counts.values())) > 1 or len(set(counts.values())) == 1:
        return []
    all_but_last = list(counts)[:-1]
    irregular = [step for step in all_but_last if counts[step] != good_counts.get(step)]
    # The data may decide when a loop updates, so a lone step in mid-run proves nothing.
    return irregular if len(irregular) > 1 or irregular == [0] else []


def _changed_order(pair: RankPair) -> Change | None:
    """Find two calls that come in an order that the good run never has."""
    orders = list(new_values(pair, _orders))
    if not orders:
        return None
    calls, first, event, first_in_good_run = orders[0]
    return Change(
        topic=f"order of {calls}",
        step=event.step,
        message=f"This {first} comes before the last {first_in_good_run}. In the good run it "
        "comes after.",
        sites=site(event) + pair.call_sites(event.step, Kind.BACKWARD, Kind.OPTIMIZER_STEP),
        remedy="Restore the order of the good run.",
    )


def _orders(matched: MatchedRank) -> Iterator[ObservedValue[tuple[str, str], str]]:
    """For each two of a step's updates, clippings and backward passes, yield which ends first."""
    for step in matched.steps:
        # The order of two forward passes changes nothing.
        last = {call: event for call, event in named_calls(matched, step) if "forward" not in call}
        for one, other in combinations(sorted(last), 2):
            if last[one] is not last[other]:
                first = one if last[one].last_seq <= last[other].last_seq else other
                yield ObservedValue((one, other), first, last[first])


def _rebuilt_optimizer(pair: RankPair) -> Change | None:
    """Find an optimizer that is built anew in mid-training, which the good run never does."""
    rebuilt = _rebuilt_optimizers(pair.current.rank)
    if not rebuilt or _rebuilt_optimizers(pair.good.rank) or not pair.runs.same_data_size:
        return None
    first = rebuilt[0]
    return Change(
        topic="new optimizer",
        step=first.step,
        message="This new optimizer takes over in mid-training, with no state. The good run "
        "keeps its optimizer's state throughout.",
        sites=site(first) + pair.call_sites(first.step, Kind.OPTIMIZER_STEP),
        remedy="Build the optimizer once, and change its param_groups where you need to.",
    )


def _rebuilt_optimizers(rank: Rank) -> list[Event]:
    """Return the optimizers without state that take over the parameters of an earlier one."""
    first_step_by_parameters: dict[str, int] = {}
    rebuilt = []
    for optimizer in rank.of_kind(Kind.OPTIMIZER):
        parameters = repr(optimizer.details["parameters"])
        first_step = first_step_by_parameters.setdefault(parameters, optimizer.step)
        if optimizer.step > first_step and not optimizer.details["states"]:
            rebuilt.append(optimizer)
    return rebuilt


def _changed_clipping_limit(pair: RankPair) -> Iterator[Change]:
    for limit in new_values(pair, _constant_clipping_limit):
        yield Change(
            topic="limit",
            step=limit.event.step,
            message=f"This clips with {limit.value}. The good run clips with {limit.good_value}.",
            sites=site(limit.event),
            remedy="Clip as the good run does.",
        )


def _constant_clipping_limit(matched: MatchedRank) -> Iterator[ObservedValue[str, str]]:
    """Yield the limit of clipping, unless it adapts and so has no value that holds."""
    first_clips: dict[str, Event] = {}
    for clip in matched.rank.of_kind(Kind.CLIP):
        limit = clip.details["limit"]
        if limit is not None:
            measure = "value" if "value" in clip.subject else "norm"
            first_clips.setdefault(f"a {measure} of {limit:g}", clip)
    if len(first_clips) == 1:
        description, clip = first_clips.popitem()
        yield ObservedValue(CLIPPING, description, clip)
