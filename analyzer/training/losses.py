"""The loss of an update: the sum over the backward passes whose gradients it applies."""

from collections.abc import Iterator, Sequence

from ranktrace._analyzer.trace.event_lookup import EventLookup
from ranktrace._analyzer.trace.events import Event, keys_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.skipped_steps import applies_extra_gradients
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.loss_scaling import unscaled_loss
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role


def summed_loss(rank: Rank, backwards: Sequence[Event]) -> float | None:
    """Without the loss scale. None if one of them was not given a scalar."""
    if not backwards:
        return None
    total = 0.0
    for backward in backwards:
        loss = unscaled_loss(rank.steps[backward.step], backward)
        if loss is None:
            return None
        total += loss
    last = backwards[-1]
    for call in rank.steps[last.step].of_kind(Kind.FRAMEWORK_BACKWARD):
        if call.seq > last.seq and call.details.get("divisor"):  # a pipeline takes the mean
            return total / float(call.details["divisor"])
    return total


def applied_backwards(rank: Rank, step: Step, updates: Sequence[Update]) -> list[Event]:
    """In order. `updates` count as one; with none, those whose gradients the step leaves behind."""
    candidates = _since_previous_update(step, updates)
    if not candidates:
        return []
    is_alone = len(candidates) == 1 and len(updates) == len(step.updates)
    if is_alone and not candidates[0].nonzero(Role.CARRIED_GRADIENT):
        return candidates

    applied = [digest for update in updates for digest in update.applied]
    keys = keys_of(applied if updates else candidates[-1].digests(Role.GRADIENT), "keys")
    optimizers = _optimizers(updates)
    # A backward shows the `.grad` of models' parameters. Other tensors are named after their
    # optimizer, and sharding frameworks accumulate somewhere else.
    is_hidden = (
        all(owner in optimizers for owner, _ in keys)
        or any(digest.contents.has_shards for digest in applied)
        or any(call.details.get("keeps_gradients") for call in candidates[-1].ancestors())
    )
    if is_hidden:
        return _by_order_of_calls(step, updates, candidates, keys)

    kept = _not_cleared(rank, candidates, optimizers, keys)
    were_cleared = kept[0].seq > candidates[0].seq
    if (
        were_cleared
        and updates
        and applies_extra_gradients(updates[0], candidates[-1], EventLookup(step.events))
    ):
        kept = candidates  # the program kept them aside and combined them, as PCGrad does
    changes = {backward: _changed_gradients(backward) for backward in kept}
    own = [backward for backward in kept if changes[backward] & keys]
    # One that changed nothing had a zero gradient, or was for a tensor outside the models.
    unseen = [backward for backward in kept if not changes[backward]]
    if own and not _holds_other_tensors(updates):
        lines = {backward.stack for backward in own}  # an attack on the input has its own line
        unseen = [backward for backward in unseen if backward.stack in lines]
        if unseen and _holds_other_tensors(step.updates):
            unseen = []
    return sorted(own + unseen, key=lambda backward: backward.seq)


def _holds_other_tensors(updates: Sequence[Update]) -> bool:
    """Whether they train a tensor that belongs to no model, such as a temperature."""
    optimizers = _optimizers(updates)
    applied = [digest for update in updates for digest in update.applied]
    return any(owner in optimizers for owner, _ in keys_of(applied, "keys"))


def _optimizers(updates: Sequence[Update]) -> set[str]:
    return {name for update in updates for name in update.optimizers}


def _since_previous_update(step: Step, updates: Sequence[Update]) -> list[Event]:
    backwards = step.of_kind(Kind.BACKWARD)
    if not updates:
        return backwards
    optimizers, start = _optimizers(updates), -1
    for other in step.updates:
        if other.call.seq < updates[0].call.seq and other.optimizers & optimizers:
            start = other.call.last_seq
    return [each for each in backwards if start < each.seq < updates[-1].call.last_seq]


def _not_cleared(
    rank: Rank, candidates: list[Event], optimizers: set[str], keys: frozenset[TensorKey]
) -> list[Event]:
    """The backward passes since these gradients were last cleared."""
    kept = [candidates[-1]]
    for earlier in reversed(candidates[:-1]):
        carried = kept[-1].nonzero(Role.CARRIED_GRADIENT)
        if earlier.nonzero(Role.GRADIENT) & keys and not carried & keys:
            return kept[::-1]
        kept.append(earlier)
    earlier_steps = _in_steps_before(rank, candidates[0].step, optimizers)
    while optimizers and kept[-1].nonzero(Role.CARRIED_GRADIENT) & keys:
        if (backward := next(earlier_steps, None)) is None:
            break
        kept.append(backward)
    return kept[::-1]


def _in_steps_before(rank: Rank, number: int, optimizers: set[str]) -> Iterator[Event]:
    """Latest first. One optimizer may accumulate over several updates of another."""
    segment = rank.steps[number].segment
    for earlier in range(number - 1, -1, -1):
        step = rank.steps[earlier]
        if step.segment != segment or _optimizers(step.updates) & optimizers:
            return
        yield from reversed(step.of_kind(Kind.BACKWARD))


def _by_order_of_calls(
    step: Step, updates: Sequence[Update], candidates: list[Event], keys: frozenset[TensorKey]
) -> list[Event]:
    """Those since the last `zero_grad` or update, less those that served other parameters."""
    optimizers = _optimizers(updates)
    starts = [call.seq for call in step.of_kind(Kind.ZERO_GRAD) if call.subject in optimizers]
    starts += [update.call.last_seq for update in step.updates]
    start = max((seq for seq in starts if seq < candidates[-1].seq), default=-1)
    recent = [backward for backward in candidates if backward.seq > start]
    found = []
    for backward in recent:
        changed = _changed_gradients(backward)
        if not changed or changed & keys:
            found.append(backward)
    return found or recent


def _changed_gradients(backward: Event) -> set[TensorKey]:
    before = backward.hashes(Role.CARRIED_GRADIENT)
    return {key for key, now in backward.hashes(Role.GRADIENT).items() if before.get(key) != now}
