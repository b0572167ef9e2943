"""Finds a save, a stop or a change of the rate that depends on what one rank alone has measured."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, rule
from ranktrace._analyzer.distributed.data_parallel import data_parallel_groups
from ranktrace._analyzer.distributed.sharded_evaluations import Validation, validations
from ranktrace._analyzer.trace.cache import cross_rank_summary
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, site
from ranktrace._tracer.format.locations import Location
from ranktrace._tracer.format.vocabulary import Kind, Role

# Ranks that evaluate the same data in another order or on other devices agree within this.
_SAME_METRIC = 1e-4
# A local metric shows in the first decisions, and the summary of a rank stays small.
_MAX_DECISIONS = 64
# Two equal flags and then another show that a flag follows the evaluations.
_MIN_FLAGS = 3
_REMEDY = "Reduce the metric across the ranks before anything depends on it."


class _Metric(NamedTuple):
    """A value by which a callback or a scheduler decides."""

    step: int
    decider: str
    value: float
    sites: list[Site]
    rates: str  # what a scheduler made of it; empty for a callback


class _Choice(NamedTuple):
    """Something that a rank does after some evaluations and not after others."""

    step: int
    what: str
    sites: list[Site]


class _Evaluations(NamedTuple):
    """What a rank evaluates on, and the choice that seems to depend on it."""

    fixed_data: int | None  # a hash of the inputs, if they are the same each time
    has_distributed_sampler: bool
    sites: Sequence[Site] = ()
    choice: _Choice | None = None
    # For each line that keeps the weights after the first evaluation, all steps in which it does.
    kept: tuple[tuple[Site, tuple[int, ...]], ...] = ()


@rule(
    "decision-on-local-metric",
    Category.CHECKPOINT,
    Severity.WARNING,
    needs=[needs.data_parallelism],
    silence_needs=[needs.input_values],
    explained_by=["hyperparameters-differ"],
    explains=["replicas-diverged"],
    also_reads=[Probe.COLLECTIVES, Probe.DATA, Probe.EVALUATION, Probe.SCHEDULERS],
)
def check(run: Run) -> Iterator[Fault]:
    """The best checkpoint, early stopping or a plateau goes by a metric of one rank's data.

    For Lightning's callbacks and ReduceLROnPlateau the values are compared. In a loop of your own,
    the sign is a save or a broadcast flag that follows some evaluations of a shard and not others,
    with no reduction before it, or ranks that keep their weights after different evaluations.

    **Why it matters.** The model that is kept is the best on a fraction of the validation set, and
    ranks that decide differently hang or drift apart.

    ```python
    self.log("val_loss", loss)  # without sync_dist=True
    ```

    **Fix.** Reduce the metric across the ranks first, or let one rank evaluate all the data.

    **Not reported.** Ranks that each evaluate all the data, and saves at regular intervals. So a
    loop whose metric improves at every evaluation is not found. Once the ranks' rates differ,
    `hyperparameters-differ` reports the scheduler.
    """
    for ranks in data_parallel_groups(run):
        if fault := _metrics_differ(ranks) or _choices_differ(ranks) or _choice_on_a_shard(ranks):
            yield fault


def _metrics_differ(ranks: Sequence[Rank]) -> Fault | None:
    first, *others = ranks
    for rank in others:
        pairs = list(zip(_metrics(first), _metrics(rank), strict=False))
        if any(ours.rates != theirs.rates for ours, theirs in pairs):
            return None
        for ours, theirs in pairs:
            if (ours.step, ours.decider) != (theirs.step, theirs.decider):
                break
            if not math.isclose(ours.value, theirs.value, rel_tol=_SAME_METRIC):
                return Fault(
                    step=ours.step,
                    ranks=[each.number for each in ranks],
                    message=f"{ours.decider} is given {ours.value:.5g} on rank {first.number} and "
                    f"{theirs.value:.5g} on rank {rank.number}, so it goes by a part of the data.",
                    sites=ours.sites,
                    remedy=_REMEDY if ours.rates else "Log the metric with sync_dist=True.",
                )
    return None


@cross_rank_summary
def _metrics(rank: Rank) -> list[_Metric]:
    logged = {event.subject: event for event in rank.of_kind(Kind.METRIC)}
    metrics = []
    for decision in rank.of_kind(Kind.DECISION)[:_MAX_DECISIONS]:
        value = decision.value(Role.METRIC)
        if value is not None and math.isfinite(value):
            sites = site(logged.get(decision.details["metric"]), "logs it") + site(decision)
            metrics.append(_Metric(decision.step, decision.subject, value, sites, ""))
    schedulers = {event.subject: event for event in rank.of_kind(Kind.SCHEDULER)}
    advances = [each for each in rank.of_kind(Kind.SCHEDULER_STEP) if "metric" in each.details]
    for advance in advances[:_MAX_DECISIONS]:
        sites = site(advance) + site(schedulers.get(advance.subject), "the scheduler")
        # The last advance shows whether the ranks' rates ever part.
        rates = repr([advance.outcome.get("lr"), advances[-1].outcome.get("lr")])
        value = advance.details["metric"]
        metrics.append(_Metric(advance.step, advance.subject, value, sites, rates))
    return metrics


def _choices_differ(ranks: Sequence[Rank]) -> Fault | None:
    """Find ranks that each keep the best weights, and do so after different evaluations."""
    first, *others = ranks
    for rank in others:
        theirs = dict(_evaluations(rank).kept)
        for line, steps in _evaluations(first).kept:
            if disputed := set(steps) ^ set(theirs.get(line, steps)):
                step = min(disputed)
                if step > min(first.step_count, rank.step_count):
                    continue  # one rank's trace ends earlier
                keeps, other = (first, rank) if step in steps else (rank, first)
                return Fault(
                    step=step,
                    ranks=[each.number for each in ranks],
                    message=f"After this evaluation rank {keeps.number} keeps the weights and rank "
                    f"{other.number} does not, so each decides by a metric of its own.",
                    sites=[line, *_evaluations(first).sites],
                    remedy=_REMEDY,
                )
    return None


def _choice_on_a_shard(ranks: Sequence[Rank]) -> Fault | None:
    evaluations = {rank.number: _evaluations(rank) for rank in ranks}
    datasets = {each.fixed_data for each in evaluations.values()} - {None}
    for number, each in evaluations.items():
        is_sharded = each.has_distributed_sampler or (each.fixed_data and len(datasets) > 1)
        if each.choice and is_sharded:
            return Fault(
                step=each.choice.step,
                ranks=list(evaluations),
                message=f"Rank {number} {each.choice.what}. It evaluates only its own part of the "
                "data, and no reduction comes in between.",
                sites=[*each.choice.sites, *each.sites],
                remedy=_REMEDY,
            )
    return None


@cross_rank_summary
def _evaluations(rank: Rank) -> _Evaluations:
    # A test after training, or a sample for the log, comes from another line.
    by_line: dict[object, list[Validation]] = {}
    for validation in validations(rank):
        by_line.setdefault(validation.forwards[0].stack, []).append(validation)
    series = max(by_line.values(), key=len, default=[])
    if len(series) < 2:
        return _Evaluations(None, has_distributed_sampler=False)
    # The last one may include a test.
    inputs = {validation.data for validation in series[: max(2, len(series) - 1)]}
    return _Evaluations(
        fixed_data=inputs.pop() if len(inputs) == 1 else None,
        has_distributed_sampler=series[0].has_distributed_sampler,
        sites=_evaluation_sites(series[0]),
        choice=_irregular_save(rank, series) or _broadcast_stop(rank, series),
        kept=tuple(_steps_of_copies(series)),
    )


def _steps_of_copies(series: Sequence[Validation]) -> Iterator[tuple[Site, tuple[int, ...]]]:
    steps: dict[tuple[Location, ...], list[int]] = {}
    for validation in series:
        for event in validation.aftermath:
            if event.kind == Kind.TAKE_STATE and event.stack:
                steps.setdefault(event.stack, []).append(event.step)
    for stack, numbers in steps.items():
        if numbers[0] == series[0].step:
            yield Site(stack[0]), tuple(numbers)


def _irregular_save(rank: Rank, series: Sequence[Validation]) -> _Choice | None:
    """Find a line that saves or copies the weights after some evaluations, at no fixed interval."""
    saves_by_line: dict[object, dict[int, Event]] = {}
    for index, validation in enumerate(series):
        for event in validation.before_reduction:
            if event.kind in (Kind.SAVE_TENSORS, Kind.TAKE_STATE):
                saves_by_line.setdefault(event.stack, {}).setdefault(index, event)
    for stack, saves in saves_by_line.items():
        first = next(iter(saves.values()))
        everywhere: list[Event] = [*rank.of_kind(Kind.SAVE_TENSORS), *rank.of_kind(Kind.TAKE_STATE)]
        steps = {event.step for event in everywhere if event.stack == stack}
        if not steps <= {series[index].step for index in saves}:
            continue  # it also saves at other times, so it follows the step or the clock
        if not _is_regular(list(saves), len(series)):
            what = f"keeps the weights after {len(saves)} of {len(series)} evaluations"
            return _Choice(first.step, what, site(first))
    return None


def _is_regular(indices: list[int], count: int) -> bool:
    """Return whether these of `count` evaluations could be every n-th, or cannot be the best.

    The first evaluation is always the best so far. It and the last may be saved out of turn.
    """
    if indices[0] != 0:
        return True
    inner = [index for index in indices if 0 < index < count - 1]
    if not inner:
        return True
    for period in range(1, count):
        for offset in (0, period - 1):
            if inner == [index for index in range(1, count - 1) if index % period == offset]:
                return period > 1 or indices[-1] == count - 1
    return False


def _broadcast_stop(rank: Rank, series: Sequence[Validation]) -> _Choice | None:
    """Find a flag that a rank sends after each evaluation, and that changes as training ends."""
    lines = {event.stack for event in _broadcasts(series[0])}
    flags = []
    last_broadcast = None
    for validation in series:
        flag: list[int] = []
        for event in _broadcasts(validation):
            if event.stack in lines:
                flag += event.rollups(Role.SENT)
                last_broadcast = event
        flags.append(flag)
    if len(flags) < _MIN_FLAGS or not all(flags) or series[-1].step != rank.step_count:
        return None
    if flags[-1] == flags[-2] or any(a != b for a, b in pairwise(flags[:-1])):
        return None
    what = "tells the others to stop after an evaluation"
    return _Choice(series[-1].step, what, site(last_broadcast))


def _broadcasts(validation: Validation) -> Iterator[Event]:
    """Yield the broadcasts after an evaluation, without those of DDP's buffers."""
    for event in validation.before_reduction:
        is_broadcast = event.kind == Kind.COLLECTIVE and event.subject == "broadcast"
        if is_broadcast and not event.inside(Kind.FORWARD):
            yield event


def _evaluation_sites(validation: Validation) -> list[Site]:
    """Return the line of the forward pass, after that which calls the function around it."""
    stack = validation.forwards[0].stack
    return [Site(frame, "evaluates") for frame in reversed(stack[:2])]
