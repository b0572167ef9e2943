"""Finds a regression loss that broadcasts, from torch's warning or from the autograd graph."""

import math
import re
from collections.abc import Iterator

import numpy as np

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site_and_caller, sites_of
from ranktrace._analyzer.training.autograd_graphs import (
    AutogradGraph,
    autograd_graphs,
    node_operation,
)
from ranktrace._tracer.format.event_details import GraphNode
from ranktrace._tracer.format.vocabulary import Kind

_TORCH_WARNING = re.compile(
    r"target size \(torch\.Size\((?P<target>.*?)\)\) that is different "
    r"to the input size \(torch\.Size\((?P<input>.*?)\)\)"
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
    if fault := _from_warnings(rank) or _from_graphs(rank):
        yield fault


def _from_warnings(rank: Rank) -> Fault | None:
    for warning in rank.of_kind(Kind.WARNING):
        match = _TORCH_WARNING.search(warning.details["message"])
        if match is None:
            continue
        target = _parse_shape(match["target"])
        given = _parse_shape(match["input"])
        # Equally many dimensions, beyond batch and feature, are pairs laid out on purpose.
        if not _can_broadcast(target, given) or len(target) == len(given) > 2:
            continue
        pairs = math.prod(np.broadcast_shapes(target, given))
        if pairs > max(math.prod(target), math.prod(given)):
            return Fault(
                step=warning.step,
                ranks=[rank.number],
                message=f"This loss gets an input of shape {given} and a target of shape "
                f"{target}, and broadcasts them to {pairs:,} pairs.",
                sites=site_and_caller(warning),
                remedy=_REMEDY,
            )
    return None


def _parse_shape(text: str) -> list[int]:
    return [int(size) for size in re.findall(r"\d+", text)]


def _can_broadcast(one: list[int], other: list[int]) -> bool:
    sizes = zip(reversed(one), reversed(other), strict=False)
    return all(a == b or 1 in (a, b) for a, b in sizes)


def _from_graphs(rank: Rank) -> Fault | None:
    for graph in autograd_graphs(rank):
        for node in _broadcasting_nodes(graph):
            given = node["operand"]
            count = math.prod(given)
            if node["shape"] == [count, count] and given in ([count], [count, 1]):
                return Fault(
                    step=graph.backward.step,
                    ranks=[rank.number],
                    message=f"The loss broadcasts an input of shape {given} against its target, "
                    f"to {count * count:,} pairs.",
                    sites=sites_of(graph.nearby_calls(rank)),
                    remedy=_REMEDY,
                )
    return None


def _broadcasting_nodes(graph: AutogradGraph) -> Iterator[GraphNode]:
    """Yield the nodes that turn a prediction of shape `operand` into errors of shape `shape`."""
    for node in graph.nodes:
        errors = _errors_reduced_by(graph, node)
        if errors is None or len(errors["edges"]) != 1:  # with two, the target is learned too
            continue
        source = graph.first_input(errors)
        if source and node_operation(source) == "Expand":  # as torch's own losses broadcast
            errors = source
        if "operand" in errors:
            yield errors


def _errors_reduced_by(graph: AutogradGraph, node: GraphNode) -> GraphNode | None:
    """Return the node that compares prediction and target, if `node` sums those errors as they are.

    That is one of torch's losses, or the difference in a mean or sum of squares or magnitudes.
    """
    if node_operation(node) in _REGRESSION_LOSSES and node.get("reduction") != "none":
        return node
    if node["name"] not in ("MeanBackward0", "SumBackward0"):
        return None
    magnitude = graph.first_input(node)
    if magnitude is None or node_operation(magnitude) not in ("Pow", "Abs"):
        return None
    difference = graph.first_input(magnitude)
    return difference if difference and node_operation(difference) == "Sub" else None
