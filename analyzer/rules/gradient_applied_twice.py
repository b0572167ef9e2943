"""Finds a parameter that one optimizer lists twice, or whose gradient two updates apply."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import merge_across_shards, per_rank, rule
from ranktrace._analyzer.trace.events import OptimizerEvent, between, names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site, site_of_first
from ranktrace._analyzer.training.gradient_reuse import (
    ReappliedGradients,
    first_reapplied_gradients,
)
from ranktrace._analyzer.training.optimizers import optimizer_declaration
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
        if declaration.details["repeated"]:
            yield _listed_twice(rank, declaration)
    if reapplied := first_reapplied_gradients(rank):
        yield _stepped_twice(rank, reapplied)


def _listed_twice(rank: Rank, declaration: OptimizerEvent) -> Fault:
    names = names_of((owner, name) for owner, name in declaration.details["repeated"])
    later_steps = between(rank.of_kind(Kind.OPTIMIZER_STEP), declaration.seq)
    return Fault(
        step=declaration.step,
        ranks=[rank.number],
        tensors=names,
        message=f"The optimizer lists {some_of(names)} twice, and so applies each gradient twice.",
        sites=site(declaration) + site_of_first(later_steps, "applies it"),
        remedy="List each parameter once. model.parameters() does so for tied weights too.",
    )


def _stepped_twice(rank: Rank, reapplied: ReappliedGradients) -> Fault:
    names = names_of(reapplied.parameters)
    return Fault(
        step=reapplied.first.step,
        ranks=[rank.number],
        tensors=names,
        message=f"Two updates apply the same gradient of {some_of(names)}, with no backward "
        "between.",
        sites=site(reapplied.second.call, "again")
        + site(reapplied.first.call, "first")
        + site(optimizer_declaration(rank, reapplied.second)),
        remedy="Give each parameter to one optimizer, and step that once for each backward.",
    )
