from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.autograd_graphs import autograd_graphs, node_operation

# The loss's own operation, what must not feed it, and what users call the two.
_PAIRS = {
    ("LogSoftmax", "Softmax"): ("softmax", "softmax"),
    ("Logsumexp", "Softmax"): ("softmax", "softmax"),  # as in Categorical(logits=...)
    ("LogSoftmax", "Sigmoid"): ("softmax", "sigmoid"),
    ("BinaryCrossEntropyWithLogits", "Sigmoid"): ("sigmoid", "sigmoid"),
    ("Sigmoid", "Sigmoid"): ("sigmoid", "sigmoid"),
}
_OUTER = {outer for outer, _ in _PAIRS}
_STILL_PROBABILITIES = ("Index", "IndexSelect", "MaskedSelect", "Div")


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
        pairs = (
            (node_operation(node), node_operation(child))
            for node in graph.nodes
            if node_operation(node) in _OUTER
            and (child := graph.first_input(node, _STILL_PROBABILITIES))
        )
        if names := next(filter(None, map(_PAIRS.get, pairs)), None):
            outer, inner = names
            yield Fault(
                step=graph.backward.step,
                ranks=[rank.number],
                message=f"The loss applies a {outer} to values that have already been through "
                f"{'one' if inner == outer else f'a {inner}'}.",
                sites=graph.sites(rank),
                remedy=f"Remove the {inner} before the loss, which expects logits.",
            )
            break
