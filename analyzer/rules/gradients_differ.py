"""Reports unequal gradients of replicas that no more specific rule explains."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.ddp.backward_passes import wraps_of
from ranktrace._analyzer.distributed.ddp.unsynchronised import (
    UnsyncedCause,
    UnsyncedGradients,
    left_backward_equal,
    unsynced_gradients,
)
from ranktrace._analyzer.distributed.replicas.drift import ReplicaDrift, replica_drifts
from ranktrace._analyzer.distributed.unequal_gradients import (
    GradientExplanation,
    explain_partial_averaging,
    explain_under_ddp,
    explain_without_ddp,
)
from ranktrace._analyzer.distributed.unreduced_shards import first_unreduced_step
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site, site_of_first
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
    Under Megatron's distributed optimizer, gradients that nothing reduces are reported too.

    **Not reported.** Earlier micro-batches, communication hooks, and optimizers that reduce the
    gradients themselves. Ranks that train locally and average only some weights are `info`, since
    the others may be personal, as in federated learning.
    """
    for drift in replica_drifts(run):
        if _begins_with_gradients_outside_ddp(drift):
            yield _report_without_ddp(drift)
    for unsynced in unsynced_gradients(run, UnsyncedCause.CHANGED_AFTERWARDS, UnsyncedCause.OTHER):
        yield _report_under_ddp(unsynced)
    for rank in run.ranks.values():
        number = first_unreduced_step(rank)
        if number is not None:
            yield _report_unreduced_shards(rank, number)


def _begins_with_gradients_outside_ddp(drift: ReplicaDrift) -> bool:
    """Return whether gradients are the first to differ, among replicas that DDP does not wrap.

    Such replicas are declared by another framework or by the program, or are inferred.
    """
    if not drift.unexplained or drift.unexplained[0].is_of_weights:
        return False
    rank, _, reading = drift.unexplained[0].first
    return not wraps_of(rank, reading.owner)


def _report_without_ddp(drift: ReplicaDrift) -> Fault:
    point = drift.unexplained[0]
    rank, update, _ = point.first
    step = rank.steps[update.step]
    names = list(point.difference.tensors)
    are_declared = drift.replicas.inferred is None
    severity = None if are_declared else Severity.WARNING
    if not are_declared and (partial := explain_partial_averaging(drift)):
        explanation, severity = partial, Severity.INFO
    elif left_backward_equal(names[0], point):
        explanation = GradientExplanation(
            message=f"The gradients of {some_of(names)} are equal after backward, but differ at "
            "the update.",
            remedy="Between backward and the update, treat them in the same way on every replica.",
            sites=[],
        )
    else:
        explanation = explain_without_ddp(point, names)
    consequence = ""
    if weights := drift.latest_weights:
        consequence = f"As a result the weights end {percent(weights.difference.distance)} apart."
    return Fault(
        step=point.step,
        ranks=point.ranks,
        blame=point.minority(),
        tensors=names,
        message=explanation.message,
        sites=[
            *explanation.sites,
            *site(step.last_before(update, Kind.CLIP)),
            *site(update),
            *site(step.last_before(update, Kind.BACKWARD)),
        ],
        consequence=consequence,
        remedy=explanation.remedy,
        severity=severity,
    )


def _report_unreduced_shards(rank: Rank, number: int) -> Fault:
    step = rank.steps[number]
    return Fault(
        step=number,
        ranks=[rank.number],
        message="No collective averages the gradients, so each rank updates its shard of the "
        "weights from its own batches alone.",
        sites=site(step.updates[0].call) + site(step.of_kind(Kind.BACKWARD)[-1]),
        remedy="Set finalize_model_grads_func in the model's config, or call finalize_model_grads "
        "before the update.",
    )


def _report_under_ddp(unsynced: UnsyncedGradients) -> Fault:
    culprit = unsynced.culprit
    if unsynced.cause is UnsyncedCause.CHANGED_AFTERWARDS:
        message, remedy, sites = _explain_change_after_averaging(unsynced)
    else:
        message, remedy, sites = explain_under_ddp(unsynced.rank, culprit, unsynced.tensors)
        sites = sites + site(culprit.backward) + site(culprit.wrap, "the wrapper")
    return Fault(
        step=unsynced.step,
        ranks=unsynced.ranks,
        blame=unsynced.point.minority(),
        tensors=unsynced.tensors,
        message=message,
        sites=sites,
        consequence=unsynced.consequence,
        remedy=remedy,
    )


def _explain_change_after_averaging(unsynced: UnsyncedGradients) -> GradientExplanation:
    backward = unsynced.culprit.backward
    update = unsynced.point.by_rank[unsynced.rank.number].event
    clips = unsynced.rank.steps[update.step].between(backward, update, Kind.CLIP)
    return GradientExplanation(
        message=f"Backward averaged the gradients of {some_of(unsynced.tensors)}, but they differ "
        "at the update.",
        remedy="Between these two lines, change gradients only by values that all ranks share.",
        sites=[
            *site_of_first(clips, "clips them"),
            *site(update, "they differ here"),
            *site(backward, "they were equal here"),
        ],
    )
