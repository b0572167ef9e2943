from collections.abc import Iterator
from itertools import pairwise

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import merge_across_shards, per_rank, rule
from ranktrace._analyzer.trace.events import Event, hashes_of, names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step, StepEnding
from ranktrace._analyzer.training.lr_schedules import highest_rate
from ranktrace._analyzer.training.update_effects import UpdateEffect, update_effects
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role


@rule(
    "gradients-not-cleared",
    Category.UPDATE,
    Severity.ERROR,
    needs=[needs.backward],
    silence_needs=[needs.gradient_values],
)
@merge_across_shards
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A backward pass adds to a gradient that an update has already applied.

    **Why it matters.** Every update then applies the sum of all gradients so far. The loss often
    falls at first, and training then becomes unstable. It is `info` where the leftover comes
    from a backward that fed another optimizer, as a generator's does in its critic.

    ```python
    loss.backward()
    optimizer.step()  # and no zero_grad()
    ```

    **Fix.** Call `optimizer.zero_grad()` once for each update.

    **Not reported.** Gradients that are cleared in any other way, since values decide and not
    calls, an optimizer that accumulates by itself, and a GAN's spill that is cleared before it is
    used.
    """
    if fault := _first_stale_update(rank) or _first_by_hand(rank) or _first_spill(rank):
        yield fault


def _first_stale_update(rank: Rank) -> Fault | None:
    applied: dict[TensorKey, int] = {}  # hashes, of gradients that no backward has seen since
    stale: dict[TensorKey, Event] = {}  # with the backward that added to an applied one
    spent: list[UpdateEffect] = []  # whose gradients are not yet in `applied`
    by_call = {
        effect.update.call: effect for effect in update_effects(rank) if not _only_waits(effect)
    }
    was_zeroed = False
    for event in sorted(
        rank.of_kind(Kind.BACKWARD) + rank.of_kind(Kind.ZERO_GRAD) + list(by_call),
        key=lambda e: e.last_seq,
    ):
        if event.kind == Kind.ZERO_GRAD:
            was_zeroed = True
        elif effect := by_call.get(event):
            if keys := [key for key in stale if key in effect.with_nonzero_gradient]:
                return _fault(rank, keys, stale[keys[0]], event)
            spent.append(effect)
            was_zeroed = False
        elif not (carried := event.nonzero(Role.CARRIED_GRADIENT)):
            applied, stale, spent = {}, {}, []
        else:
            for each in spent:
                applied |= {
                    k: h
                    for k, h in hashes_of(each.update.applied).items()
                    if k in each.with_nonzero_gradient
                }
            hashes, spent = event.hashes(Role.CARRIED_GRADIENT), []
            after = event.hashes(Role.GRADIENT)
            # Some optimizers change a gradient as they apply it.
            kept = [
                k for k in applied if k in carried and (hashes[k] == applied[k] or not was_zeroed)
            ]
            stale = {key: first for key, first in stale.items() if key in carried}
            stale |= {key: event for key in kept if after.get(key, hashes[key]) != hashes[key]}
            applied = {key: hashes[key] for key in kept if key not in stale}
    return None


def _only_waits(effect: UpdateEffect) -> bool:
    return (
        bool(effect.with_nonzero_gradient)
        and effect.unmoved == effect.with_nonzero_gradient
        and highest_rate(effect.update) > 0
    )


def _first_by_hand(rank: Rank) -> Fault | None:
    for step, following in pairwise(rank.steps):
        if step.ending == following.ending == StepEnding.BY_HAND:
            for last, first in zip(
                step.of_kind(Kind.BACKWARD)[-1:], following.of_kind(Kind.BACKWARD), strict=False
            ):
                if kept := _added_to(last, first):
                    before, after = _weights(step), _weights(following)
                    if keys := [k for k in kept if k in after and before.get(k) != after[k]]:
                        return _fault(rank, keys, first, None)
    return None


def _first_spill(rank: Rank) -> Fault | None:
    """A backward feeds one optimizer, and what it leaves behind goes into another's update."""
    spills = []
    for earlier, effect in pairwise(update_effects(rank)):
        other, update = earlier.update.call, effect.update.call
        spiller = rank.steps[other.step].last_before(other, Kind.BACKWARD)
        own = rank.steps[update.step].between(other, update, Kind.BACKWARD)
        if spiller and own and spiller.stack != own[0].stack:
            kept = effect.with_nonzero_gradient - earlier.held
            kept = kept.intersection(*(each.nonzero(Role.CARRIED_GRADIENT) for each in own))
            if keys := [key for key in _added_to(spiller, own[0]) if key in kept]:
                spills.append((keys, spiller, own[0], update))
    if len(spills) < 2:
        return None
    keys, spiller, backward, update = spills[0]
    return Fault(
        step=update.step,
        ranks=[rank.number],
        tensors=names_of(keys),
        message=f"This backward adds to the gradients of {some_of(names_of(keys))} that a "
        "backward for another optimizer left behind.",
        sites=site(backward) + site(spiller, "leaves them") + site(update, "applies both"),
        remedy="Call zero_grad() on their optimizer just before this backward.",
        severity=Severity.INFO,
    )


def _added_to(earlier: Event, later: Event) -> list[TensorKey]:
    """The gradients that one backward left, and to which a later one added."""
    carried = later.nonzero(Role.CARRIED_GRADIENT)
    if not carried:
        return []
    left, after = (backward.hashes(Role.GRADIENT) for backward in (earlier, later))
    found = later.hashes(Role.CARRIED_GRADIENT)
    return [k for k, h in found.items() if k in carried and left.get(k) == h != after.get(k, h)]


def _weights(step: Step) -> dict[TensorKey, int]:
    return {k: h for event in step.events for k, h in event.hashes(Role.WEIGHT).items()}


def _fault(rank: Rank, keys: list[TensorKey], backward: Event, update: Event | None) -> Fault:
    remedy = f"Call zero_grad() on their {'optimizer' if update else 'model'} after each update."
    if update and (clearing := rank.steps[backward.step].last_before(backward, Kind.ZERO_GRAD)):
        remedy = (
            f"The zero_grad() of {clearing.subject} before this backward does not reach them. Call "
            "it on the optimizer that holds them."
        )
    return Fault(
        step=(update or backward).step,
        ranks=[rank.number],
        tensors=names_of(keys),
        message=f"This backward adds to the gradients of {some_of(names_of(keys))} that the last "
        "update has already applied.",
        sites=site(backward) + site(update, "applies them again"),
        remedy=remedy,
    )
