"""Finds replicas that apply their mean gradient times, or over, the number of ranks."""

import math
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, rule
from ranktrace._analyzer.distributed.data_parallel import data_parallel_groups
from ranktrace._analyzer.distributed.gradient_scaling import factor_over_mean_gradient
from ranktrace._analyzer.distributed.replicas.sync_points import SyncPoint, sync_points
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site, site_of_first
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.autograd_graphs import autograd_graphs, node_operation
from ranktrace._analyzer.training.loss_scaling import scale_call_of
from ranktrace._tracer.format.vocabulary import Kind, Role

# A wrong divisor is there from the start, so the first steps are enough.
_STEPS_SEARCHED = 8
# Room for rounding, when the factor is compared with the number of ranks.
_FACTOR_TOLERANCE = 0.02


@rule(
    "gradients-wrongly-scaled",
    Category.SYNC,
    Severity.WARNING,
    needs=[needs.two_replicas, needs.graph],
    explained_by=["async-collective-not-awaited"],
    also_reads=[Probe.CLIPPING],
)
def check(run: Run) -> Iterator[Fault]:
    """Replicas apply the sum of their gradients of a mean loss, or divide the mean once more.

    **Why it matters.** The effective learning rate and the clipping threshold then change with
    the number of ranks.

    ```python
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    ```

    **Fix.** Divide by the number of ranks exactly once. DDP has already done so.

    **Not reported.** A summed loss that is divided by a count, a loss that is divided beforehand,
    weights that stages or tensor-parallel peers share and sum, and compressed gradients.
    """
    groups = [{rank.number for rank in ranks} for ranks in data_parallel_groups(run)]
    for replicas, points in sync_points(run).items():
        # Tensor-parallel peers and stages each hold a part of a gradient, and rightly sum them.
        if not any(group.issuperset(replicas.ranks) for group in groups):
            continue
        for point in points:
            if point.role != Role.APPLIED_GRADIENT or point.step >= _STEPS_SEARCHED:
                continue
            if factor := factor_over_mean_gradient(point):
                yield from _judge_factor(point, factor)
                break


def _judge_factor(point: SyncPoint, factor: float) -> Iterator[Fault]:
    rank, update, _ = point.first
    if not _has_mean_loss(rank):
        return
    step = rank.steps[update.step]
    size = len(point.replicas.ranks)
    # With accumulation, a division by the number of micro-batches may look like a second mean.
    accumulates = len(step.of_kind(Kind.BACKWARD)) != 1
    if math.isclose(factor, size, rel_tol=_FACTOR_TOLERANCE):
        applied = f"the sum of the {size} ranks' gradients, although the loss is a mean"
        remedy = "Divide by the number of ranks after the all-reduce."
    elif math.isclose(factor, 1 / size, rel_tol=_FACTOR_TOLERANCE) and not accumulates:
        applied = f"the mean of the ranks' gradients divided by {size} once more"
        remedy = "Divide by the number of ranks only once."
    else:
        return
    yield Fault(
        step=0,
        ranks=point.ranks,
        message=f"The update applies {applied}.",
        sites=site_of_first(_reductions(step, update)) + site(update, "applies it"),
        consequence=f"As a result the gradient is {factor:.2g} times that of the mean loss.",
        remedy=remedy,
    )


def _reductions(step: Step, update: Event) -> list[Event]:
    """Return the collectives on tensors after the last backward pass, then those inside it."""
    backward = step.last_before(update, Kind.BACKWARD) or update
    calls = step.between(backward, update, Kind.COLLECTIVE)
    calls += backward.descendants(Kind.COLLECTIVE)
    return [call for call in calls if call.details.get("elements", 0) > 1]


def _has_mean_loss(rank: Rank) -> bool:
    """Return whether the first loss is a mean, or a sum of means, but for a GradScaler's factor."""
    graphs = autograd_graphs(rank)
    if not graphs:
        return False
    graph = graphs[0]
    pending = [graph.nodes[0]]
    if scale_call_of(rank.steps[graph.backward.step], graph.backward):
        pending = list(graph.inputs(graph.nodes[0]))
    terms = []
    while pending:
        node = pending.pop()
        if node_operation(node) == "Add":
            pending += graph.inputs(node)
        else:
            terms.append(node)
    if not terms:
        return False
    return all(term.get("reduction") == "mean" or node_operation(term) == "Mean" for term in terms)
