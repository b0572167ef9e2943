import math
import re
from collections.abc import Iterator

import numpy as np

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site_and_caller
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.autograd_graphs import (
    AutogradGraph,
    autograd_graphs,
    node_operation,
)
from ranktrace._tracer.format.vocabulary import Kind

_WARNING = re.compile(
    r"target size \(torch\.Size\((.*?)\)\) that is different "
    r"to the input size \(torch\.Size\((.*?)\)\)"
)
_REGRESSION_LOSSES = ("MseLoss", "SmoothL1Loss", "HuberLoss")
_REMEDY = "Give the input and the target the same shape."


@rule(
    "loss-broadcasts",
    Category.LOSS,
    Severity.WARNING,
    needs=[needs.backward],
    silence_needs=[needs.graph],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A loss broadcasts its input against its target, and compares every pair.

    **Why it matters.** With predictions of shape (N, 1) and targets of shape (N,), the model
    learns to predict the mean. torch warns once, among all other output, and not at all if
    the loss is written by hand.

    ```python
    loss = mse_loss(model(x), y)  # (N, 1) and (N,)
    ```

    **Fix.** Give both the same shape.

    **Not reported.** Shapes that differ only by leading or trailing ones and so give the right
    result, one target for several heads, and pairs that are laid out on purpose within each
    sample, as in quantile regression.
    """
    if fault := next(_warned_of(rank), None) or next(_seen_in_graphs(rank), None):
        yield fault


def _warned_of(rank: Rank) -> Iterator[Fault]:
    for warning in rank.of_kind(Kind.WARNING):
        if match := _WARNING.search(warning.details["message"]):
            target, given = ([int(n) for n in re.findall(r"\d+", each)] for each in match.groups())
            if not _can_broadcast(target, given) or len(target) == len(given) > 2:
                continue
            pairs = math.prod(np.broadcast_shapes(target, given))
            if pairs > max(math.prod(target), math.prod(given)):
                yield Fault(
                    step=warning.step,
                    ranks=[rank.number],
                    message=f"This loss gets an input of shape {given} and a target of shape "
                    f"{target}, and broadcasts them to {pairs:,} pairs.",
                    sites=site_and_caller(warning),
                    remedy=_REMEDY,
                )


def _seen_in_graphs(rank: Rank) -> Iterator[Fault]:
    for graph in autograd_graphs(rank):
        for given, result in _broadcast_errors(graph):
            count = math.prod(given)
            if result == [count, count] and given in ([count], [count, 1]):
                yield Fault(
                    step=graph.backward.step,
                    ranks=[rank.number],
                    message=f"The loss broadcasts an input of shape {given} against its target, "
                    f"to {count * count:,} pairs.",
                    sites=graph.sites(rank),
                    remedy=_REMEDY,
                )


def _broadcast_errors(graph: AutogradGraph) -> Iterator[tuple[list[int], list[int]]]:
    """The shapes of each prediction whose errors are summed up as they are, and of its errors."""
    for node in graph.nodes:
        error = None
        if node_operation(node) in _REGRESSION_LOSSES and node.get("reduction") != "none":
            error = node
        elif node["name"] in ("MeanBackward0", "SumBackward0"):
            size = graph.first_input(node)
            if size and node_operation(size) in ("Pow", "Abs"):
                difference = graph.first_input(size)
                error = difference if difference and node_operation(difference) == "Sub" else None
        if error and len(error["edges"]) == 1:
            source = graph.first_input(error)
            if source and node_operation(source) == "Expand":  # by torch's own losses
                error = source
            if "operand" in error:
                yield error["operand"], error["shape"]


def _can_broadcast(a: list[int], b: list[int]) -> bool:
    return all(x == y or 1 in (x, y) for x, y in zip(reversed(a), reversed(b), strict=False))
