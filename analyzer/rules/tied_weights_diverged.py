"""Finds a weight that ranks hold under different names, made equal, and then train apart."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.replicas.ties import BrokenTie, broken_ties
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.vocabulary import Kind


@rule(
    "tied-weights-diverged",
    Category.REPLICA,
    Severity.WARNING,
    needs=[needs.two_ranks, needs.optimizer, needs.collectives],
    silence_needs=[needs.collective_values, needs.update_values, needs.steps(2)],
    explained_by=[
        "gradients-differ",
        "replicas-diverged",
        "update-skipped-on-some-ranks",
        "async-collective-not-awaited",
    ],
)
def check(run: Run) -> Iterator[Fault]:
    """Ranks make a weight equal that they hold under different names, and then train it apart.

    **Why it matters.** A pipeline's embedding and output layer are meant to be one tensor. Apart,
    they make another model than the one that the checkpoint is loaded into, which keeps only one.

    ```python
    dist.broadcast(embedding.weight if is_first_stage else head.weight, src=0)
    ...  # and their gradients are never summed
    ```

    **Fix.** Sum the gradients over these ranks before each update, and clip and decay them alike.

    **Not reported.** Weights that are equal only because they were seeded alike, ranks that
    exchange nothing within a step, and weights that the program makes equal again.
    """
    ties = list(broken_ties(run))
    if ties:
        yield _report(run, min(ties, key=lambda tie: tie.step))


def _report(run: Run, tie: BrokenTie) -> Fault:
    first = tie.weights[0]
    rank = run.ranks[first.rank]
    step = rank.steps[tie.step]
    update = step.updates[-1].call if step.updates else None
    gradients = set()
    for each in tie.weights:
        for applied in run.ranks[each.rank].steps[tie.step].updates:
            gradients.add(applied.gradients("hash").get(each.key))
    remedy = "Sum their gradients over these ranks before the update, and scale them alike."
    if len(gradients - {None}) == 1:
        remedy = (
            "Their gradients are equal. Give them the same hyperparameters and optimizer state."
        )
    listed = [f"{each.key[1]} on rank {each.rank}" for each in tie.weights]
    return Fault(
        step=tie.step,
        ranks=[each.rank for each in tie.weights],
        tensors=list(dict.fromkeys(each.key[1] for each in tie.weights)),
        message=f"The program made {some_of(listed)} equal, but this update leaves them different "
        "for good.",
        sites=[
            *site(rank.event(0, first.transfer), "makes them equal"),
            *site(update, "updates them apart"),
            *site(step.last_before(update, Kind.BACKWARD) if update else None),
        ],
        remedy=remedy,
    )
