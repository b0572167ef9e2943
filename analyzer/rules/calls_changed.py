from collections.abc import Iterator
from itertools import combinations

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule
from ranktrace._analyzer.check.baseline.divergence import DivergenceStage
from ranktrace._analyzer.check.baseline.invariants import broken_habits, new_values
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.baseline.step_calls import (
    BACKWARD,
    CLIPPING,
    call_counts,
    named_calls,
    usual_call_counts,
)
from ranktrace._analyzer.check.finding import Category, site
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind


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
    for call, is_lost, step, event, is_regular in broken_habits(pair, _calls):
        if is_lost:
            yield Change(
                topic=call,
                step=step,
                message=f"There is no {call}. The good run has one"
                f"{' in every step' if is_regular else ''}{pair.place(event)}.",
                sites=pair.where_it_is_missing(event, step),
                remedy="Bring the call back, or see why its condition no longer holds.",
            )
        elif not call.startswith("no-grad"):  # as for a metric
            yield Change(
                topic=call,
                step=step,
                message=f"Every step has this {call}, and the good run has none.",
                sites=site(event) + pair.landmarks(step, Kind.BACKWARD, Kind.OPTIMIZER_STEP),
                remedy="Remove the call, unless it is meant.",
            )
    yield from list(_counts(pair)) or _grouping(pair)
    yield from _order(pair)
    yield from _new_optimizers(pair)
    for _, limit, clip, usual in new_values(pair, _limits):
        yield Change(
            topic="limit",
            step=clip.step,
            message=f"This clips with {limit}. The good run clips with {usual}.",
            sites=site(clip),
            remedy="Clip as the good run does.",
        )


def _calls(side: MatchedRank, step: Step) -> dict[str, Event]:
    return dict(reversed(list(named_calls(side, step))))


def _counts(pair: RankPair) -> Iterator[Change]:
    ours, theirs = usual_call_counts(pair.ours), usual_call_counts(pair.theirs)
    sizes = [side.rank.world_size for side in (pair.ours, pair.theirs)]
    batches = [counts.get(BACKWARD, 0) for counts in (ours, theirs)]
    if batches[0] != batches[1] and sizes[0] != sizes[1]:
        return
    for call in sorted(ours.keys() & theirs.keys(), key=lambda call: (call != BACKWARD, call)):
        if ours[call] != theirs[call]:
            event = next(e for s in pair.ours.steps if (e := _calls(pair.ours, s).get(call)))
            update = pair.landmarks(event.step, Kind.OPTIMIZER_STEP)
            yield Change(
                topic="count",
                step=event.step,
                message=f"A step has the {call} {counted(ours[call], 'time')}, and in the good "
                f"run {counted(theirs[call], 'time')}.",
                sites=update + site(event) if call == BACKWARD else site(event) + update,
                remedy="See how often the loop calls it between two updates.",
            )
            return


def _grouping(pair: RankPair) -> Iterator[Change]:
    """A single step with another number of micro-batches."""
    ours, theirs = (
        {step.number: call_counts(side, step)[BACKWARD] for step in side.steps}
        for side in (pair.ours, pair.theirs)
    )
    found = pair.parting_at(DivergenceStage.CALLS)
    odd = [found.event.step] if found else []
    is_alike = pair.runs.same_layout and pair.runs.same_data_size and pair.runs.are_whole
    if is_alike and len(theirs) > 3 and len(set(theirs.values())) == 1 < len(set(ours.values())):
        uneven = [number for number in list(ours)[:-1] if ours[number] != theirs.get(number)]
        # The data may decide when a loop updates, so a lone step in mid-run proves nothing.
        odd += uneven if len(uneven) > 1 or uneven == [0] else []
    for step in [each for each in odd if ours.get(each) != theirs.get(each, ours.get(each))][:1]:
        yield Change(
            topic="grouping",
            step=step,
            message=f"This step has {counted(ours.get(step, 0), BACKWARD)}, and in the good run "
            f"{theirs[step]}.",
            sites=pair.landmarks(step, Kind.OPTIMIZER_STEP, Kind.BACKWARD),
            remedy="See when the loop updates, above all at the start and the end of an epoch.",
        )


def _order(pair: RankPair) -> Iterator[Change]:
    """Of updates, clipping and backward: the order of two forwards changes nothing."""

    def orders(side: MatchedRank) -> Iterator[tuple[tuple[str, str], str, Event]]:
        for step in side.steps:
            last = {call: e for call, e in named_calls(side, step) if "forward" not in call}
            for a, b in combinations(sorted(last), 2):
                if last[a] is not last[b]:
                    first = min(a, b, key=lambda call: last[call].last_seq)
                    yield (a, b), first, last[first]

    for calls, first, event, usual in new_values(pair, orders):
        yield Change(
            topic=f"order of {calls}",
            step=event.step,
            message=f"This {first} comes before the last {usual}. In the good run it comes after.",
            sites=site(event) + pair.landmarks(event.step, Kind.BACKWARD, Kind.OPTIMIZER_STEP),
            remedy="Restore the order of the good run.",
        )
        return


def _new_optimizers(pair: RankPair) -> Iterator[Change]:
    ours, theirs = _fresh_starts(pair.ours), _fresh_starts(pair.theirs)
    if ours and not theirs and pair.runs.same_data_size:
        yield Change(
            topic="new optimizer",
            step=ours[0].step,
            message="This new optimizer takes over in mid-training, with no state. The good run "
            "keeps its optimizer's state throughout.",
            sites=site(ours[0]) + pair.landmarks(ours[0].step, Kind.OPTIMIZER_STEP),
            remedy="Build the optimizer once, and change its param_groups where you need to.",
        )


def _fresh_starts(side: MatchedRank) -> list[Event]:
    seen: dict[str, Event] = {}
    return [
        event
        for event in side.events(Kind.OPTIMIZER)
        if seen.setdefault(repr(event.details["parameters"]), event).step < event.step
        and not event.details["states"]
    ]


def _limits(side: MatchedRank) -> Iterator[tuple[str, str, Event]]:
    """An adaptive limit has no value that holds."""
    clips = [clip for clip in side.events(Kind.CLIP) if clip.details["limit"] is not None]
    limits = [
        f"a {'value' if 'value' in clip.subject else 'norm'} of {clip.details['limit']:g}"
        for clip in clips
    ]
    if len(set(limits)) == 1:
        yield CLIPPING, limits[0], clips[0]
