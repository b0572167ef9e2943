from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import merge_across_shards, per_rank, rule
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.update_effects import (
    UpdateEffect,
    optimizer_declaration,
    update_effects,
)
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.vocabulary import Kind


@rule(
    "gradient-applied-twice",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer],
    silence_needs=[needs.update_values],
)
@merge_across_shards
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """One gradient is applied twice.

    **Why it matters.** The parameter moves twice as far as the learning rate says, and momentum
    counts the batch twice. Tied weights end up in a list twice when it is built module by module.

    ```python
    optimizer = SGD([p for module in model for p in module.parameters()])
    ```

    **Fix.** List each parameter once, in one optimizer, and step that once for each backward.

    **Not reported.** Wrappers around an optimizer, and optimizers with disjoint parameters.
    """
    for declaration in rank.of_kind(Kind.OPTIMIZER):
        if names := names_of(map(tuple, declaration.details["repeated"])):
            calls = (e for e in rank.of_kind(Kind.OPTIMIZER_STEP) if e.seq > declaration.seq)
            yield Fault(
                step=declaration.step,
                ranks=[rank.number],
                tensors=names,
                message=f"The optimizer lists {some_of(names)} twice, and so applies each "
                "gradient twice.",
                sites=site(declaration) + site(next(calls, None), "applies it"),
                remedy="List each parameter once. model.parameters() does so for tied weights too.",
            )
    yield from _stepped_again(rank)


def _stepped_again(rank: Rank) -> Iterator[Fault]:
    backwards = iter(rank.of_kind(Kind.BACKWARD))
    upcoming = next(backwards, None)
    spent: list[UpdateEffect] = []  # since the last backward
    for effect in update_effects(rank):
        update = effect.update
        while upcoming and upcoming.seq < update.call.last_seq:
            spent, upcoming = [], next(backwards, None)
        for earlier in spent:
            shared = sorted(earlier.with_nonzero_gradient & effect.with_nonzero_gradient)
            before, now = (
                (earlier.update.gradients("hash"), update.gradients("hash")) if shared else ({}, {})
            )
            if shared and all(before[key] == now[key] for key in shared):
                yield Fault(
                    step=earlier.update.step,
                    ranks=[rank.number],
                    tensors=names_of(shared),
                    message=f"Two updates apply the same gradient of {some_of(names_of(shared))}, "
                    "with no backward between.",
                    sites=site(update.call, "again")
                    + site(earlier.update.call, "first")
                    + site(optimizer_declaration(rank, update)),
                    remedy="Give each parameter to one optimizer, and step that once for each "
                    "backward.",
                )
                return
        spent = [*spent[-16:], effect]
