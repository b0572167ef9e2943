"""Works out which backward passes made the gradients that an update applies.

With one optimizer these are simply the step's backward passes. With several, as in a GAN, each pass
is assigned by the gradients that it changed. An update's loss is the sum over these passes.
"""

from collections.abc import Iterator, Sequence

from ranktrace._analyzer.trace.event_lookup import EventLookup
from ranktrace._analyzer.trace.events import BackwardEvent, Event, is_kind, keys_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.skipped_steps import applies_extra_gradients
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.trace.updates import Update
from ranktrace._tracer.format.reading.digests import Digest, TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role


def applied_backwards(rank: Rank, step: Step, updates: Sequence[Update]) -> list[Event]:
    """Return the backward passes whose gradients `updates` apply together, in order.

    With no updates, return the passes whose gradients the step leaves behind.
    """
    candidates = _since_previous_update(step, updates)
    if not candidates:
        return []
    is_only_choice = len(candidates) == 1 and len(updates) == len(step.updates)
    if is_only_choice and not candidates[0].nonzero(Role.CARRIED_GRADIENT):
        return candidates

    last = candidates[-1]
    gradients = applied_digests(updates) if updates else last.digests(Role.GRADIENT)
    keys = keys_of(gradients, "keys")
    if _accumulates_out_of_sight(updates, last, keys):
        return _by_order_of_calls(step, updates, candidates, keys)

    kept = _since_last_cleared(rank, candidates, optimizers_of(updates), keys)
    were_cleared = kept[0].seq > candidates[0].seq
    if were_cleared and updates:
        lookup = EventLookup(step.events)
        if applies_extra_gradients(updates[0], last, lookup):
            kept = candidates  # the program kept them aside and combined them, as PCGrad does
    return _that_contributed(step, updates, kept, keys)


def applied_digests(updates: Sequence[Update]) -> list[Digest]:
    """Return the digests of the gradients that some updates apply."""
    digests = []
    for update in updates:
        digests += update.applied
    return digests


def optimizers_of(updates: Sequence[Update]) -> set[str]:
    """Return the labels of some updates' optimizers, and of their wrappers."""
    labels: set[str] = set()
    for update in updates:
        labels |= update.optimizers
    return labels


def _since_previous_update(step: Step, updates: Sequence[Update]) -> list[Event]:
    """Return the step's backward passes since the same optimizers last stepped."""
    backwards = step.of_kind(Kind.BACKWARD)
    if not updates:
        return backwards
    optimizers = optimizers_of(updates)
    start = -1
    for other in step.updates:
        if other.call.seq < updates[0].call.seq and other.optimizers & optimizers:
            start = other.call.last_seq
    end = updates[-1].call.last_seq
    return [backward for backward in backwards if start < backward.seq < end]


def _accumulates_out_of_sight(
    updates: Sequence[Update], backward: BackwardEvent, keys: frozenset[TensorKey]
) -> bool:
    """Return whether the gradients add up somewhere that a backward pass does not show.

    A backward shows the `.grad` of models' parameters. A tensor outside the models is named after
    its optimizer, and sharding frameworks accumulate in buffers of their own.
    """
    optimizers = optimizers_of(updates)
    return (
        all(owner in optimizers for owner, _ in keys)
        or any(digest.contents.has_shards for digest in applied_digests(updates))
        or any(map(_keeps_gradients_elsewhere, backward.ancestors()))
    )


def _keeps_gradients_elsewhere(call: Event) -> bool:
    return is_kind(call, Kind.FRAMEWORK_BACKWARD) and bool(call.details.get("keeps_gradients"))


def _by_order_of_calls(
    step: Step,
    updates: Sequence[Update],
    candidates: list[BackwardEvent],
    keys: frozenset[TensorKey],
) -> list[Event]:
    """Return the passes since the last `zero_grad()` or update, less those for other parameters."""
    optimizers = optimizers_of(updates)
    starts = [call.seq for call in step.of_kind(Kind.ZERO_GRAD) if call.subject in optimizers]
    starts += [update.call.last_seq for update in step.updates]
    start = max((seq for seq in starts if seq < candidates[-1].seq), default=-1)
    recent = [backward for backward in candidates if backward.seq > start]
    if updates and all(update.skipped for update in updates):
        return recent  # a skipped update does not show which parameters it has
    own = []
    for backward in recent:
        changed = _changed_gradients(backward)
        if not changed or changed & keys:
            own.append(backward)
    return own or recent


def _since_last_cleared(
    rank: Rank, candidates: list[BackwardEvent], optimizers: set[str], keys: frozenset[TensorKey]
) -> list[Event]:
    """Return the backward passes since the gradients in `keys` were last cleared."""
    latest_first = [candidates[-1]]
    for earlier in reversed(candidates[:-1]):
        if earlier.nonzero(Role.GRADIENT) & keys and not _carries(latest_first[-1], keys):
            return latest_first[::-1]
        latest_first.append(earlier)
    if optimizers and _carries(latest_first[-1], keys):
        for earlier in _in_earlier_steps(rank, candidates[0].step, optimizers):
            latest_first.append(earlier)
            if not _carries(earlier, keys):
                break
    return latest_first[::-1]


def _carries(backward: BackwardEvent, keys: frozenset[TensorKey]) -> bool:
    """Return whether one of these gradients was already there when a backward pass began."""
    return not backward.nonzero(Role.CARRIED_GRADIENT).isdisjoint(keys)


def _in_earlier_steps(rank: Rank, step_number: int, optimizers: set[str]) -> Iterator[Event]:
    """Yield the backward passes of earlier steps, latest first, back to these optimizers' last.

    One optimizer may accumulate over several updates of another.
    """
    segment = rank.steps[step_number].segment
    for number in reversed(range(step_number)):
        step = rank.steps[number]
        if step.segment != segment or optimizers_of(step.updates) & optimizers:
            return
        yield from reversed(step.of_kind(Kind.BACKWARD))


def _that_contributed(
    step: Step,
    updates: Sequence[Update],
    backwards: list[BackwardEvent],
    keys: frozenset[TensorKey],
) -> list[Event]:
    """Return the backward passes that changed the gradients in `keys`, or that may have."""
    changed = {backward: _changed_gradients(backward) for backward in backwards}
    own = [backward for backward in backwards if changed[backward] & keys]
    # A pass that changed nothing had a zero gradient, or was for a tensor outside the models.
    silent = [backward for backward in backwards if not changed[backward]]
    if own and not _trains_tensor_outside_models(updates):
        own_lines = {backward.stack for backward in own}  # an attack on the input has another line
        silent = [backward for backward in silent if backward.stack in own_lines]
        if silent and _trains_tensor_outside_models(step.updates):
            silent = []
    return sorted(own + silent, key=lambda backward: backward.seq)


def _trains_tensor_outside_models(updates: Sequence[Update]) -> bool:
    """Return whether some updates train a tensor that is in no model, such as a temperature."""
    optimizers = optimizers_of(updates)
    return any(owner in optimizers for owner, _ in keys_of(applied_digests(updates), "keys"))


def _changed_gradients(backward: BackwardEvent) -> set[TensorKey]:
    before = backward.hashes(Role.CARRIED_GRADIENT)
    return {key for key, now in backward.hashes(Role.GRADIENT).items() if before.get(key) != now}
