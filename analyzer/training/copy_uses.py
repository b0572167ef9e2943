"""Works out what a program does with a copy of a model, which tells whether it is meant to follow.

A reference model and a target network that is never refreshed have the same history of weights.
They differ in their calls: a reference scores the very inputs that its source is trained on.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from ranktrace._analyzer.trace.events import Event, ForwardEvent, ModelEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.training.model_copies import ModelCopy, ModelPart
from ranktrace._analyzer.training.models import model_variables
from ranktrace._analyzer.training.weight_history import is_constant, model_histories
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# Inputs are read from the file, so only this many steps are compared, and calls in each.
_STEPS_COMPARED = 8
_CALLS_COMPARED = 64
# Inputs are compared by their norms, which shuffling and splitting a batch keep but for rounding.
_NORM_ROUNDING = 1e-6
# A reference may get in two calls, such as chosen and rejected, what its source gets in one.
_REFERENCE_CALLS_PER_CALL = 2

_CallsByStep = dict[int, list[ForwardEvent]]


class CopyUse(Enum):
    """What the calls of a copy are for."""

    REFERENCE = auto()  # it gets the inputs that its source is trained on
    TARGET = auto()  # in most steps it gets other inputs of the same shape, such as next states
    ACTOR = auto()  # it runs on ever new inputs, and its source only learns
    EVALUATED_INSTEAD = auto()  # it runs after training or on recurring inputs; its source never
    EVALUATED_BESIDE = auto()  # both are run without gradients
    UNKNOWN = auto()  # it or its source has no calls of its own once training has begun


class CopyCalls(NamedTuple):
    """A copy's use, and its calls since its source first changed."""

    use: CopyUse
    calls: list[ForwardEvent]


def copy_calls(rank: Rank, copy: ModelCopy) -> CopyCalls:
    """Return how a rank uses a copy of a model that it trains."""
    since = copy.source_changes.start
    ours = _calls_by_step(rank, copy.copy, since)
    theirs = _calls_by_step(rank, copy.source, since)
    calls = [call for of_step in ours.values() for call in of_step]
    if not ours or not theirs:
        return CopyCalls(CopyUse.UNKNOWN, calls)

    learning: _CallsByStep = {}
    is_source_run = False
    for step, of_step in theirs.items():
        with_gradients = [call for call in of_step if call.details["grad"]]
        if step < rank.step_count and with_gradients:
            learning[step] = with_gradients
        is_source_run = is_source_run or step not in learning or with_gradients != of_step

    shared_steps = [step for step in ours if step in learning]
    compared = shared_steps[:_STEPS_COMPARED]
    if any(_get_same_inputs(ours[step], learning[step]) for step in compared):
        return CopyCalls(CopyUse.REFERENCE, calls)
    is_in_most_steps = 2 * len(shared_steps) > len(learning)
    if is_in_most_steps and all(_get_like_inputs(ours[step], learning[step]) for step in compared):
        return CopyCalls(CopyUse.TARGET, calls)
    if is_source_run:
        return CopyCalls(CopyUse.EVALUATED_BESIDE, calls)
    first_inputs = [of_step[0].rollups(Role.INPUT) for of_step in ours.values()]
    has_recurring_inputs = len(set(first_inputs)) < len(first_inputs)
    if not shared_steps or (has_recurring_inputs and not is_in_most_steps):
        return CopyCalls(CopyUse.EVALUATED_INSTEAD, calls)
    return CopyCalls(CopyUse.ACTOR, calls)


def writes_to(rank: Rank, part: ModelPart, after: int) -> list[Event]:
    """Return an event for each step later than `after` that shows a write to most of a copy."""
    label, names = part.model.label, part.tensors.keys()
    writes: dict[int, Event] = {}
    for load in state_loads(rank, "module"):
        path = load.details.get("module")
        if load.subject == label and (not part.prefix or f"{path}." == part.prefix):
            writes.setdefault(load.step, load)
    if not any(step > after for step in writes):
        looks = [look for look in rank.of_kind(Kind.UNTRAINED) if look.subject == label]
        # A look shows what was written since the one before, which may have been before `after`.
        for look in [look for look in looks if look.step > after and look.details["written"]][1:]:
            if 2 * len(names & set(look.details["written"])) >= len(names):
                writes.setdefault(look.step, look)
    return [event for step, event in writes.items() if step > after]


def began_at_random(rank: Rank, copy: ModelCopy) -> bool:
    """Return whether a copy holds weights that were never trained, as far as the trace shows.

    A frozen copy of trained weights is a teacher, an anchor or a feature extractor. A frozen copy
    of random ones is of no use to anyone.
    """
    declarations = [declaration_of(rank, part) for part in (copy.copy, copy.source)]
    details = [each.details for each in declarations if each]
    if copy.source.model.first_step > 0 or any(each.get("pretrained") for each in details):
        return False
    initial = {pair.source.first.hash for pair in copy.pairs if not is_constant(pair.source.first)}
    loads = []
    for load in state_loads(rank, "module"):
        if load.step == 0 and not initial.isdisjoint(load.hashes(Role.LOADED).values()):
            loads.append(load)
    if loads and rank.steps[0].last_before(loads[0], Kind.LOAD_FILE):
        return False
    # One load makes the copy, unless `deepcopy` has made it.
    loads_that_copy = 0 if any(each.get("copied") for each in details) else 1
    return len({load.stack for load in loads}) <= loads_that_copy


def is_replaced(rank: Rank, copy: ModelCopy, last_call: Event) -> bool:
    """Return whether the program goes on with a new copy, as after `target = deepcopy(model)`."""
    declaration = declaration_of(rank, copy.copy)
    histories = model_histories(rank)
    for later in rank.of_kind(Kind.MODEL):
        history = histories.get(later.subject)
        if later.seq < last_call.seq or history is None or history.is_trained:
            continue
        if (
            copy.copy.prefix
            or not declaration
            or later.details["class"] == declaration.details["class"]
        ):
            return True
    return False


def may_run_other_layers(rank: Rank, copy: ModelCopy, calls: Sequence[ForwardEvent]) -> bool:
    """Return whether a copy's results are unlike its source's, as when it skips the last layers."""
    theirs = _calls_by_step(rank, copy.source, copy.source_changes.start)
    if not calls or not theirs:
        return False
    path = calls[0].details["module"].removeprefix(copy.copy.prefix.rstrip("."))
    widths = []
    for call in next(iter(theirs.values()))[:_CALLS_COMPARED]:
        if call.details["module"].removeprefix(copy.source.prefix.rstrip(".")) == path:
            widths += _output_widths(call)
    return bool(widths) and set(_output_widths(calls[0])).isdisjoint(widths)


def declaration_of(rank: Rank, part: ModelPart) -> ModelEvent | None:
    """Return the event that introduces a model. Its stack is that of the line that made it."""
    for declaration in rank.of_kind(Kind.MODEL):
        if declaration.subject == part.model.label:
            return declaration
    return None


def update_of(rank: Rank, model: str) -> Event | None:
    """Return the first call of an optimizer that updates a model."""
    for update in rank.updates:
        if update.outermost_step.readings_of(Role.UPDATED_WEIGHT, model):
            return update.call
    return None


def title_of(rank: Rank, part: ModelPart) -> str:
    """Return what a message calls a model or a submodule, such as `agent.target`."""
    label = part.model.label
    title = model_variables(rank).get(label, rank.shared_name(label))
    return f"{title}.{part.prefix}".rstrip(".")


def _calls_by_step(rank: Rank, part: ModelPart, since: int) -> _CallsByStep:
    calls: _CallsByStep = defaultdict(list)
    for call in rank.of_kind(Kind.FORWARD):
        if call.subject != part.model.label or call.step < since or call.inside(Kind.BACKWARD):
            continue
        if f"{call.details['module']}.".startswith(part.prefix):
            calls[call.step].append(call)
    return dict(calls)


def _get_same_inputs(ours: Sequence[ForwardEvent], theirs: Sequence[ForwardEvent]) -> bool:
    """Return whether a copy gets an input of its source's, or the same inputs in other batches."""
    our_norms = [tensor.norm for tensor in _main_inputs(ours)]
    their_norms = [tensor.norm for tensor in _main_inputs(theirs)]
    our_hashes = {tensor.hash for tensor in _main_inputs(ours)}
    if any(tensor.hash in our_hashes for tensor in _main_inputs(theirs)):
        return True
    if not our_norms or len(ours) > _REFERENCE_CALLS_PER_CALL * len(theirs):
        return False
    if _have_rows_of_one_norm(_main_inputs(ours)):
        return False
    return math.isclose(math.hypot(*our_norms), math.hypot(*their_norms), rel_tol=_NORM_ROUNDING)


def _have_rows_of_one_norm(inputs: list[RecordedTensor]) -> bool:
    """Return whether inputs are one-hot or normalised, so that any two batches have equal norms."""
    for tensor in inputs:
        shape = tensor.layout["shape"]
        if not math.isclose(tensor.norm**2, math.prod(shape[:-1]), rel_tol=100 * _NORM_ROUNDING):
            return False
    return True


def _get_like_inputs(ours: Sequence[ForwardEvent], theirs: Sequence[ForwardEvent]) -> bool:
    shapes = [tensor.layout["shape"] for tensor in _main_inputs(theirs)]
    return any(tensor.layout["shape"] in shapes for tensor in _main_inputs(ours))


def _main_inputs(calls: Sequence[ForwardEvent]) -> list[RecordedTensor]:
    """Return each call's largest input. Of inputs that are as large, the first is the data."""
    inputs = []
    for call in calls[:_CALLS_COMPARED]:
        if tensors := call.tensors(Role.INPUT).values():
            inputs.append(max(tensors, key=lambda tensor: math.prod(tensor.layout["shape"])))
    return inputs


def _output_widths(call: ForwardEvent) -> list[int]:
    """Return the last size of each output. The others may depend on the batch."""
    shapes = [tensor.layout["shape"] for tensor in call.tensors(Role.OUTPUT).values()]
    return [shape[-1] if len(shape) > 1 else 0 for shape in shapes]
