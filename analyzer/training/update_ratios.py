"""How far each step moved the weights, relative to their size, as estimated from their sketches.

`step_metrics.py` shows this update ratio for each step.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step, StepEnding
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.reading.reader import Reading
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role


class _StepWeights(NamedTuple):
    step: Step
    before: list[Reading]  # the latest last
    after: list[Reading]


def update_ratios(run: Run, rank: Rank) -> dict[int, float]:
    """Return by step the norm of the updated weights' change, over their norm before."""
    ratio_cache = _ratio_cache(run)
    ratios = {}
    for step, before, after in _weights_around_steps(rank):
        # Replicas have equal roll-ups, so one of them does the work for all.
        key = (_rollups(before), _rollups(after))
        if key not in ratio_cache:
            ratio_cache[key] = relative_change(_pair_tensors(before, after))
        ratio = 0.0 if step.ending == StepEnding.SKIPPED else ratio_cache[key]
        if ratio is not None:
            ratios[step.number] = ratio
    return ratios


def relative_change(pairs: Sequence[tuple[RecordedTensor, RecordedTensor]]) -> float | None:
    """Return the norm of new minus old over the norm of old, for pairs of old and new tensors.

    The result is None if there are no tensors, or the old ones are all zeros.
    """
    if not pairs:
        return None
    old = stack_fingerprints([old_tensor for old_tensor, _ in pairs])
    new = stack_fingerprints([new_tensor for _, new_tensor in pairs])
    if old["nonfinite"].any() or new["nonfinite"].any():
        return math.nan
    size = float(np.linalg.norm(old["norm"]))
    with np.errstate(invalid="ignore"):  # a sketch may have overflowed
        change = float(np.linalg.norm(new["sketch"].astype(np.float64) - old["sketch"]))
    return change / size if size else None


def stack_fingerprints(tensors: Sequence[RecordedTensor]) -> np.ndarray:
    """Return the tensors' fingerprints as one array. NumPy is slow to make it from single rows."""
    joined = b"".join([tensor.fingerprint.tobytes() for tensor in tensors])
    return np.frombuffer(joined, tensors[0].fingerprint.dtype)


def _weights_around_steps(rank: Rank) -> Iterator[_StepWeights]:
    # A forward pass may see FSDP's gathered weights, so earlier updates' shards are kept too.
    last_updated: dict[object, Reading] = {}
    for step in rank.steps[:-1]:
        before = [*last_updated.values(), *_weights_at_start(step)]
        after = []
        for update in step.updates:
            call = update.outermost_step
            for reading in call.readings_of(Role.UPDATED_WEIGHT):
                after.append(reading)
                last_updated[call.subject, reading.slot] = reading
        if not step.updates:
            after = _weights_at_start(rank.steps[step.number + 1])
        yield _StepWeights(step, before, after)


def _weights_at_start(step: Step) -> list[Reading]:
    """Return each model's weights as the step's training began. Validation may have seen others."""
    first = {}
    for event in reversed(step.training_forwards or step.of_kind(Kind.FORWARD, Kind.EXIT)):
        for reading in event.readings_of(Role.WEIGHT):
            first[reading.slot] = reading
    return list(first.values())


def _pair_tensors(
    before: list[Reading], after: list[Reading]
) -> list[tuple[RecordedTensor, RecordedTensor]]:
    """Pair each tensor of `after` with its latest reading in `before` that has the same layout."""
    unpaired: dict[TensorKey, RecordedTensor] = {}
    for reading in after:
        for name, tensor in reading.tensors().items():
            if "encodes" not in tensor.layout:  # the norm of codes says nothing of the weight's
                unpaired[reading.owner, name] = tensor
    pairs = []
    for reading in reversed(before):
        if not unpaired:
            break
        for name, old in reading.tensors().items():
            key = (reading.owner, name)
            if key in unpaired and unpaired[key].layout == old.layout:
                pairs.append((old, unpaired.pop(key)))
    return pairs


def _rollups(readings: list[Reading]) -> tuple[int, ...]:
    return tuple(reading.rollup for reading in readings)


@cached
def _ratio_cache(run: Run) -> dict[object, float | None]:
    """Return the run's cache of ratios, by the roll-ups of the weights before and after."""
    return {}
