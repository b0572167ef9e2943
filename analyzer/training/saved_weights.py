"""Works out which trained parameters a rank's saves hold.

A saved tensor holds a parameter if it has the hash of one of its trained values. It is also taken
to hold it if it may be another version: an average, a cast or a gathered copy has the parameter's
name and shape, or nearly its norm. A saved tensor that nothing explains may hold anything that fits
into it, as a merged adapter or a flat buffer does. So what is left is certain not to be saved.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ranktrace._analyzer.trace.events import Event, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.update_effects import update_effects
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# Rounding to bfloat16 changes a value by at most 2**-8 of itself, and a norm by far less.
_CAST_TOLERANCE = 2**-8
# A learned scalar that is saved may have gone through `exp` in float32.
_SCALAR_TOLERANCE = 1e-5
# A saved copy of the best weights was taken at one of the last calls of `state_dict()`.
_MAX_TAKEN_STATES = 16
_WEIGHT_ROLES = (Role.WEIGHT, Role.UPDATED_WEIGHT, Role.OPTIMIZER_PARAMETER)
_BUFFER_ROLES = (Role.BUFFER, Role.UPDATED_BUFFER)


class TrainedParameter(NamedTuple):
    """A parameter that an optimizer has changed."""

    optimizer: str
    since: int  # the sequence number of the first update that changed it
    tensor: RecordedTensor  # as that update left it
    initial_hash: int | None  # None if it is in no model, and so was not read before
    may_be_clone: bool  # its model appeared after another had been trained


@dataclass
class SavedWeights:
    """What the saves of one rank hold of its trained parameters."""

    trained: dict[TensorKey, TrainedParameter]
    # For each parameter the latest save, if there is one, that has:
    exact: dict[TensorKey, Event] = field(default_factory=dict)  # a value that training gave it
    versions: dict[TensorKey, Event] = field(default_factory=dict)  # that, or another version
    initial: dict[TensorKey, Event] = field(default_factory=dict)  # its value before training
    with_state: dict[TensorKey, Event] = field(default_factory=dict)  # its optimizer state
    unexplained: list[RecordedTensor] = field(default_factory=list)
    hashes: set[int] = field(default_factory=set)  # of all saved tensors
    whole_shapes: set[tuple[int, ...]] = field(default_factory=set)  # of those that are no shards
    is_complete: bool = True  # whether every save could be read in full

    def may_hold(self, tensor: RecordedTensor) -> bool:
        """Return whether a saved tensor that nothing explains has room for this one."""
        size = _size(tensor)
        for saved in self.unexplained:
            if _size(saved) == size:
                return True
            # A vector holds a smaller tensor only if it is a flat buffer, or gathers shards.
            is_matrix = len(_shape(saved)) > 1
            if _size(saved) > size and (is_matrix or (size > 1 and _size(saved) % size == 0)):
                return True
            if _size(saved) >= sum(_size(each.tensor) for each in self.trained.values()):
                return True
        return not self.is_complete

    def may_have_gathered(self, tensor: RecordedTensor) -> bool:
        """Return whether this is a shard, and a saved tensor has the shape of all its parts."""
        return "whole_shape" in tensor.layout and tuple(_shape(tensor)) in self.whole_shapes


def saved_weights(rank: Rank) -> SavedWeights:
    """Return what a rank's saves hold, as far as the first and last save of each line show."""
    saves = _examined_saves(rank)
    if not saves:
        return SavedWeights({})
    result = SavedWeights(_trained_parameters(rank))
    known = _KnownTensors(rank, saves, result.trained)
    for save in saves:
        result.is_complete &= save.details["complete"]
        numbers = []
        for tensor in save.tensors(Role.SAVED).values():
            result.hashes.add(tensor.hash)
            if "whole_shape" not in tensor.layout:
                result.whole_shapes.add(tuple(_shape(tensor)))
            if tensor.value is not None:
                numbers.append(tensor.value)
            _attribute(tensor, save, known, result)
        for key in known.scalars_among(numbers):
            result.versions[key] = save
        if save.details["has_floats"]:  # whose values are not recorded
            result.versions |= dict.fromkeys(known.of_size(1), save)
        for value in save.hashes(Role.OPTIMIZER_STATE).values():
            result.with_state |= dict.fromkeys(known.state_owners.get(value, ()), save)
    return result


def _attribute(
    tensor: RecordedTensor, save: Event, known: "_KnownTensors", result: SavedWeights
) -> None:
    """Enter one saved tensor into `result`."""
    exact = known.trained_values.get(tensor.hash, set())
    if exact:
        result.exact |= dict.fromkeys(exact, save)
        result.versions |= dict.fromkeys(exact, save)
        return
    is_explained = tensor.hash in known.hashes
    for key in known.of_size(_size(tensor)):
        parameter = result.trained[key]
        is_namesake = _shape(tensor) == _shape(parameter.tensor) and _is_named_like(tensor, key)
        if tensor.hash == parameter.initial_hash:
            # A clone's initial values are its original's, as when a meta-learned model is adapted.
            is_own = not parameter.may_be_clone or (save.link and save.link.subject == key[0])
            if is_own and parameter.since < save.seq and (is_namesake or not _is_constant(tensor)):
                result.initial[key] = save
        elif is_namesake or known.has_norm(key, tensor.norm):
            result.versions[key] = save
            is_explained = True
    is_generator_state = tensor.layout["dtype"] == "uint8" and len(_shape(tensor)) == 1
    if not is_explained and not is_generator_state and _size(tensor) > 1:
        result.unexplained.append(tensor)


class _KnownTensors:
    """The weights, buffers and optimizer states that the trace has from around some saves."""

    def __init__(
        self, rank: Rank, saves: Sequence[Event], trained: dict[TensorKey, TrainedParameter]
    ) -> None:
        self.hashes: set[int] = set()
        self.trained_values: dict[int, set[TensorKey]] = {}
        self.state_owners: dict[int, set[TensorKey]] = {}
        self._trained = trained
        self._versions: dict[TensorKey, list[RecordedTensor]] = {}
        self._by_size: dict[int, list[TensorKey]] = {}
        for key, parameter in trained.items():
            self._by_size.setdefault(_size(parameter.tensor), []).append(key)
            if parameter.initial_hash is not None:
                self.hashes.add(parameter.initial_hash)
        steps: set[int] = set()
        for event in [*saves, *rank.of_kind(Kind.TAKE_STATE)[-_MAX_TAKEN_STATES:]]:
            steps.update((max(event.step - 1, 0), event.step))
        for step in sorted(steps):
            for event in rank.steps[step].events:
                self._add(event)

    def of_size(self, size: int) -> list[TensorKey]:
        """Return the trained parameters with this many elements."""
        return self._by_size.get(size, [])

    def has_norm(self, key: TensorKey, norm: float) -> bool:
        """Return whether a parameter had this norm, up to the rounding of a cast."""
        versions = self._versions.get(key, [])
        return any(math.isclose(each.norm, norm, rel_tol=_CAST_TOLERANCE) for each in versions)

    def scalars_among(self, numbers: Sequence[float]) -> Iterable[TensorKey]:
        """Yield the learned scalars whose value is one of these. Many are learned as logarithms."""
        candidates = [abs(number) for number in numbers]
        candidates += [abs(math.log(number)) for number in numbers if number > 0]
        for key in self.of_size(1):
            for version in self._versions.get(key, []):
                if any(
                    math.isclose(version.norm, each, rel_tol=_SCALAR_TOLERANCE)
                    for each in candidates
                ):
                    yield key

    def _add(self, event: Event) -> None:
        for role in _BUFFER_ROLES:
            self.hashes.update(event.hashes(role).values())
        for role in _WEIGHT_ROLES:
            for key, tensor in event.tensors(role).items():
                self.hashes.add(tensor.hash)
                parameter = self._trained.get(key)
                if parameter and tensor.hash != parameter.initial_hash:
                    self.trained_values.setdefault(tensor.hash, set()).add(key)
                    self._versions.setdefault(key, []).append(tensor)
        if event.kind == Kind.OPTIMIZER_STATE:
            states = event.hashes(Role.OPTIMIZER_STATE)
            for key in event.nonzero(Role.OPTIMIZER_STATE):
                self.state_owners.setdefault(states[key], set()).add(key)


def _examined_saves(rank: Rank) -> list[Event]:
    """Return all saves of the steps in which a line of the program first or last saves."""
    saves = rank.of_kind(Kind.SAVE_TENSORS)
    first_steps: dict[object, int] = {}
    last_steps: dict[object, int] = {}
    for save in saves:
        first_steps.setdefault(save.stack, save.step)
        last_steps[save.stack] = save.step
    steps = {*first_steps.values(), *last_steps.values()}
    return [save for save in saves if save.step in steps]


def _trained_parameters(rank: Rank) -> dict[TensorKey, TrainedParameter]:
    trained: dict[TensorKey, TrainedParameter] = {}
    for effect in update_effects(rank):
        if effect.with_nonzero_gradient <= trained.keys():
            continue
        new = effect.moved - trained.keys()
        if not new:
            continue
        update = effect.update
        initial: dict[TensorKey, int] = {}
        for event in between(rank.steps[update.step].events, before=update.call.last_seq):
            initial |= event.hashes(Role.WEIGHT)
        optimizer = update.inner_steps[0].subject
        later_models = between(rank.of_kind(Kind.MODEL), after=rank.updates[0].call.last_seq)
        clones = {model.subject for model in later_models}
        for key, tensor in update.outermost_step.tensors(Role.UPDATED_WEIGHT).items():
            if key in new:
                trained[key] = TrainedParameter(
                    optimizer, update.call.seq, tensor, initial.get(key), key[0] in clones
                )
    return trained


def _shape(tensor: RecordedTensor) -> list[int]:
    return list(tensor.layout.get("whole_shape", tensor.layout["shape"]))


def _size(tensor: RecordedTensor) -> int:
    return math.prod(_shape(tensor))


def _is_named_like(saved: RecordedTensor, key: TensorKey) -> bool:
    """Return whether one name ends with the other, since wrappers and containers add prefixes."""
    _, name = key
    return f".{saved.name}".endswith(f".{name}") or f".{name}".endswith(f".{saved.name}")


def _is_constant(tensor: RecordedTensor) -> bool:
    """Return whether all elements have one magnitude, so that many tensors have the same hash."""
    elements = math.prod(tensor.layout["shape"])
    return math.isclose(tensor.norm, float(tensor.fingerprint["max_abs"]) * math.sqrt(elements))
