"""Compares the number of steps with that of a good run that was asked for the same."""

import math
from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule, same_start
from ranktrace._analyzer.check.baseline.divergence import DivergenceStage
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.baseline.source_hints import (
    has_same_arguments_and_constants,
    may_stop_early,
    reads_external_settings,
)
from ranktrace._analyzer.check.finding import Category, Severity
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import Site
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.data_loading import training_passes
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind

# Two runs that took nearly the same time may both have had a time limit. Short runs are left out,
# since they take about the same time anyway.
_SAME_DURATION_TOLERANCE = 0.05
_MIN_SECONDS_OF_TIME_LIMIT = 60


def _both_complete(pair: RankPair) -> str | None:
    return None if pair.runs.are_complete else "the run or the good run is not complete"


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
    runs = pair.runs
    if not pair.is_first or runs.current.step_count == runs.good.step_count:
        return
    if not runs.same_layout or not has_same_arguments_and_constants(runs.current, runs.good):
        return
    may_be_meant = (
        not runs.same_data_size
        or reads_external_settings(runs.current)
        or _may_have_stopped_on_a_metric(pair)
        or _may_have_a_time_limit(pair)
    )
    step = min(runs.current.step_count, runs.good.step_count)
    yield Change(
        topic="length",
        step=step,
        ranks=pair.all_ranks,
        message=f"Training ends after {_describe_length(pair.current)}, and in the good run after "
        f"{_describe_length(pair.good)}. Neither the command nor a number in the source asks for "
        "that.",
        sites=_loop_site(pair.current.steps[-1])
        + pair.call_sites(step, Kind.OPTIMIZER_STEP, Kind.BACKWARD),
        remedy="See how the number of steps is worked out, and what ends the loop.",
        severity=Severity.INFO if may_be_meant else Severity.WARNING,
    )


def _loop_site(step: Step) -> list[Site]:
    """Return the line at which the function that trains asks for a batch, even via generators."""
    batches = step.of_kind(Kind.BATCH)
    if not batches or step.last is None:
        return []
    training_functions = {(frame.file, frame.function) for frame in step.last.stack}
    for frame in batches[0].stack:
        if (frame.file, frame.function) in training_functions:
            return [Site(frame)]
    return []


def _describe_length(matched: MatchedRank) -> str:
    """Return a phrase such as `12 steps (epoch 1.50)`."""
    steps = counted(matched.run.step_count, "step")
    passes = training_passes(matched.rank)
    epoch_size = passes[0].start.details.get("sampler_length") if passes else None
    if not epoch_size:
        return steps
    epochs = sum(loader_pass.samples for loader_pass in passes) / epoch_size
    return f"{steps} (epoch {epochs:.2f})"


def _may_have_stopped_on_a_metric(pair: RankPair) -> bool:
    """Return whether early stopping can explain the other length.

    Runs that chance has set apart may meet a criterion for stopping in different steps.
    """
    shared_updates = min(len(pair.current.rank.updates), len(pair.good.rank.updates))
    if shared_updates == 0:
        return False
    weights = pair.current.rank.updates[shared_updates - 1].weights("hash")
    good_weights = pair.good.rank.updates[shared_updates - 1].weights("hash")
    if list(weights.values()) == list(good_weights.values()):
        return False
    stages = {divergence.stage for divergence in pair.runs.divergences.values()}
    differ_in_data_or_draws = DivergenceStage.GIVEN in stages or DivergenceStage.RANDOM in stages
    differ_by_chance = differ_in_data_or_draws or not pair.runs.can_compare_values
    return differ_by_chance and may_stop_early(pair.runs.current)


def _may_have_a_time_limit(pair: RankPair) -> bool:
    seconds = _duration(pair.current.rank)
    good_seconds = _duration(pair.good.rank)
    if min(seconds, good_seconds) <= _MIN_SECONDS_OF_TIME_LIMIT:
        return False
    return math.isclose(seconds, good_seconds, rel_tol=_SAME_DURATION_TOLERANCE)


def _duration(rank: Rank) -> float:
    return (rank.events[-1].start_ns - rank.events[0].start_ns) / 1e9
