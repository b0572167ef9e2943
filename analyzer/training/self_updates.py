"""Finds a program that averages its trained weights with themselves, or loads them into themselves.

Neither has any use. Both happen if what the program takes for a copy is the model itself.
"""

from typing import NamedTuple

from ranktrace._analyzer.compare.sketches import fit_factor, sketch_of
from ranktrace._analyzer.compare.tolerance import SKETCH_RESOLUTION
from ranktrace._analyzer.trace.events import Event, LoadStateEvent, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.averages import Tensors, spacing_of
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.training.initial_weights import updated_hashes
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

_SCALINGS = {"mul_", "__imul__"}
_ADDITIONS = {"add_", "__iadd__"}
# Computing `d * w + (1 - d) * w` rounds three times.
_ROUNDINGS = 3
# A collective up to this size carries a loss and some counts for the log, and no weights.
_MAX_METRIC_ELEMENTS = 8

_Weights = dict[TensorKey, RecordedTensor]


class SelfUpdate(NamedTuple):
    """A write that gives a model's trained weights nothing but their own values."""

    model: str
    write: Event
    verb: str  # for a message, such as `averaged with`
    shrinkage: float = 0.0  # the share of the weights that is lost


def update_from_itself(rank: Rank) -> SelfUpdate | None:
    """Return the first such write of a rank."""
    return _averaged_with_itself(rank) or _loaded_into_itself(rank)


def _averaged_with_itself(rank: Rank) -> SelfUpdate | None:
    for write in rank.of_kind(Kind.REWRITTEN):
        methods = set(write.details["methods"])
        if methods <= _SCALINGS or _follows_collective(rank, write):
            continue
        before, after = _weights_around(rank, write)
        keys = [(write.subject, name) for name in write.details["names"]]
        if 2 * len(keys) <= len(before) or not set(keys) <= before.keys() & after.keys():
            continue
        old, new = [before[key] for key in keys], [after[key] for key in keys]
        fit = fit_factor(sketch_of(new), sketch_of(old))
        rounding = max(SKETCH_RESOLUTION, _ROUNDINGS * spacing_of(old[0]))
        if fit is None or fit.residual > rounding:
            continue
        # `w.mul_(d).add_(w, alpha=1 - d)` adds what it has just scaled, and so shrinks `w`.
        is_weighted_sum = methods & _SCALINGS and methods & _ADDITIONS
        if is_weighted_sum and fit.factor < 1 - rounding:
            return SelfUpdate(write.subject, write, "averaged with", 1 - fit.factor)
        # A sum alone may be a weight decay or a noise that is too small to show.
        if abs(fit.factor - 1) <= rounding and (is_weighted_sum or _is_blend(methods, old, new)):
            return SelfUpdate(write.subject, write, "overwritten with")
    return None


def _is_blend(methods: set[str], old: Tensors, new: Tensors) -> bool:
    """Return whether methods that left the values as they were have computed an average."""
    is_bit_equal = all(one.hash == other.hash for one, other in zip(old, new, strict=True))
    if "copy_" in methods:  # bit for bit, it may put back weights that were swapped out for a save
        return not is_bit_equal
    return "lerp_" in methods or is_bit_equal


def _weights_around(rank: Rank, write: Event) -> tuple[_Weights, _Weights]:
    """Return a model's weights as the last update left them, and as they were read next."""
    before: _Weights = {}
    for update in rank.steps[write.step - 1].updates:
        before |= update.outermost_step.tensors(Role.UPDATED_WEIGHT, write.subject)
    for event in rank.steps[write.step].events:
        if after := event.tensors(Role.WEIGHT, write.subject):
            return before, after
    return before, {}


def _loaded_into_itself(rank: Rank) -> SelfUpdate | None:
    """A resume may do so once, so it takes a second load after more training."""
    first_loads: dict[object, LoadStateEvent] = {}  # by stack
    for load in state_loads(rank, "module"):
        if not 0 < load.step < rank.step_count or not load.details.get("aliased"):
            continue
        model = _model_that_keeps_its_weights(rank, load)
        if model and not _follows_collective(rank, load):
            first = first_loads.setdefault(load.stack, load)
            if first.step < load.step:
                return SelfUpdate(model, first, "loaded into")
    return None


def _model_that_keeps_its_weights(rank: Rank, load: LoadStateEvent) -> str | None:
    """Return the trained model whose own state, just taken, a load has put into its own memory."""
    take = load.link
    loaded = set(load.hashes(Role.LOADED).values())
    if take is None or take.step != load.step or load.details["aliased"] < len(loaded):
        return None
    step = rank.steps[load.step]
    if step.between(take, load, Kind.LOAD_FILE, Kind.SAVE_FILE, Kind.SAVE_TENSORS):
        return None  # a checkpoint is written or read through the live state
    model = take.subject or load.subject  # of a model and its shallow copy, only one has a label
    updated = set(updated_hashes(rank, model, load.step - 1).values())
    return model if updated and (updated <= loaded or loaded <= updated) else None


def _follows_collective(rank: Rank, write: Event) -> bool:
    """Return whether the values may have come from other ranks, which a sender does not notice."""
    calls = between(rank.steps[write.step].of_kind(Kind.COLLECTIVE), before=write.seq)
    return any(call.details.get("elements", 0) > _MAX_METRIC_ELEMENTS for call in calls)
