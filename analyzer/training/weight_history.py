"""When each parameter of each model changed, and what it was when it was first and last read.

The trace sees a model's weights when the model is called, when a state is loaded into it, and at
the exit. So a change is dated by the first reading that shows it.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event, keys_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._tracer.format.reading.digests import TensorKey, TensorSet
from ranktrace._tracer.format.reading.reader import Reading
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

_NEVER = -1


class TensorHistory(NamedTuple):
    """One parameter in the course of a run."""

    first: RecordedTensor
    last: RecordedTensor
    first_change: int | None  # the step of the first reading that differs from the one before
    last_change: int | None
    is_trained: bool  # an optimizer applies its gradient, or it has one and changes

    @property
    def has_changed(self) -> bool:
        return self.first_change is not None


class ModelHistory(NamedTuple):
    """The parameters of one model, by name. It holds no event, so a worker can return it."""

    label: str
    first_step: int  # in which its weights were first read
    tensors: dict[str, TensorHistory]

    @property
    def is_trained(self) -> bool:
        return any(tensor.is_trained for tensor in self.tensors.values())


@dataclass
class _Changes:
    """The changes among the readings that have one set of tensors, as an array for each fact."""

    first: Reading
    last: Reading
    first_step: int
    first_change: np.ndarray = field(init=False)
    last_change: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self.first_change = np.full(self.first.digest.tensor_count, _NEVER)
        self.last_change = self.first_change.copy()

    def add(self, reading: Reading, step: int) -> None:
        if reading.rollup != self.last.rollup:
            changed = reading.digest.hashes != self.last.digest.hashes
            self.first_change[changed & (self.first_change == _NEVER)] = step
            self.last_change[changed] = step
        self.last = reading


@cached
def model_histories(rank: Rank) -> dict[str, ModelHistory]:
    """Return the history of each model, by label, in the order of their first readings."""
    changes: dict[TensorSet, _Changes] = {}
    for event, reading in weight_readings(rank):
        contents = reading.digest.contents
        if contents in changes:
            changes[contents].add(reading, event.step)
        else:
            changes[contents] = _Changes(reading, reading, event.step)

    applied, with_gradient = _with_gradients(rank)
    histories: dict[str, ModelHistory] = {}
    for each in changes.values():
        owner = each.first.owner
        model = histories.setdefault(owner, ModelHistory(owner, each.first_step, {}))
        last = each.last.tensors()
        for index, (name, first) in enumerate(each.first.tensors().items()):
            steps = [int(each.first_change[index]), int(each.last_change[index])]
            if earlier := model.tensors.get(name):  # it was read before, among other tensors
                if earlier.last.layout != first.layout:
                    # FSDP may leave a model unsharded. Only readings of one layout compare.
                    last[name] = earlier.last
                elif earlier.last.hash != first.hash:
                    steps.append(each.first_step)
                steps += filter(None, [earlier.first_change, earlier.last_change])
                first = earlier.first
            steps = [step for step in steps if step != _NEVER]
            key = (owner, name)
            model.tensors[name] = TensorHistory(
                first=first,
                last=last[name],
                first_change=min(steps, default=None),
                last_change=max(steps, default=None),
                is_trained=key in applied or (key in with_gradient and bool(steps)),
            )
    _add_loads(rank, histories)
    return histories


@cached
def weight_readings(rank: Rank) -> list[tuple[Event, Reading]]:
    """Return the readings of whole models' parameters that have their detail, in order."""
    readings = []
    for event in rank.events:
        if event.kind in (Kind.FORWARD, Kind.BACKWARD, Kind.EXIT):
            found = event.readings_of(Role.WEIGHT)
        elif event.kind == Kind.UNTRAINED:
            found = event.readings_of(Role.INSPECTED)
        else:
            continue
        readings += [(event, reading) for reading in found if reading.digest.tensor_count]
    return readings


def is_constant(tensor: RecordedTensor) -> bool:
    """Return whether a tensor is like a bias of zeros, which equals many others by chance."""
    largest = float(tensor.fingerprint["max_abs"])
    count = math.prod(tensor.layout["shape"])
    has_one_magnitude = math.isclose(tensor.norm, largest * math.sqrt(count), rel_tol=1e-6)
    return has_one_magnitude and (count > 1 or largest in (0, 1))


def _with_gradients(rank: Rank) -> tuple[set[TensorKey], set[TensorKey]]:
    """Return the parameters whose gradient an update applies, and those that get a gradient."""
    applied = {keys_of(update.applied, "keys") for update in rank.updates}
    computed = {
        keys_of(call.digests(Role.GRADIENT), "keys") for call in rank.of_kind(Kind.BACKWARD)
    }
    return set().union(*applied), set().union(*computed)


def _add_loads(rank: Rank, histories: dict[str, ModelHistory]) -> None:
    """Count a change that only a load shows, since the model is not called afterwards."""
    # A load can add nothing if every tensor is known to change later, as a target network's do.
    known_until = {}
    for label, history in histories.items():
        if not history.is_trained:
            known_until[label] = min(each.last_change or -1 for each in history.tensors.values())
    for load in state_loads(rank, "module"):
        if load.step <= known_until.get(load.subject, math.inf):
            continue
        model = histories[load.subject]
        path = load.details.get("module")
        for (_, own_name), value in load.hashes(Role.LOADED).items():
            name = f"{path}.{own_name}" if path else own_name
            tensor = model.tensors.get(name)
            if tensor is None or value in (tensor.first.hash, tensor.last.hash):
                continue
            model.tensors[name] = tensor._replace(
                first_change=tensor.first_change or load.step,
                last_change=max(tensor.last_change or 0, load.step),
            )
