from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.autograd_graphs import (
    AutogradGraph,
    autograd_graphs,
    node_operation,
)

_RESULTS = {"Softmax": "probabilities", "Addmm": "logits", "Mm": "logits", "Convolution": "logits"}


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
        if given := next(_wrong_inputs(graph), None):
            yield Fault(
                step=graph.backward.step,
                ranks=[rank.number],
                message=f"The NLL loss expects log-probabilities, and is given {given}.",
                sites=graph.sites(rank),
                remedy="Give it the log_softmax of the logits, or use cross_entropy.",
            )
            break


def _wrong_inputs(graph: AutogradGraph) -> Iterator[str]:
    if any(node_operation(node) in ("Logsumexp", "Exp") for node in graph.nodes):
        return
    for node in graph.nodes:
        is_loss = (
            node_operation(node) in ("NllLoss", "NllLoss2D") and node.get("reduction") != "none"
        )
        if is_loss and (child := graph.first_input(node)) and node_operation(child) in _RESULTS:
            yield _RESULTS[node_operation(child)]
