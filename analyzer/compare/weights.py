"""Compares two readings of a model's weights, also where only one side's optimizer holds a tensor.

Diffs use this between counterpart calls, and the model of replicas between ranks.
"""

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
from ranktrace._tracer.format.reading.reader import Reading
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Role

WEIGHT_ROLES = (Role.WEIGHT, Role.UPDATED_WEIGHT)


class WeightReading(NamedTuple):
    """The weights of one model that one side read at one call."""

    rank: Rank
    event: Event
    reading: Reading | None


def compare_weights(
    ours: WeightReading, theirs: WeightReading, only: Collection[str] | None = None
) -> TensorDifferences:
    """Compare two sides' weights, or `only` those of some names.

    An update reads only the weights that its optimizer holds, so a weight that one reading lacks
    is taken as it was last read in that step. If it was never read, its distance is unknown, and
    it is left out of the joint distance.
    """
    readings = [side.reading for side in (ours, theirs) if side.reading]
    is_equal = len(readings) == 2 and readings[0].rollup == readings[1].rollup
    if only is None and (is_equal or not all(reading.has_detail for reading in readings)):
        return compare_readings(ours.reading, theirs.reading)

    our_weights = ours.reading.tensors() if ours.reading else {}
    their_weights = theirs.reading.tensors() if theirs.reading else {}
    names = [name for name in our_weights | their_weights if only is None or name in only]
    if our_weights.keys() != their_weights.keys():
        model = readings[0].owner
        our_weights = _read_earlier_in_step(ours, model) | our_weights
        their_weights = _read_earlier_in_step(theirs, model) | their_weights

    on_both = our_weights.keys() & their_weights.keys()
    shared = [name for name in names if name in on_both]
    unmatched = {name: math.nan for name in names if name not in on_both}
    found = compare_tensors(
        {name: our_weights[name] for name in shared}, {name: their_weights[name] for name in shared}
    )
    joint = math.nan if unmatched and not shared else found.distance
    return TensorDifferences(found.tensors | unmatched, len(names), joint)


def _read_earlier_in_step(side: WeightReading, model: str) -> dict[str, RecordedTensor]:
    """Return the last reading of each of a model's weights, from the step's start to this call."""
    tensors: dict[str, RecordedTensor] = {}
    for event in side.rank.steps[side.event.step].events:
        if event.seq > side.event.seq:
            break
        for reading in event.readings:
            if reading.role in WEIGHT_ROLES and reading.owner == model:
                tensors |= reading.tensors()
    return tensors
