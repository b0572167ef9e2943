"""Searches the autograd graph for a softmax or a sigmoid that feeds a loss with its own."""

from collections.abc import Iterator
from typing import NamedTuple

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


class _Repeat(NamedTuple):
    """Two activations in a row, as users call them."""

    in_loss: str
    in_model: str


# By the loss's own operation, and the operation that must not feed it.
_REPEATS = {
    ("LogSoftmax", "Softmax"): _Repeat("softmax", "softmax"),
    ("Logsumexp", "Softmax"): _Repeat("softmax", "softmax"),  # as in Categorical(logits=...)
    ("LogSoftmax", "Sigmoid"): _Repeat("softmax", "sigmoid"),
    ("BinaryCrossEntropyWithLogits", "Sigmoid"): _Repeat("sigmoid", "sigmoid"),
    ("Sigmoid", "Sigmoid"): _Repeat("sigmoid", "sigmoid"),
}
_LOSS_OPERATIONS = {in_loss for in_loss, _ in _REPEATS}
# What these operations make of probabilities is still no logits.
_KEEP_PROBABILITIES = ("Index", "IndexSelect", "MaskedSelect", "Div")


@rule("activation-applied-twice", Category.LOSS, Severity.WARNING, needs=[needs.graph])
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """The model ends in a softmax or a sigmoid, and the loss applies another.

    **Why it matters.** The loss takes probabilities for logits. It can never fall to 0, and its
    gradients are flattened.

    ```python
    loss = cross_entropy(logits.softmax(dim=1), labels)
    ```

    **Fix.** Give the loss the logits.

    **Not reported.** Log-softmax with an NLL loss, learned soft targets, and a softmax that feeds
    anything else, as in attention or a router.
    """
    for graph in autograd_graphs(rank):
        if repeat := _repeated_activation(graph):
            earlier = "one" if repeat.in_model == repeat.in_loss else f"a {repeat.in_model}"
            yield Fault(
                step=graph.backward.step,
                ranks=[rank.number],
                message=f"The loss applies a {repeat.in_loss} to values that have already been "
                f"through {earlier}.",
                sites=sites_of(graph.nearby_calls(rank)),
                remedy=f"Remove the {repeat.in_model} before the loss, which expects logits.",
            )
            return


def _repeated_activation(graph: AutogradGraph) -> _Repeat | None:
    for node in graph.nodes:
        if node_operation(node) not in _LOSS_OPERATIONS:
            continue
        source = graph.first_input(node, through=_KEEP_PROBABILITIES)
        if source is None:
            continue
        if repeat := _REPEATS.get((node_operation(node), node_operation(source))):
            return repeat
    return None
