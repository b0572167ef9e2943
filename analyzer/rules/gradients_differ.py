from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.ddp.backward_passes import wraps_of
from ranktrace._analyzer.distributed.ddp.unsynchronised import (
    UnsyncedCause,
    left_backward_equal,
    unsynced_gradients,
)
from ranktrace._analyzer.distributed.replicas.drift import replica_drifts
from ranktrace._analyzer.distributed.unequal_gradients import explain_under_ddp, explain_without_ddp
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, site
from ranktrace._analyzer.words import percent, some_of
from ranktrace._tracer.format.vocabulary import Kind


@rule(
    "gradients-differ",
    Category.REPLICA,
    Severity.ERROR,
    needs=[needs.two_replicas],
    explained_by=[
        "async-collective-not-awaited",
        "collective-wrong-result",
        "update-skipped-on-some-ranks",
        "hyperparameters-differ",
        "replicas-diverged",
    ],
)
def check(run: Run) -> Iterator[Fault]:
    """Replicas apply different gradients, for a reason that no other rule names.

    **Why it matters.** Data and tensor parallelism never compare weights. They rely on every
    replica applying the same gradient, so one unequal update parts the replicas for good.

    ```python
    loss.backward()
    for parameter in model.parameters():
        parameter.grad /= tokens_on_this_rank
    optimizer.step()
    ```

    **Fix.** Between backward and update, use only values that all ranks share. Otherwise the
    finding names what the trace shows: no reduction, one of a copy, too late or over too few ranks;
    or under DDP an unused parameter, a second backward, or a model converted after the wrap.

    **Not reported.** Earlier micro-batches, communication hooks, and optimizers that reduce the
    gradients themselves.
    """
    yield from _without_ddp(run)
    for found in unsynced_gradients(run, UnsyncedCause.CHANGED_AFTERWARDS, UnsyncedCause.OTHER):
        names, backward = some_of(found.tensors), found.culprit.backward
        update = found.point.by_rank[found.rank.number].event
        if found.cause is UnsyncedCause.CHANGED_AFTERWARDS:
            message = f"Backward averaged the gradients of {names}, but they differ at the update."
            remedy = (
                "Between these two lines, change gradients only by values that all ranks share."
            )
            clips = found.rank.steps[update.step].between(backward, update, Kind.CLIP)
            sites = [
                *site(next(iter(clips), None), "clips them"),
                *site(update, "they differ here"),
                *site(backward, "they were equal here"),
            ]
        else:
            message, remedy, sites = explain_under_ddp(found.rank, found.culprit, found.tensors)
            sites += site(backward) + site(found.culprit.wrap, "the wrapper")
        yield Fault(
            step=found.step,
            ranks=found.ranks,
            blame=found.point.minority(),
            tensors=found.tensors,
            message=message,
            sites=sites,
            consequence=found.consequence,
            remedy=remedy,
        )


def _without_ddp(run: Run) -> Iterator[Fault]:
    """Replicas that another framework or the program declares, or that the trace implies."""
    for drift in replica_drifts(run):
        point = next(iter(drift.unexplained), None)
        if point is None or point.is_of_weights:
            continue
        rank, update, reading = point.first
        if wraps_of(rank, reading.owner):
            continue
        names, step = list(point.difference.tensors), rank.steps[update.step]
        if left_backward_equal(names[0], point):
            message = (
                f"The gradients of {some_of(names)} are equal after backward, but differ at the "
                "update."
            )
            remedy = "Between backward and the update, treat them in the same way on every replica."
            sites: list[Site] = []
        else:
            message, remedy, sites = explain_without_ddp(point, names)
        weights = drift.latest_weights
        yield Fault(
            step=point.step,
            ranks=list(point.by_rank),
            blame=point.minority(),
            tensors=names,
            message=message,
            sites=sites
            + site(step.last_before(update, Kind.CLIP))
            + site(update)
            + site(step.last_before(update, Kind.BACKWARD)),
            consequence=f"As a result the weights end {percent(weights.difference.distance)} apart."
            if weights
            else "",
            remedy=remedy,
            severity=None if drift.replicas.inferred is None else Severity.WARNING,
        )
