"""The life of a checkpoint: taken with `state_dict()`, saved, loaded, and restored into an object.

The trace has one event for each of these calls. This file connects them: a `WeightLoad` knows the
file that it came from, the update after which its weights were saved, and the optimizer that goes
on with them. The checkpoint rules use it, and other rules ask whether a run was resumed.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import (
    CheckpointFileEvent,
    Event,
    ForwardEvent,
    LoadStateEvent,
    OptimizerEvent,
    between,
)
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.forward_passes import forward_passes_in
from ranktrace._analyzer.training.optimizers import optimizer_declaration
from ranktrace._analyzer.training.update_effects import (
    UpdateEffect,
    next_update_effect,
    update_effects,
)
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role


def state_loads(
    rank: Rank, of: str, after: float = -1, before: float = math.inf
) -> list[LoadStateEvent]:
    """Return the `load_state_dict()` calls of one kind of object between two sequence numbers.

    `of` is `module`, `optimizer`, `scheduler` or `scaler`.
    """
    loads = between(rank.of_kind(Kind.LOAD_STATE), after, before)
    return [load for load in loads if load.details["of"] == of]


def is_empty_optimizer_load(load: LoadStateEvent) -> bool:
    """Return whether a load gives an optimizer no state. Frameworks do that to move it."""
    return load.details.get("updates") == 0


def has_stateful_optimizer(update: Update) -> bool:
    """Return whether an update's optimizer keeps state that a checkpoint must hold."""
    for group in update.hyperparameters:
        if group.get("betas") or group.get("momentum") or "eps" in group:
            return True
    return False


def restarts_between(rank: Rank, after: int, before: int) -> bool:
    """Return whether training was resumed, or begun anew, between two sequence numbers."""
    if between(rank.of_kind(Kind.LOAD_STATE), after, before):
        return True
    return bool(between(rank.of_kind(Kind.OPTIMIZER), after, before))


def saves_optimizer_after(rank: Rank, event: Event) -> bool:
    """Return whether an optimizer is saved after an event, so that the run can be resumed."""
    saves = between(rank.of_kind(Kind.SAVE_FILE), event.seq)
    return any(save.details.get("optimizer_state") or save.details.get("rates") for save in saves)


@dataclass(frozen=True, slots=True)
class WeightLoad:
    """One `load_state_dict()` of a module: what it restored, from where, and what came next."""

    rank: Rank
    event: LoadStateEvent

    @property
    def given_count(self) -> int:
        """The number of keys in the state that was passed."""
        return self.event.details["given"]

    @property
    def missing(self) -> list[str]:
        """The module's keys that the state lacks."""
        return self.event.details["missing"]

    @property
    def unexpected(self) -> list[str]:
        """The state's keys that the module lacks."""
        return self.event.details["unexpected"]

    @property
    def unexpected_shapes(self) -> dict[str, list[int] | None]:
        """The shape of each unexpected key's value, which is None if that is no plain tensor."""
        shapes = self.event.details.get("unexpected_shapes", ())
        return dict(zip(self.unexpected, shapes, strict=False))

    @property
    def weight_hashes(self) -> set[int]:
        """The hashes of all parameters of the module after the load, be they restored or not."""
        return set(self.event.column(Role.LOADED, "hash").values())

    @property
    def restored(self) -> dict[str, int]:
        """The hash of each parameter that the load set, by name."""
        hashes = self.event.column(Role.LOADED, "hash")
        missing = set(self.missing)
        return {name: value for (_, name), value in hashes.items() if name not in missing}

    @property
    def file(self) -> CheckpointFileEvent | None:
        """The last `torch.load()` before the load in its step, which likely read its state."""
        return self.rank.steps[self.event.step].last_before(self.event, Kind.LOAD_FILE)

    @property
    def saved_after(self) -> UpdateEffect | None:
        """The update of this run after which the weights were saved. None for others' weights."""
        return self.saved_by(self.rank)

    def saved_by(self, rank: Rank) -> UpdateEffect | None:
        """Return the update after which this rank, or one of an earlier attempt, saved them."""
        saved = _updates_before_saves(rank)
        hashes = self.event.hashes(Role.LOADED).values()
        sources = [saved[value] for value in hashes if value in saved]
        if rank is self.rank:
            sources = [effect for effect in sources if effect.update.call.seq < self.event.seq]
        return max(sources, key=lambda effect: effect.update.call.seq, default=None)

    @property
    def next_update(self) -> UpdateEffect | None:
        """The first update after the load."""
        return next_update_effect(self.rank, self.event)

    @property
    def new_optimizer(self) -> OptimizerEvent | None:
        """The declaration of the next update's optimizer, if that had not stepped before."""
        effect = self.next_update
        return self.new_optimizer_of(effect.update) if effect else None

    def new_optimizer_of(self, update: Update) -> OptimizerEvent | None:
        """Return the declaration of an update's optimizer, if it first stepped after the load."""
        optimizer = optimizer_declaration(self.rank, update)
        if optimizer is None or optimizer.seq < self.event.seq:
            return None
        return optimizer

    @property
    def continues_partial_load(self) -> bool:
        """Whether an earlier load into this module left keys missing, as each shard's load does."""
        return bool(self.event.details.get("follows"))

    @property
    def is_followed_up(self) -> bool:
        """Whether another load into the same module comes later in the step."""
        number = self.event.details.get("number")
        end_of_step = self.rank.steps[self.event.step].events[-1].seq + 1
        for later in state_loads(self.rank, "module", self.event.seq, end_of_step):
            # Without `follows` the trace cannot tell, and any later load counts.
            if "follows" not in later.details or number in later.details["follows"]:
                return True
        return False

    @property
    def use_without_training(self) -> ForwardEvent | None:
        """The next forward pass of the whole loaded model, if no update follows the load."""
        if self.next_update:
            return None
        loaded = self.weight_hashes
        for forward in forward_passes_in(self.rank.steps[self.event.step]):
            if forward.event.seq < self.event.seq or forward.module_path:
                continue
            if set(forward.event.column(Role.WEIGHT, "hash").values()) == loaded:
                return forward.event
        return None

    def covers(self, update: Update) -> bool:
        """Return whether an update's optimizer holds only weights as this load left them."""
        loaded = self.weight_hashes
        before_update: dict[TensorKey, int] = {}
        events = self.rank.steps[update.step].events
        for event in between(events, self.event.seq, update.call.last_seq):
            before_update |= event.column(Role.WEIGHT, "hash")
        held = update.weights("hash")
        return bool(held) and all(before_update.get(key) in loaded for key in held)


def weight_loads(rank: Rank) -> list[WeightLoad]:
    """Return all loads into modules, in order."""
    return [WeightLoad(rank, event) for event in state_loads(rank, "module")]


@cached
def _updates_before_saves(rank: Rank) -> dict[int, UpdateEffect]:
    """Return the updates next to which a state was taken or saved, by each moved weight's hash."""
    steps: set[int] = set()
    for save in [*rank.of_kind(Kind.TAKE_STATE), *rank.of_kind(Kind.SAVE_FILE)]:
        steps.update((save.step - 1, save.step))
    by_hash: dict[int, UpdateEffect] = {}
    for effect in update_effects(rank):
        if effect.update.step not in steps:
            continue
        moved = effect.moved
        for key, value in effect.update.weights("hash").items():
            if key in moved:
                by_hash.setdefault(value, effect)
    return by_hash


class LiveStateUse(NamedTuple):
    """A state that shares its memory with a model's weights is loaded back, or saved to a file."""

    taken: Event  # the call of `state_dict()`
    use: Event  # the load or the save

    @property
    def is_load(self) -> bool:
        return self.use.kind == Kind.LOAD_STATE

    def updates_between(self, rank: Rank) -> list[UpdateEffect]:
        """Return the updates that changed the model after its state was taken, until this use."""
        first = next_update_effect(rank, self.taken)
        if first is None or first.update.call.seq > self.use.seq:
            return []
        model = self.use.subject or self.taken.subject
        updates = []
        for effect in update_effects(rank):
            is_between = self.taken.seq < effect.update.call.seq < self.use.seq
            if is_between and any(owner == model for owner, _ in effect.moved):
                updates.append(effect)
        return updates


def live_state_uses(rank: Rank) -> Iterator[LiveStateUse]:
    """Yield the loads and saves of a state that is no copy, but a model's own tensors.

    A program may save one live state again and again on purpose. So a save counts only if it is
    the only one of a state that was taken during training.
    """
    times_saved = Counter(save.link for save in rank.of_kind(Kind.SAVE_FILE))
    # A state that was rebuilt, as by a comprehension, has no link to the call that took it.
    last_taken: dict[str, Event] = {}
    for event in rank.events:
        if event.kind == Kind.TAKE_STATE:
            if event not in times_saved or event.subject not in last_taken:
                last_taken[event.subject] = event
        elif event.kind == Kind.LOAD_STATE and _loads_own_tensors(event):
            # A model has no label until it is first called.
            taken = event.link or last_taken.get(event.subject) or last_taken.get("")
            if taken:
                yield LiveStateUse(taken, event)
        elif event.kind == Kind.SAVE_FILE and _saves_live_tensors(event):
            taken = event.link
            if taken and taken.step > 0 and times_saved[taken] == 1:
                yield LiveStateUse(taken, event)


def _loads_own_tensors(load: LoadStateEvent) -> bool:
    """Return whether every parameter of a module is loaded from itself."""
    aliased = load.details.get("aliased", 0)
    return aliased > 0 and 0 < len(load.column(Role.LOADED, "hash")) <= aliased


def _saves_live_tensors(save: CheckpointFileEvent) -> bool:
    return bool(save.details.get("aliased"))
