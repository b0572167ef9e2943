"""Finds shards of a model that differ, and yet get one averaged gradient."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.replicas.unequal_weights import (
    first_averaging_of_unequal_weights,
)
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site, site_and_caller
from ranktrace._analyzer.words import some_of, span_of_ranks


@rule(
    "gradients-averaged-across-models",
    Category.SYNC,
    Severity.ERROR,
    needs=[needs.two_ranks, needs.optimizer],
    explained_by=[
        "replicas-diverged",
        "hyperparameters-differ",
        "update-skipped-on-some-ranks",
        "gradients-differ",
        "async-collective-not-awaited",
    ],
)
def check(run: Run) -> Iterator[Fault]:
    """Gradients are averaged among ranks that hold different parts of a model.

    **Why it matters.** A gradient belongs to the weights that it was computed at. Over the wrong
    group, the gradients of different shards are blended and all shards get the same update.

    ```python
    dist.all_reduce(parameter.grad)  # over the whole world, tensor-parallel peers included
    ```

    **Fix.** Reduce over the data-parallel group.

    **Not reported.** All-reduces of activations, reduce-scatters, and whole models that should be
    equal, which `replicas-diverged` covers.
    """
    unequal = first_averaging_of_unequal_weights(run)
    if unequal is None or not unequal.is_of_shards:
        return
    names = list(unequal.hashes)
    update = unequal.step.updates[0]
    yield Fault(
        step=unequal.step.number,
        ranks=list(unequal.steps),
        tensors=names,
        message=f"The gradients of {some_of(names)} are averaged over "
        f"{span_of_ranks(unequal.steps)}, whose weights for them differ.",
        sites=site_and_caller(unequal.reduction) + site(update.call, "applies them"),
        remedy="Reduce over the ranks that hold the same weights. If these should, "
        "broadcast the initial weights.",
    )
