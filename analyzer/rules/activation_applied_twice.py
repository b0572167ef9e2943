from collections.abc import Iterator

from tracer.format.vocabulary import Kind

from .. import needs
from ..finding import Category, Fault, Severity, site
from ..graphs import graphs, operation
from ..rule import rule
from ..run import Run

# The loss's own operation, what must not feed it, and what it is then called.
_PAIRS = {
    ("LogSoftmax", "Softmax"): "softmax",
    ("BinaryCrossEntropyWithLogits", "Sigmoid"): "sigmoid",
}


@rule("activation-applied-twice", Category.LOSS, Severity.WARNING, needs=[needs.graph])
def check(run: Run) -> Iterator[Fault]:
    """The model ends in a softmax or a sigmoid, and the loss applies another.

    **Why it matters.** The loss takes probabilities for logits. It can never fall to 0, and its
    gradients are flattened.

    ```python
    loss = cross_entropy(logits.softmax(dim=1), labels)
    ```

    **Fix.** Give the loss the logits.

    **Not reported.** Log-softmax with an NLL loss, and a softmax that feeds anything else, as in
    attention or a router.
    """
    for rank in run.ranks.values():
        for graph in graphs(rank):
            pairs = (
                (operation(node), operation(child))
                for node in graph.nodes
                if any(operation(node) == outer for outer, _ in _PAIRS)
                for child in graph.inputs(node)
            )
            if name := next(filter(None, map(_PAIRS.get, pairs)), None):
                step = rank.steps[graph.backward.step]
                forwards = [
                    forward
                    for forward in step.of_kind(Kind.FORWARD)
                    if forward.seq < graph.backward.seq
                ]
                yield Fault(
                    step=step.number,
                    ranks=[rank.number],
                    message=f"The loss applies a {name} to values that have already been through "
                    "one.",
                    sites=[each for forward in reversed(forwards[-2:]) for each in site(forward)]
                    + site(graph.backward),
                    remedy=f"Remove the {name} before the loss, which expects logits.",
                )
                break
