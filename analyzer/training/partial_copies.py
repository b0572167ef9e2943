"""Finds the tensors that a copy leaves behind, while the rest of it follows its source."""

import math
from collections.abc import Sequence

import numpy as np

from ranktrace._analyzer.trace.events import ForwardEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.model_copies import ModelCopy, TensorPair, sketch_distance
from ranktrace._analyzer.training.models import running_statistics
from ranktrace._analyzer.training.weight_history import is_constant, weight_readings
from ranktrace._tracer.format.vocabulary import Role

# The spacing of each format's numbers, relative to their size.
_SPACING = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
# An average that is seen once counts as following if it has moved in about its source's direction.
# Unrelated moves have a cosine near 0, and sketches blur that by less than 0.2.
_MIN_COSINE = 0.5


def parameters_left_behind(copy: ModelCopy, calls: Sequence[ForwardEvent] = ()) -> list[str]:
    """Return the parameters that keep their initial values, though their counterparts change.

    With `calls`, only the parameters of the modules that these run count.
    """
    moving = [pair for pair in copy.pairs if pair.source.is_trained and pair.source.has_changed]
    following = [pair for pair in moving if pair.copy.has_changed]
    if not following and copy.copy.model.first_step >= copy.source_changes.start:
        following = [pair for pair in moving if not pair.began_equal]
        if 2 * len(following) < len(moving) or not _moved_like_source(following):
            return []
    if not following:
        return []

    # A snapshot rightly has the initial values of a layer that was unfrozen after it was taken.
    moving_since = min(pair.source.first_change or 0 for pair in following)
    share = _share_followed(following) / len(copy.source_changes)
    paths = tuple({f"{call.details['module']}.".lstrip(".") for call in calls})
    left_behind = []
    for pair in moving:
        if not pair.began_equal or pair.copy.has_changed:
            continue
        is_used = not paths or pair.name.startswith(paths)
        is_as_early = (pair.source.first_change or 0) <= moving_since
        if is_used and is_as_early and _survives_rounding(pair, share):
            left_behind.append(pair.name)
    return left_behind


def statistics_left_behind(rank: Rank, copy: ModelCopy, calls: Sequence[ForwardEvent]) -> list[str]:
    """Return the running statistics that a following copy uses with the values of a new layer."""
    changed = [pair for pair in copy.pairs if pair.copy.has_changed]
    is_seen_late = copy.copy.model.first_step >= copy.source_changes.start
    if not changed and not (is_seen_late and _moved_like_source(copy.pairs)):
        return []
    in_eval_mode = [call for call in calls if call.details["norm"][1]]
    if not in_eval_mode or any(call.details["norm"][0] for call in calls):
        return []
    ours = _statistics_still_new(rank, copy.copy.model.label, copy.copy.prefix)
    theirs = _statistics_still_new(rank, copy.source.model.label, copy.source.prefix)
    if not ours or not theirs or any(theirs.values()) or not all(ours.values()):
        return []
    return list(ours)


def _statistics_still_new(rank: Rank, model: str, prefix: str) -> dict[str, bool]:
    """Return for each running mean and variance whether it was all zeros or ones when last read."""
    names = running_statistics(rank, model)
    for event, reading in reversed(weight_readings(rank)):
        if reading.owner != model:
            continue
        is_new = {}
        for (_, name), tensor in event.tensors(Role.BUFFER, model).items():
            if name in names and name.startswith(prefix) and tensor.layout["dtype"] in _SPACING:
                is_new[name] = is_constant(tensor)
        return is_new
    return {}


def _moved_like_source(pairs: list[TensorPair]) -> bool:
    if not pairs:
        return False
    start = np.concatenate([pair.source.first.fingerprint["sketch"] for pair in pairs])
    with np.errstate(all="ignore"):
        ours = np.concatenate([pair.copy.last.fingerprint["sketch"] for pair in pairs]) - start
        theirs = np.concatenate([pair.source.last.fingerprint["sketch"] for pair in pairs]) - start
        return bool(ours @ theirs > _MIN_COSINE * np.linalg.norm(ours) * np.linalg.norm(theirs))


def _share_followed(pairs: list[TensorPair]) -> float:
    """Return how much of its source's way a copy has gone, from 0 to 1."""
    start = [pair.source.first for pair in pairs]
    ours = sketch_distance(start, [pair.copy.last for pair in pairs])
    theirs = sketch_distance(start, [pair.source.last for pair in pairs])
    return min(ours / theirs, 1.0) if theirs > 0 else 0.0


def _survives_rounding(pair: TensorPair, share: float) -> bool:
    """Return whether this share of the source's way would change the copy's largest element."""
    tensor = pair.copy.first
    spacing = _SPACING.get(tensor.layout["dtype"], math.inf)
    way = sketch_distance([pair.source.first], [pair.source.last])
    typical_move = share * way / math.sqrt(max(math.prod(tensor.layout["shape"]), 1))
    return typical_move > spacing * float(tensor.fingerprint["max_abs"])
