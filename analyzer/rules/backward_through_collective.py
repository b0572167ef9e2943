from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.autograd_graphs import graphs_after
from ranktrace._tracer.format.vocabulary import Kind


@rule(
    "backward-through-collective",
    Category.COLLECTIVE,
    Severity.WARNING,
    needs=[needs.collectives, needs.graph],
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
        # Grad mode is off inside an autograd Function.
        edges = call.details.get("edges") if call.details.get("grad", True) else None
        if not edges or call.subject not in ("all_reduce", "reduce", "broadcast"):
            continue
        if graph := next((g for g in graphs_after(rank, call) if g.reaches(edges[0])), None):
            yield Fault(
                step=call.step,
                ranks=[rank.number],
                message=f"The backward pass goes through this {call.subject}, which autograd "
                "takes for doing nothing.",
                sites=site(call) + site(graph.backward, "goes through it"),
                remedy="Use a detached copy, or the differentiable version in "
                "torch.distributed.nn.functional.",
            )
            break
