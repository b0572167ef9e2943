import math
from collections.abc import Iterator

import numpy as np

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.compare.sketches import fit_factor, sketch_of
from ranktrace._analyzer.distributed.data_parallel import data_parallel_groups
from ranktrace._analyzer.distributed.replicas.sync_points import SyncPoint, sync_points
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.autograd_graphs import autograd_graphs, node_operation
from ranktrace._analyzer.training.loss_scaling import scale_call_of
from ranktrace._tracer.format.vocabulary import Kind, Role

_CLOSE = 0.02
_STEPS = 8


@rule(
    "gradients-wrongly-scaled",
    Category.SYNC,
    Severity.WARNING,
    needs=[needs.two_replicas, needs.graph],
    explained_by=["async-collective-not-awaited"],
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
    for replicas, history in sync_points(run).items():
        # Tensor-parallel peers and stages each hold a part of a gradient, and rightly sum them.
        if not any(group.issuperset(replicas.ranks) for group in groups):
            continue
        applied = [m for m in history if m.role == Role.APPLIED_GRADIENT and m.step < _STEPS]
        point, factor = next(((m, f) for m in applied if (f := _factor(m))), (None, 1.0))
        if point is None or not _has_a_mean_loss(point.first.rank):
            continue
        size, (rank, update, _) = len(replicas.ranks), point.first
        step = rank.steps[update.step]
        if math.isclose(factor, size, rel_tol=_CLOSE):
            what, remedy = (
                f"the sum of the {size} ranks' gradients, although the loss is a mean",
                "Divide by the number of ranks after the all-reduce.",
            )
        elif (
            math.isclose(factor, 1 / size, rel_tol=_CLOSE) and len(step.of_kind(Kind.BACKWARD)) == 1
        ):
            what, remedy = (
                f"the mean of the ranks' gradients divided by {size} once more",
                "Divide by the number of ranks only once.",
            )
        else:
            continue
        yield Fault(
            step=0,
            ranks=list(point.by_rank),
            message=f"The update applies {what}.",
            sites=site(_reduction(step, update)) + site(update, "applies it"),
            consequence=f"As a result the gradient is {factor:.2g} times that of the mean loss.",
            remedy=remedy,
        )


def _reduction(step: Step, update: Event) -> Event | None:
    """The first after the last backward, or else the first inside it, as by a hook."""
    backward = step.last_before(update, Kind.BACKWARD) or update
    calls = [
        *step.between(backward, update, Kind.COLLECTIVE),
        *backward.descendants(Kind.COLLECTIVE),
    ]
    return next((call for call in calls if call.details.get("elements", 0) > 1), None)


def _factor(point: SyncPoint) -> float | None:
    """The applied gradient over the mean of the local ones, before any clipping or loss scaling."""
    if len(point.by_rank) < len(point.replicas.ranks) or point.difference:
        return None
    applied = point.tensors(point.first.rank.number)
    sketches = []
    for rank, update, reading in point.by_rank.values():
        backward = rank.steps[update.step].last_before(update, Kind.BACKWARD)
        local = backward.tensors(Role.LOCAL_GRADIENT, reading.owner) if backward else {}
        # It must be most of a model, and not one weight that stages share.
        if (
            not applied
            or 2 * len(applied) <= len(local)
            or any((reading.owner, n) not in local for n in applied)
        ):
            return None
        sketches.append(sketch_of(local[reading.owner, name] for name in applied))
    found = fit_factor(sketch_of(applied.values()), np.mean(sketches, axis=0))
    if found is None or found.residual > _CLOSE or np.array_equal(sketches[0], sketches[1]):
        return None
    return found.factor * _undone(point.first.rank.steps[point.first.event.step], point.first.event)


def _undone(step: Step, update: Event) -> float:
    """What unscaling and clipping have divided the gradient by; NaN if unknown."""
    scalings = step.of_kind(Kind.SCALE_LOSS)
    divisor = (scalings[-1].value(Role.LOSS_SCALE) or math.nan) if scalings else 1.0
    backward = step.last_before(update, Kind.BACKWARD) or update
    for clip in step.between(backward, update, Kind.CLIP):
        norm, limit = clip.value(Role.GRADIENT_NORM), clip.details["limit"]
        divisor *= max(norm / limit, 1) if norm is not None and limit else math.nan
    return divisor


def _has_a_mean_loss(rank: Rank) -> bool:
    graph = next(iter(autograd_graphs(rank)), None)
    if graph is None:
        return False
    roots = [graph.nodes[0]]
    if scale_call_of(rank.steps[graph.backward.step], graph.backward):
        roots = list(graph.inputs(roots[0]))
    while roots and any(node_operation(root) == "Add" for root in roots):
        roots = [
            each
            for root in roots
            for each in (graph.inputs(root) if node_operation(root) == "Add" else [root])
        ]
    return bool(roots) and all(
        r.get("reduction") == "mean" or node_operation(r) == "Mean" for r in roots
    )
