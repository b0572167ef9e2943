import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.compare.sketches import fit_factor, sketch_of
from ranktrace._analyzer.trace.cache import cross_rank_summary
from ranktrace._analyzer.trace.events import Event, names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.steps import Step
from ranktrace._tracer.format.vocabulary import Kind, Role

_PURE_SCALING, _NOTABLE = 0.02, 1.02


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
    for number in _doubtful_steps(run):
        factors: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
        for rank in run.ranks.values():
            for key, factor in _factors(rank, number):
                factors[key][rank.number] = factor
        split = {
            key: each
            for key, each in factors.items()
            if max(each.values()) > _NOTABLE * min(each.values())
        }
        if split:
            by_rank = next(iter(split.values()))
            low, high = min(by_rank, key=by_rank.__getitem__), max(by_rank, key=by_rank.__getitem__)
            step = run.ranks[low].steps[number]
            update = step.updates[0].call
            yield Fault(
                step=number,
                ranks=sorted({rank for each in split.values() for rank in each}),
                tensors=names_of(split),
                message=f"Before this update, the gradient of {names_of(split)[0]} was scaled by "
                f"{by_rank[low]:.3g} on rank {low} and by {by_rank[high]:.3g} on rank {high}.",
                sites=site(step.last_before(update, Kind.CLIP), "sees one shard") + site(update),
                remedy=_remedy(step, update),
            )
            return


def _remedy(step: Step, update: Event) -> str:
    backward = step.last_before(update, Kind.BACKWARD)
    calls = step.between(backward, update, Kind.COLLECTIVE) if backward else []
    if any(call.subject == "all_reduce" for call in calls):
        return (
            "Scale all shards by one factor. If the all-reduce before this update gives the norm, "
            "see that its group has all shards, and that its result is the one that is used."
        )
    return "Clip by the norm over all shards, which needs an all-reduce."


def _doubtful_steps(run: Run) -> list[int]:
    """In the others, all gradients of all ranks were scaled alike."""
    low, high = np.full(run.step_count, np.inf), np.full(run.step_count, -np.inf)
    for lows, highs in map(_extreme_factors, run.ranks.values()):
        np.minimum(low[: len(lows)], lows, out=low[: len(lows)])
        np.maximum(high[: len(highs)], highs, out=high[: len(highs)])
    return list(np.flatnonzero(high > math.sqrt(_NOTABLE) * low).tolist())


@cross_rank_summary
def _extreme_factors(rank: Rank) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.full(rank.step_count, np.inf), np.full(rank.step_count, -np.inf)
    for at, step in enumerate(rank.steps[:-1]):
        for backward, real in _changes(step):
            factors = _all_factors(backward, real)
            factors = [each for _, each in _factors(rank, at)] if factors is None else factors
            low[at], high[at] = min([low[at], *factors]), max([high[at], *factors])
    return low, high


def _all_factors(backward: Event, real: Event) -> list[float] | None:
    """Also of what was more than scaled. None unless both have read the same tensors."""
    readings = backward.readings_of(Role.GRADIENT), real.readings_of(Role.APPLIED_GRADIENT)
    keys = [[reading.digest.contents.keys for reading in each] for each in readings]
    if keys[0] != keys[1]:
        return None
    before, after = (
        np.concatenate([reading.fingerprints()["sketch"] for reading in each], dtype=np.float64)
        for each in readings
    )
    with np.errstate(all="ignore"):
        factors = (after * before).sum(axis=1) / (before * before).sum(axis=1)
    return list(factors[np.isfinite(factors) & (factors > 0)].tolist())


def _changes(step: Step) -> Iterator[tuple[Event, Event]]:
    """A backward, and an optimizer's call that got other shards of gradients than that left."""
    for real in (real for update in step.updates for real in update.inner_steps):
        if any(each.contents.has_shards for each in real.digests(Role.APPLIED_GRADIENT)):
            backward = step.last_before(real, Kind.BACKWARD)
            if backward and backward.rollups(Role.GRADIENT) != real.rollups(Role.APPLIED_GRADIENT):
                yield backward, real


def _factors(rank: Rank, number: int) -> Iterator[tuple[tuple[str, str], float]]:
    for backward, real in _changes(rank.steps[number]) if number <= rank.step_count else ():
        before = backward.tensors(Role.GRADIENT)
        for key, after in real.tensors(Role.APPLIED_GRADIENT).items():
            is_shard = "whole_shape" in after.layout and math.prod(after.layout["shape"]) > 8
            if (
                is_shard
                and key in before
                and before[key].layout == after.layout
                and after.is_finite
            ):
                found = fit_factor(sketch_of([after]), sketch_of([before[key]]))
                # Clipping by value changes a few elements, and is no scaling.
                peak = float(after.fingerprint["max_abs"]) / max(
                    float(before[key].fingerprint["max_abs"]), 1e-300
                )
                if (
                    found
                    and found.residual < _PURE_SCALING
                    and math.isclose(peak, found.factor, rel_tol=0.01)
                ):
                    yield (rank.shared_name(key[0]), key[1]), found.factor
