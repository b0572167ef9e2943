"""Searches the autograd graph for an NLL loss whose input has not been through a logarithm."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import sites_of
from ranktrace._analyzer.training.autograd_graphs import (
    AutogradGraph,
    autograd_graphs,
    node_operation,
)

# What the result of each operation is, in the words of the message.
_WRONG_INPUTS = {
    "Softmax": "probabilities",
    "Addmm": "logits",
    "Mm": "logits",
    "Convolution": "logits",
}


@rule("loss-needs-log-probabilities", Category.LOSS, Severity.WARNING, needs=[needs.graph])
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """An NLL loss is given logits or probabilities.

    **Why it matters.** It only picks the target's entry and negates it. With logits the loss falls
    without bound; with probabilities the worst mistakes get the smallest gradients.

    ```python
    loss = nll_loss(linear(x), labels)
    ```

    **Fix.** Apply `log_softmax` first, or use `cross_entropy` on the logits.

    **Not reported.** Entries that are picked with `reduction="none"`, and logits whose normaliser
    is added by hand.
    """
    for graph in autograd_graphs(rank):
        if graph.has_operation("Logsumexp", "Exp"):  # the normaliser may be added by hand
            continue
        if given := _wrong_input(graph):
            yield Fault(
                step=graph.backward.step,
                ranks=[rank.number],
                message=f"The NLL loss expects log-probabilities, and is given {given}.",
                sites=sites_of(graph.nearby_calls(rank)),
                remedy="Give it the log_softmax of the logits, or use cross_entropy.",
            )
            return


def _wrong_input(graph: AutogradGraph) -> str | None:
    for node in graph.nodes:
        if node_operation(node) not in ("NllLoss", "NllLoss2D") or node.get("reduction") == "none":
            continue
        source = graph.first_input(node)
        if source and node_operation(source) in _WRONG_INPUTS:
            return _WRONG_INPUTS[node_operation(source)]
    return None
