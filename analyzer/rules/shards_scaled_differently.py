"""Finds a gradient whose shards were multiplied by different factors before the update."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.gradient_scaling import rough_shard_factors, shard_factors
from ranktrace._analyzer.trace.cache import cross_rank_summary
from ranktrace._analyzer.trace.events import Event, names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.steps import Step
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind

# Two factors differ only if they are further apart than this, which leaves room for rounding.
_MIN_FACTOR_RATIO = 1.02
# The quick search for suspect steps has a lower bar, so that its rounding loses none.
_MIN_SUSPECT_RATIO = math.sqrt(_MIN_FACTOR_RATIO)

_FactorByRank = dict[int, float]


class _FactorRange(NamedTuple):
    """The smallest and largest factor of any shard, with one element for each step."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def empty(cls, steps: int) -> "_FactorRange":
        return cls(np.full(steps, np.inf), np.full(steps, -np.inf))


@rule(
    "shards-scaled-differently",
    Category.UPDATE,
    Severity.ERROR,
    needs=[needs.shards, needs.optimizer],
    explained_by=["update-skipped-on-some-ranks"],
)
def check(run: Run) -> Iterator[Fault]:
    """Between backward and the update, the shards of one gradient are scaled by different factors.

    **Why it matters.** That turns the gradient. Clipping each shard by its own rank's norm also
    leaves the true norm above the limit.

    ```python
    torch.nn.utils.clip_grad_norm_(fsdp_model.parameters(), 1.0)  # FSDP1 has its own method
    ```

    **Fix.** Compute the norm over all shards: with FSDP1 by `model.clip_grad_norm_`, with DTensors
    by torch's function, and by hand with an all-reduce.

    **Not reported.** A factor that all shards share, and factors that differ by parameter.
    """
    for step in _suspect_steps(run):
        if unequal := _unequally_scaled(run, step):
            yield _report(run, step, unequal)
            return


def _suspect_steps(run: Run) -> list[int]:
    """Return the steps in which not all gradients of all ranks were scaled alike."""
    low, high = _FactorRange.empty(run.step_count)
    for rank in run.ranks.values():
        own = _factor_range(rank)
        steps = slice(len(own.low))
        low[steps] = np.minimum(low[steps], own.low)
        high[steps] = np.maximum(high[steps], own.high)
    return list(np.flatnonzero(high > _MIN_SUSPECT_RATIO * low).tolist())


@cross_rank_summary
def _factor_range(rank: Rank) -> _FactorRange:
    extremes = _FactorRange.empty(rank.step_count)
    for step in rank.steps[:-1]:
        if factors := rough_shard_factors(rank, step):
            extremes.low[step.number] = min(factors)
            extremes.high[step.number] = max(factors)
    return extremes


def _unequally_scaled(run: Run, step: int) -> dict[TensorKey, _FactorByRank]:
    """Return the gradients whose shards were scaled by different factors in a step."""
    factors: dict[TensorKey, _FactorByRank] = defaultdict(dict)
    for rank in run.ranks.values():
        if step <= rank.step_count:
            for key, factor in shard_factors(rank, rank.steps[step]):
                factors[key][rank.number] = factor
    unequal = {}
    for key, by_rank in factors.items():
        if max(by_rank.values()) > _MIN_FACTOR_RATIO * min(by_rank.values()):
            unequal[key] = by_rank
    return unequal


def _report(run: Run, number: int, unequal: dict[TensorKey, _FactorByRank]) -> Fault:
    names = names_of(unequal)
    factors = next(iter(unequal.values()))
    low = min(factors, key=lambda rank: factors[rank])
    high = max(factors, key=lambda rank: factors[rank])
    step = run.ranks[low].steps[number]
    update = step.updates[0].call
    return Fault(
        step=number,
        ranks=sorted(set().union(*unequal.values())),
        tensors=names,
        message=f"Before this update, the gradient of {names[0]} was scaled by "
        f"{factors[low]:.3g} on rank {low} and by {factors[high]:.3g} on rank {high}.",
        sites=site(step.last_before(update, Kind.CLIP), "sees one shard") + site(update),
        remedy=_remedy(step, update),
    )


def _remedy(step: Step, update: Event) -> str:
    backward = step.last_before(update, Kind.BACKWARD)
    calls = step.between(backward, update, Kind.COLLECTIVE) if backward else []
    if any(call.subject == "all_reduce" for call in calls):
        return (
            "Scale all shards by one factor. If the all-reduce before this update gives the norm, "
            "see that its group has all shards, and that its result is the one that is used."
        )
    return "Clip by the norm over all shards, which needs an all-reduce."
