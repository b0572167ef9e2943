"""What each update did to each parameter: whether it had a gradient, and whether it changed.

Most rules about updates start from `update_effects(rank)`.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.cuda_graphs import is_hidden_by_graph
from ranktrace._analyzer.trace.events import Event, hashes_of, keys_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.trace.updates import Update
from ranktrace._tracer.format.reading.digests import Digest, TensorKey, TensorSet
from ranktrace._tracer.format.vocabulary import Kind, Role


@dataclass(frozen=True, slots=True)
class UpdateEffect:
    """The parameters of one update, sorted by what happened to them."""

    update: Update
    held: frozenset[TensorKey]  # all parameters of the optimizer
    with_gradient: frozenset[TensorKey]  # those that have a gradient, even one of zeros
    with_nonzero_gradient: frozenset[TensorKey]  # those whose gradient is finite and not zero
    unmoved: frozenset[TensorKey]  # those with a nonzero gradient that kept their bits all the same

    @property
    def moved(self) -> frozenset[TensorKey]:
        """The parameters that had a nonzero gradient and changed."""
        return self.with_nonzero_gradient - self.unmoved

    @property
    def trained_models(self) -> set[str]:
        """The labels of the models that had a nonzero gradient."""
        return {owner for owner, _ in self.with_nonzero_gradient}


@cached
def update_effects(rank: Rank) -> list[UpdateEffect]:
    """Return the effect of each update that ran and whose tensors the trace holds, in order."""
    effects = []
    tracker = _WeightTracker()
    for step in rank.steps:
        passes = step.of_kind(Kind.FORWARD, Kind.BACKWARD)
        for update in step.updates:
            while passes and passes[0].seq < update.call.last_seq:
                tracker.note_pass(passes.pop(0))
            if effect := tracker.note_update(update):
                effects.append(effect)
        for later_pass in passes:
            tracker.note_pass(later_pass)
    return effects


@cached
def effects_by_optimizer(rank: Rank) -> list[list[UpdateEffect]]:
    """Return the effects of the updates of each optimizer, within each training segment."""
    groups: dict[tuple[int, frozenset[str]], list[UpdateEffect]] = {}
    for effect in update_effects(rank):
        update = effect.update
        groups.setdefault((rank.steps[update.step].segment, update.optimizers), []).append(effect)
    return list(groups.values())


def next_update_effect(rank: Rank, event: Event) -> UpdateEffect | None:
    """Return the effect of the first update after an event."""
    effects = update_effects(rank)
    index = bisect_right(effects, event.seq, key=lambda effect: effect.update.call.seq)
    return effects[index] if index < len(effects) else None


@cached
def trained_models_by_segment(rank: Rank) -> dict[int, set[str]]:
    """Return the labels of the models that an optimizer trains in each segment of a run."""
    distinct = set()  # most updates have the same parameters
    for effect in update_effects(rank):
        distinct.add((rank.steps[effect.update.step].segment, effect.with_nonzero_gradient))
    models: dict[int, set[str]] = {}
    for segment, keys in distinct:
        models.setdefault(segment, set()).update(owner for owner, _ in keys)
    return models


@cached
def trained_models(rank: Rank) -> set[str]:
    """Return the labels of the models that an optimizer trains at some time."""
    return set().union(*trained_models_by_segment(rank).values())


def weight_hashes_in(step: Step) -> dict[TensorKey, int]:
    """Return the hash of each weight as the step's forward and backward passes last saw it."""
    hashes: dict[TensorKey, int] = {}
    for event in step.events:
        hashes |= event.hashes(Role.WEIGHT)
    return hashes


class _WeightTracker:
    """Keeps the latest hash of each weight, to tell which weights an update left unchanged."""

    def __init__(self) -> None:
        # The latest reading comes last. Most have the tensors of the one before, and replace it.
        self._digests: dict[TensorSet, Digest] = {}
        # Most updates have equal sets of parameters, which then share one object.
        self._key_sets: dict[frozenset[TensorKey], frozenset[TensorKey]] = {}

    def note_pass(self, call: Event) -> None:
        """Note the weights that a forward or backward pass saw."""
        digests = call.digests(Role.WEIGHT)
        if not digests:
            return
        if call.inside(Kind.OPTIMIZER_STEP):
            # A closure sees trial weights, so what is known from before the update counts more.
            digests = [*digests, *self._digests.values()]
            self._digests = {}
        self._store(digests)

    def note_update(self, update: Update) -> UpdateEffect | None:
        """Note the weights after an update, and return its effect if the trace holds them."""
        updated = update.outermost_step.digests(Role.UPDATED_WEIGHT)
        effect = self._effect_of(update, updated)
        self._store(updated)
        return effect

    def _effect_of(self, update: Update, updated: Sequence[Digest]) -> UpdateEffect | None:
        held = keys_of(updated, "keys")
        if not held:
            return None
        if any(is_hidden_by_graph(step, Role.APPLIED_GRADIENT) for step in update.inner_steps):
            return None
        applied = update.applied
        nonzero = keys_of(applied, "nonzero")
        if nonfinite := keys_of(applied, "nonfinite"):
            nonzero -= nonfinite
            # A fused optimizer skips the whole update if one gradient is not finite.
            unmoved: frozenset[TensorKey] = frozenset()
        else:
            unmoved = nonzero.intersection(self._unchanged_in(updated))
        return UpdateEffect(
            update,
            held=self._shared(held),
            with_gradient=self._shared(keys_of(applied, "keys")),
            with_nonzero_gradient=self._shared(nonzero),
            unmoved=self._shared(unmoved),
        )

    def _store(self, digests: Iterable[Digest]) -> None:
        for digest in digests:
            self._digests.pop(digest.contents, None)
            self._digests[digest.contents] = digest

    def _unchanged_in(self, digests: Sequence[Digest]) -> Iterable[TensorKey]:
        """Return the weights whose hash in `digests` equals their latest known hash."""
        if self._digests and len(digests) == 1:
            latest = self._digests[next(reversed(self._digests))]
            if digests[0].contents is latest.contents:  # the usual case, compared as arrays
                is_unchanged = digests[0].hashes == latest.hashes
                return compress(latest.contents.keys, is_unchanged.tobytes())
        before = hashes_of(self._digests.values())
        return [key for key, value in hashes_of(digests).items() if value == before.get(key)]

    def _shared(self, keys: frozenset[TensorKey]) -> frozenset[TensorKey]:
        return self._key_sets.setdefault(keys, keys)
