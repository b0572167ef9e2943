import math
from collections.abc import Iterator
from itertools import takewhile

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import merge_across_shards, per_rank, rule
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.update_effects import update_effects
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

_RATIO, _UPDATES = 1e-7, 5


@rule(
    "vanishing-gradients",
    Category.NUMERICS,
    Severity.INFO,
    needs=[needs.optimizer],
    silence_needs=[needs.gradient_values],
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
    by_optimizer: dict[tuple[int, frozenset[str]], list[Update]] = {}
    for effect in update_effects(rank):
        key = (rank.steps[effect.update.step].segment, effect.update.optimizers)
        by_optimizer.setdefault(key, []).append(effect.update)
    for updates in by_optimizer.values():
        if fault := _fault(rank, updates):
            yield fault
            break


def _fault(rank: Rank, updates: list[Update]) -> Fault | None:
    """`updates` are those of one optimizer in one segment."""
    latest = updates[-_UPDATES:]
    if len(latest) < _UPDATES:
        return None
    matrices = {
        k
        for k, t in latest[-1].inner_steps[0].tensors(Role.APPLIED_GRADIENT).items()
        if len(t.layout["shape"]) > 1 and math.prod(t.layout["shape"])
    }
    if faint := matrices.intersection(*map(_faint, latest)):
        since = list(takewhile(lambda update: faint <= _faint(update), reversed(updates)))[-1]
        names = names_of(sorted(faint))
        return Fault(
            step=since.step,
            ranks=[rank.number],
            tensors=names,
            message=f"From here on, the gradient of {some_of(names)} is less than "
            f"{_RATIO:g} of the largest one.",
            sites=site(rank.steps[since.step].last_before(since.call, Kind.BACKWARD)),
            remedy="Check the initialisation, activations and normalisation between this "
            "layer and the loss.",
        )
    return None


def _faint(update: Update) -> set[TensorKey]:
    peaks = update.gradients("max_abs")
    floor = _RATIO * max(peaks.values(), default=0)
    return {key for key, peak in peaks.items() if peak < floor}
