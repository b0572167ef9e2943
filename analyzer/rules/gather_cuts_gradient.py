"""Finds an `all_gather` of features that the backward pass never reaches."""

from collections.abc import Iterator
from itertools import product

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.events import CollectiveEvent, Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site, site_and_caller
from ranktrace._analyzer.training.autograd_graphs import (
    AutogradGraph,
    autograd_graphs,
    graphs_after,
)
from ranktrace._tracer.format.vocabulary import Kind

# The output of these operations is gathered for metrics, and not as features for a loss.
_PROBABILITY_OPERATIONS = ("Softmax", "LogSoftmax", "Sigmoid")


@rule(
    "gather-cuts-gradient",
    Category.COLLECTIVE,
    Severity.WARNING,
    needs=[needs.collectives, needs.graph],
    also_reads=[Probe.AUTOGRAD, Probe.MODULES, Probe.DATA],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """Features that require a gradient are gathered, and then get none.

    **Why it matters.** `all_gather` returns tensors without history. A contrastive loss on them
    still falls, while part of the model's signal is gone.

    ```python
    dist.all_gather(parts, keys)
    loss = cross_entropy(queries @ torch.cat(parts).T, labels)
    ```

    **Fix.** Use `torch.distributed.nn.functional.all_gather`, or put the local tensor back into
    its place in the list.

    **Not reported.** A detached input, a gather inside an autograd Function, a local piece that is
    spliced back, and losses, logits or probabilities that are gathered for metrics.
    """
    all_graphs = autograd_graphs(rank)
    for call in rank.of_kind(Kind.COLLECTIVE):
        if not _gathers_features(call):
            continue
        later_graphs = graphs_after(rank, call)
        if not later_graphs:
            continue
        backward = later_graphs[0].backward
        if _feeds_training(rank, call, backward) and not _gets_gradient(call, all_graphs):
            yield Fault(
                step=call.step,
                ranks=[rank.number],
                message="This all_gather is given a tensor that requires a gradient, and "
                "backward sends it none.",
                sites=site_and_caller(call) + site(backward),
                remedy="Use torch.distributed.nn.functional.all_gather, or put the local "
                "tensor back into the gathered list. If it is only for metrics, detach it.",
            )
            return


def _gathers_features(call: CollectiveEvent) -> bool:
    """Return whether a call gathers rows of numbers that are part of the autograd graph."""
    details = call.details
    if call.subject != "all_gather" or not details.get("edges"):
        return False
    long_axes = [size for size in details.get("shape", ()) if size > 1]
    is_probability = details.get("producer", "").startswith(_PROBABILITY_OPERATIONS)
    return len(long_axes) > 1 and not is_probability


def _feeds_training(rank: Rank, call: Event, backward: Event) -> bool:
    """Return whether a call lies between a training forward pass and its backward pass.

    Any other gather is for logging or validation.
    """
    step = rank.steps[call.step]
    previous = step.last_before(call, Kind.FORWARD, Kind.BACKWARD)
    if previous is None or previous.kind != Kind.FORWARD or previous.inside(Kind.BACKWARD):
        return False
    if step.between(call, backward, Kind.BATCH):
        return False
    forwards = step.training_forwards
    return any(forward.seq < call.seq and forward.details["training"] for forward in forwards)


def _gets_gradient(call: CollectiveEvent, graphs: list[AutogradGraph]) -> bool:
    return any(graph.reaches(edge) for graph, edge in product(graphs, call.details["edges"]))
