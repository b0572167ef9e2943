import math
from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule, same_start
from ranktrace._analyzer.check.baseline.divergence import DivergenceStage
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.baseline.source_hints import (
    asks_for_the_same,
    may_be_told_elsewhere,
    may_stop_early,
)
from ranktrace._analyzer.check.finding import Category, Severity, Site
from ranktrace._analyzer.training.data_loading import loader_passes
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind

_LONG_SECONDS, _SAME_TIME = 60, 0.05


def _both_complete(pair: RankPair) -> str | None:
    return None if pair.runs.are_whole else "the run or the good run is not complete"


@baseline_rule(
    "length-changed",
    Category.SCHEDULE,
    needs=[_both_complete, same_start],
    explained_by=[
        "data",
        "update",
        "numerics",
        "calls-changed",
        "checkpoints-changed",
        "inputs-changed",
        "loading-changed",
    ],
)
def check(pair: RankPair) -> Iterator[Change]:
    """Training ends earlier or later than in the good run, although it was asked for the same.

    The same means the same ranks, size of the dataset, values on the command line and numbers in
    the source, but for seeds.

    **Why it matters.** A budget of steps that is rounded down, or counted in micro-batches,
    ends the run normally, with a model that has not been trained for as long as its log says.

    **Fix.** See how the number of steps follows from the epochs, the batches and the accumulation.

    **Not reported.** A run that was asked for another length. It is `info` where the dataset has
    another size, where the program reads settings that no trace holds, where it may have stopped
    early on a metric, and where both runs took the same time.
    """
    run, good = pair.runs.run, pair.runs.good
    is_asked = not (pair.runs.same_layout and asks_for_the_same(run, good))
    if not pair.leads or run.step_count == good.step_count or is_asked:
        return
    step = min(run.step_count, good.step_count)
    may_be_meant = (
        not pair.runs.same_data_size
        or may_be_told_elsewhere(run)
        or _may_follow_a_metric(pair)
        or _is_timed(pair)
    )
    yield Change(
        topic="length",
        step=step,
        ranks=tuple(run.ranks),
        message=f"Training ends after {_amount(pair.ours)}, and in the good run after "
        f"{_amount(pair.theirs)}. Neither the command nor a number in the source asks for that.",
        sites=_loop(pair.ours) + pair.landmarks(step, Kind.OPTIMIZER_STEP, Kind.BACKWARD),
        remedy="See how the number of steps is worked out, and what ends the loop.",
        severity=Severity.INFO if may_be_meant else Severity.WARNING,
    )


def _loop(side: MatchedRank) -> list[Site]:
    """Where the function that trains asks for a batch, be it through generators."""
    step = side.steps[-1]
    functions = [(at.file, at.function) for at in step.last.stack] if step.last else []
    frames = (at for batch in step.of_kind(Kind.BATCH)[:1] for at in batch.stack)
    return [Site(at) for at in frames if (at.file, at.function) in functions][:1]


def _amount(side: MatchedRank) -> str:
    passes = [each for each in loader_passes(side.rank) if each.is_training]
    size = passes[0].start.details.get("sampler_length") if passes else None
    epochs = f" (epoch {sum(each.samples for each in passes) / size:.2f})" if size else ""
    return counted(side.run.step_count, "step") + epochs


def _may_follow_a_metric(pair: RankPair) -> bool:
    """Runs that chance has set apart may meet a criterion for stopping in different steps."""
    last = min(len(side.rank.updates) for side in (pair.ours, pair.theirs)) - 1
    ours, theirs = (
        list(side.rank.updates[last].weights("hash").values()) if last >= 0 else []
        for side in (pair.ours, pair.theirs)
    )
    stages = {each.stage for each in pair.runs.partings.values()}
    is_by_chance = not pair.runs.can_keep_step or bool(
        stages & {DivergenceStage.GIVEN, DivergenceStage.RANDOM}
    )
    return ours != theirs and is_by_chance and may_stop_early(pair.runs.run)


def _is_timed(pair: RankPair) -> bool:
    events = (pair.ours.rank.events, pair.theirs.rank.events)
    seconds = [(each[-1].start_ns - each[0].start_ns) / 1e9 for each in events]
    return min(seconds) > _LONG_SECONDS and math.isclose(*seconds, rel_tol=_SAME_TIME)
