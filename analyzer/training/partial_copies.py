"""Finds the tensors that a copy leaves behind, while the rest of it follows its source."""

from collections.abc import Sequence

from ranktrace._analyzer.trace.events import ForwardEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.averages import (
    Tensors,
    moved_alike,
    share_followed,
    survives_rounding,
)
from ranktrace._analyzer.training.model_copies import ModelCopy, TensorPair
from ranktrace._analyzer.training.models import running_statistics
from ranktrace._analyzer.training.weight_history import is_constant, weight_readings
from ranktrace._tracer.format.vocabulary import Role


def parameters_left_behind(copy: ModelCopy, calls: Sequence[ForwardEvent] = ()) -> list[str]:
    """Return the parameters that keep their initial values, though their counterparts change.

    With `calls`, only the parameters of the modules that these run count.
    """
    moving = [pair for pair in copy.pairs if pair.source.is_trained and pair.source.has_changed]
    following = [pair for pair in moving if pair.copy.has_changed]
    if not following and copy.copy.model.first_step >= copy.source_changes.start:
        following = [pair for pair in moving if not pair.began_equal]
        if 2 * len(following) < len(moving) or not moved_alike(*_ends(following)):
            return []
    if not following:
        return []

    # A snapshot rightly has the initial values of a layer that was unfrozen after it was taken.
    moving_since = min(pair.source.first_change or 0 for pair in following)
    share = share_followed(*_ends(following)) / len(copy.source_changes)
    paths = tuple({f"{call.details['module']}.".lstrip(".") for call in calls})
    left_behind = []
    for pair in moving:
        if not pair.began_equal or pair.copy.has_changed:
            continue
        is_used = not paths or pair.name.startswith(paths)
        is_as_early = (pair.source.first_change or 0) <= moving_since
        if is_used and is_as_early and survives_rounding(pair.copy.first, pair.source.last, share):
            left_behind.append(pair.name)
    return left_behind


def statistics_left_behind(rank: Rank, copy: ModelCopy, calls: Sequence[ForwardEvent]) -> list[str]:
    """Return the running statistics that a following copy uses with the values of a new layer."""
    changed = [pair for pair in copy.pairs if pair.copy.has_changed]
    is_seen_late = copy.copy.model.first_step >= copy.source_changes.start
    if not changed and not (is_seen_late and moved_alike(*_ends(copy.pairs))):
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
            if name in names and name.startswith(prefix) and "float" in tensor.layout["dtype"]:
                is_new[name] = is_constant(tensor)
        return is_new
    return {}


def _ends(pairs: list[TensorPair]) -> tuple[Tensors, Tensors, Tensors]:
    """Return where the source began, where the copy ended, and where the source ended."""
    start = [pair.source.first for pair in pairs]
    return start, [pair.copy.last for pair in pairs], [pair.source.last for pair in pairs]
