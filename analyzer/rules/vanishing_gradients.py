"""Finds weight matrices whose gradients end up tiny beside the largest gradient of their update."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, merge_across_shards, per_rank, rule
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.update_effects import effects_by_optimizer
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

# About the precision of float32.
_VANISHED_RATIO = 1e-7
# It must hold in this many last updates. An adapter that starts at zero is over it by then.
_MIN_UPDATES = 5


@rule(
    "vanishing-gradients",
    Category.NUMERICS,
    Severity.INFO,
    needs=[needs.optimizer],
    silence_needs=[needs.gradient_values],
    explained_by=["layer-gradients-zero"],
    also_reads=[Probe.CLIPPING],
)
@merge_across_shards
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """The gradient of a weight matrix stays ten million times smaller than the largest one.

    **Why it matters.** That layer does not learn. Saturated activations, a deep stack without
    residual connections, and float16 without loss scaling all do this.

    **Fix.** Check the initialisation and the normalisation between that layer and the loss.

    **Not reported.** Biases, whose gradient is zero before a normalisation, and anything that is
    gone within five updates, such as an adapter that starts at zero.
    """
    for effects in effects_by_optimizer(rank):
        updates = [effect.update for effect in effects]
        if len(updates) < _MIN_UPDATES:
            continue
        vanished = _matrices_of(updates[-1])
        for update in updates[-_MIN_UPDATES:]:
            vanished &= _vanished_in(update)
        if vanished:
            yield _fault(rank, vanished, _start_of_vanishing(updates, vanished))
            return


def _matrices_of(update: Update) -> set[TensorKey]:
    """Return the parameters whose gradient has several dimensions, and is not an empty shard."""
    matrices = set()
    for key, gradient in update.inner_steps[0].tensors(Role.APPLIED_GRADIENT).items():
        shape = gradient.layout["shape"]
        if len(shape) > 1 and 0 not in shape:
            matrices.add(key)
    return matrices


def _vanished_in(update: Update) -> set[TensorKey]:
    peaks = update.gradients("max_abs")
    floor = _VANISHED_RATIO * max(peaks.values(), default=0)
    return {key for key, peak in peaks.items() if peak < floor}


def _start_of_vanishing(updates: list[Update], vanished: set[TensorKey]) -> Update:
    """Return the update from which on all of these gradients stay vanished."""
    start = updates[-1]
    for update in reversed(updates):
        if not vanished <= _vanished_in(update):
            break
        start = update
    return start


def _fault(rank: Rank, vanished: set[TensorKey], start: Update) -> Fault:
    names = names_of(sorted(vanished))
    return Fault(
        step=start.step,
        ranks=[rank.number],
        tensors=names,
        message=f"From here on, the gradient of {some_of(names)} is less than "
        f"{_VANISHED_RATIO:g} of the largest one.",
        sites=site(rank.steps[start.step].last_before(start.call, Kind.BACKWARD)),
        remedy="Check the initialisation, activations and normalisation between this "
        "layer and the loss.",
    )
