"""How far each step moved the weights, estimated from their sketches."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step, StepEnding
from ranktrace._tracer.format.reading.reader import Reading, RecordedTensor, TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role


def update_ratios(run: Run, rank: Rank) -> dict[int, float]:
    """By step: the norm of the change of the updated weights, over their norm before."""
    known, ratios = _known(run), {}
    for step, before, after in _weights_around_steps(rank):
        # Replicas have equal roll-ups, so one of them does the work for all.
        key = tuple(tuple(reading.rollup for reading in side) for side in (before, after))
        if key not in known:
            known[key] = relative_change(list(_pairs(before, after).values()))
        if (ratio := 0.0 if step.ending == StepEnding.SKIPPED else known[key]) is not None:
            ratios[step.number] = ratio
    return ratios


def _weights_around_steps(rank: Rank) -> Iterator[tuple[Step, list[Reading], list[Reading]]]:
    """Before a step come the last update's weights too, as a forward may see FSDP's gathered."""
    latest: dict[object, Reading] = {}
    for step in rank.steps[:-1]:
        before = [*latest.values(), *_first_weights(step)]
        if step.updates:
            calls = [update.outermost_step for update in step.updates]
            after = [reading for call in calls for reading in call.readings_of(Role.UPDATED_WEIGHT)]
            for call in calls:
                latest |= {(call.subject, r.slot): r for r in call.readings_of(Role.UPDATED_WEIGHT)}
        else:
            after = _first_weights(rank.steps[step.number + 1])
        yield step, before, after


def _pairs(
    before: Sequence[Reading], after: Sequence[Reading]
) -> dict[TensorKey, tuple[RecordedTensor, RecordedTensor]]:
    """Each tensor afterwards, behind the latest earlier view of the same piece."""
    unpaired, found = dict(_tensors(after)), {}
    for reading in reversed(before):
        for key, old in _tensors([reading] if unpaired else []):
            if key in unpaired and unpaired[key].layout == old.layout:
                found[key] = old, unpaired.pop(key)
    return found


def relative_change(paired: Sequence[tuple[RecordedTensor, RecordedTensor]]) -> float | None:
    """None if there was nothing, or nothing but zeros, to begin with."""
    if not paired:
        return None
    old, new = (stack_fingerprints(side) for side in zip(*paired, strict=True))
    if old["nonfinite"].any() or new["nonfinite"].any():
        return math.nan
    size = float(np.linalg.norm(old["norm"]))
    with np.errstate(invalid="ignore"):  # a sketch may have overflowed
        change = float(np.linalg.norm(new["sketch"].astype(np.float64) - old["sketch"]))
    return change / size if size else None


def stack_fingerprints(tensors: Sequence[RecordedTensor]) -> np.ndarray:
    """As one array, which NumPy is slow to make from single rows."""
    joined = b"".join([tensor.fingerprint.tobytes() for tensor in tensors])
    return np.frombuffer(joined, tensors[0].fingerprint.dtype)


def _first_weights(step: Step) -> list[Reading]:
    """Of each model, as the step's training began. Validation may have seen other weights."""
    readers = step.training_forwards or step.of_kind(Kind.FORWARD, Kind.EXIT)
    first = {r.slot: r for event in reversed(readers) for r in event.readings_of(Role.WEIGHT)}
    return list(first.values())


def _tensors(readings: Iterable[Reading]) -> Iterator[tuple[TensorKey, RecordedTensor]]:
    for reading in readings:
        yield from (((reading.owner, name), each) for name, each in reading.tensors().items())


@cached
def _known(run: Run) -> dict[object, float | None]:
    return {}
