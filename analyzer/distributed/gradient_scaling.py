"""Measures by which factor gradients were multiplied between the backward pass and the update.

The tensors are not in the trace, but their sketches are linear, so a factor between two sketches is
the factor between the tensors. `gradients-wrongly-scaled` asks about replicas, and
`shards-scaled-differently` about shards.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.compare.sketches import fit_factor, sketch_of
from ranktrace._analyzer.distributed.replicas.sync_points import SyncPoint
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.reading.reader import Reading
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# One sketch counts as a multiple of another if the factor leaves at most this share unexplained.
_MAX_RESIDUAL = 0.02
# The largest element of a scaled tensor must have grown by the same factor, to within this.
_PEAK_TOLERANCE = 0.01
# A smaller shard fits some factor too easily, whatever was done to it.
_MIN_SHARD_ELEMENTS = 9
_SMALLEST_DIVISOR = 1e-300  # only keeps a peak of zero from raising an error


def factor_over_mean_gradient(point: SyncPoint) -> float | None:
    """Return the gradient that replicas apply, as a multiple of the mean of their local gradients.

    Clipping and loss scaling are taken out. The result is 1 for correct averaging, NaN if what they
    did is unknown, and None if the applied gradient is no such multiple.
    """
    if len(point.ranks) < len(point.replicas.ranks) or point.difference:
        return None
    applied = point.tensors(point.first.rank.number)
    if not applied:
        return None
    local_sketches = []
    for rank, update, reading in point.by_rank.values():
        backward = rank.steps[update.step].last_before(update, Kind.BACKWARD)
        local = backward.tensors(Role.LOCAL_GRADIENT, reading.owner) if backward else {}
        keys = [(reading.owner, name) for name in applied]
        # These must be most of a model, and not one weight that pipeline stages share.
        if 2 * len(keys) <= len(local) or any(key not in local for key in keys):
            return None
        local_sketches.append(sketch_of(local[key] for key in keys))
    if np.array_equal(local_sketches[0], local_sketches[1]):
        return None  # what looks local may have been reduced already
    fit = fit_factor(sketch_of(applied.values()), np.mean(local_sketches, axis=0))
    if fit is None or fit.residual > _MAX_RESIDUAL:
        return None
    rank, update, _ = point.first
    return fit.factor * _unscaling_and_clipping_divisor(rank.steps[update.step], update)


def _unscaling_and_clipping_divisor(step: Step, update: Event) -> float:
    """Return what a GradScaler and clipping have divided the gradients by, or NaN if unknown."""
    divisor = 1.0
    if scalings := step.of_kind(Kind.SCALE_LOSS):
        divisor = scalings[-1].value(Role.LOSS_SCALE) or math.nan
    backward = step.last_before(update, Kind.BACKWARD) or update
    for clip in step.between(backward, update, Kind.CLIP):
        norm = clip.value(Role.GRADIENT_NORM)
        limit = clip.details["limit"]
        if norm is None or not limit:
            return math.nan
        divisor *= max(norm / limit, 1)
    return divisor


class _ChangedShards(NamedTuple):
    """An optimizer's step that got other gradient shards than the backward pass before it left."""

    backward: Event
    optimizer_step: Event


def shard_factors(rank: Rank, step: Step) -> Iterator[tuple[TensorKey, float]]:
    """Yield each gradient shard that was purely scaled before its update, with the factor."""
    for backward, optimizer_step in _changed_shards(step):
        computed = backward.tensors(Role.GRADIENT)
        for (owner, name), applied in optimizer_step.tensors(Role.APPLIED_GRADIENT).items():
            if (owner, name) not in computed:
                continue
            factor = _pure_factor(computed[owner, name], applied)
            if factor is not None:
                yield (rank.shared_name(owner), name), factor


def rough_shard_factors(rank: Rank, step: Step) -> list[float]:
    """Return, quickly, factors that include those of `shard_factors`.

    They are computed for all tensors at once, also for those that were more than scaled.
    """
    factors: list[float] = []
    for change in _changed_shards(step):
        computed = change.backward.readings_of(Role.GRADIENT)
        applied = change.optimizer_step.readings_of(Role.APPLIED_GRADIENT)
        if _tensor_keys(computed) != _tensor_keys(applied):
            factors += [factor for _, factor in shard_factors(rank, step)]
            continue
        before = _stacked_sketches(computed)
        after = _stacked_sketches(applied)
        with np.errstate(all="ignore"):
            fitted = (after * before).sum(axis=1) / (before * before).sum(axis=1)
        factors += fitted[np.isfinite(fitted) & (fitted > 0)].tolist()
    return factors


def _changed_shards(step: Step) -> Iterator[_ChangedShards]:
    for update in step.updates:
        for call in update.inner_steps:
            gradients = call.digests(Role.APPLIED_GRADIENT)
            if not any(digest.contents.has_shards for digest in gradients):
                continue
            backward = step.last_before(call, Kind.BACKWARD)
            if backward and backward.rollups(Role.GRADIENT) != call.rollups(Role.APPLIED_GRADIENT):
                yield _ChangedShards(backward, call)


def _pure_factor(before: RecordedTensor, after: RecordedTensor) -> float | None:
    """Return the factor between two readings of a shard, if nothing else was done to it."""
    if "whole_shape" not in after.layout or math.prod(after.layout["shape"]) < _MIN_SHARD_ELEMENTS:
        return None
    if before.layout != after.layout or not after.is_finite:
        return None
    fit = fit_factor(sketch_of([after]), sketch_of([before]))
    if fit is None or fit.residual >= _MAX_RESIDUAL:
        return None
    # Clipping by value changes only a few elements, which shows in the largest.
    peak_before = max(float(before.fingerprint["max_abs"]), _SMALLEST_DIVISOR)
    peak_factor = float(after.fingerprint["max_abs"]) / peak_before
    return fit.factor if math.isclose(peak_factor, fit.factor, rel_tol=_PEAK_TOLERANCE) else None


def _tensor_keys(readings: list[Reading]) -> list[Sequence[TensorKey]]:
    return [reading.digest.contents.keys for reading in readings]


def _stacked_sketches(readings: list[Reading]) -> np.ndarray:
    sketches = [reading.fingerprints()["sketch"] for reading in readings]
    return np.concatenate(sketches, dtype=np.float64)
