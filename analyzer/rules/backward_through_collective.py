"""Finds an in-place collective on a tensor that the backward pass then goes through."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.events import CollectiveEvent, Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.autograd_graphs import graphs_after
from ranktrace._tracer.format.vocabulary import Kind

# These change their tensor in place, so that it keeps its place in the autograd graph.
_IN_PLACE_COLLECTIVES = ("all_reduce", "reduce", "broadcast")


@rule(
    "backward-through-collective",
    Category.COLLECTIVE,
    Severity.WARNING,
    needs=[needs.collectives, needs.graph],
    also_reads=[Probe.AUTOGRAD],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """The backward pass goes through a collective that autograd does not know.

    **Why it matters.** Autograd treats the collective as if it had changed nothing. An averaged
    loss gives gradients that are too small by the number of ranks.

    ```python
    loss = loss / world_size
    dist.all_reduce(loss)
    loss.backward()
    ```

    **Fix.** For logging, reduce a detached copy. To differentiate through it, use
    `torch.distributed.nn.functional`.

    **Not reported.** A collective on a detached copy, after backward, or inside an autograd
    Function.
    """
    for call in rank.of_kind(Kind.COLLECTIVE):
        if backward := _backward_through(rank, call):
            yield Fault(
                step=call.step,
                ranks=[rank.number],
                message=f"The backward pass goes through this {call.subject}, which autograd "
                "takes for doing nothing.",
                sites=site(call) + site(backward, "goes through it"),
                remedy="Use a detached copy, or the differentiable version in "
                "torch.distributed.nn.functional.",
            )
            return


def _backward_through(rank: Rank, call: CollectiveEvent) -> Event | None:
    """Return the first later backward pass whose graph reaches the tensor of a collective."""
    edges = call.details.get("edges")
    if not edges or call.subject not in _IN_PLACE_COLLECTIVES:
        return None
    if not call.details.get("grad", True):
        return None  # grad mode is off inside an autograd Function, which has its own backward
    for graph in graphs_after(rank, call):
        if graph.reaches(edges[0]):
            return graph.backward
    return None
