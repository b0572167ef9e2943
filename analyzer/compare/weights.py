"""How far apart two sides' weights are, also where only one side's optimizer holds a tensor."""

import math
from collections.abc import Collection
from typing import NamedTuple

from ranktrace._analyzer.compare.distance import (
    TensorDifferences,
    compare_readings,
    compare_tensors,
)
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.reading.reader import Reading, RecordedTensor
from ranktrace._tracer.format.vocabulary import Role

WEIGHT_ROLES = (Role.WEIGHT, Role.UPDATED_WEIGHT)


class WeightReading(NamedTuple):
    """What one side read of a model at one call."""

    rank: Rank
    event: Event
    reading: Reading | None


def compare_weights(
    ours: WeightReading, theirs: WeightReading, only: Collection[str] | None = None
) -> TensorDifferences:
    """An update reads only what its optimizer holds. The rest is as it was last read in that step.

    A tensor that one side has no value for differs by an unknown distance, and is left out of the
    joint one. `only` limits the comparison to some names.
    """
    readings = [side.reading for side in (ours, theirs) if side.reading]
    is_equal = len(readings) == 2 and readings[0].rollup == readings[1].rollup
    if only is None and (is_equal or not all(reading.has_detail for reading in readings)):
        return compare_readings(ours.reading, theirs.reading)
    a = ours.reading.tensors() if ours.reading else {}
    b = theirs.reading.tensors() if theirs.reading else {}
    names = [name for name in {**a, **b} if only is None or name in only]
    if a.keys() != b.keys():
        a = _read_earlier(ours, readings[0].owner) | a
        b = _read_earlier(theirs, readings[0].owner) | b
    shared = [name for name in names if name in a and name in b]
    found = compare_tensors({name: a[name] for name in shared}, {name: b[name] for name in shared})
    unmatched = {name: math.nan for name in names if name not in a or name not in b}
    joint = found.distance if shared or not unmatched else math.nan
    return TensorDifferences(found.tensors | unmatched, len(names), joint)


def _read_earlier(side: WeightReading, model: str) -> dict[str, RecordedTensor]:
    tensors: dict[str, RecordedTensor] = {}
    for event in side.rank.steps[side.event.step].events:
        if event.seq > side.event.seq:
            break
        for reading in event.readings:
            if reading.role in WEIGHT_ROLES and reading.owner == model:
                tensors |= reading.tensors()
    return tensors
