"""Describes the autograd graph behind a loss, for the `graph` event. No node is kept alive."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ranktrace._tracer.format.event_details import GraphNode
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.torch_private.autograd import (
    node_output_shape,
    node_reduction,
    node_sequence_number,
)

_MAX_NODES = 50_000  # a larger graph is not described at all
# The nodes at which a loss function broadcasts its operands. Only these get their shapes recorded.
_BROADCASTING_NODES = ("SubBackward0", "ExpandBackward0")
_COPYING_NODES = ("CloneBackward0", "ToCopyBackward0", "ViewBackward0", "UnsqueezeBackward0")


def graph_nodes(roots: Iterable[torch.Tensor]) -> list[Any]:
    """Return the nodes behind these tensors, breadth first, or none if there are too many."""
    nodes = list(dict.fromkeys(root.grad_fn for root in roots if root.grad_fn is not None))
    seen = set(nodes)
    for node in nodes:  # the list grows meanwhile
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                nodes.append(child)
        if len(nodes) > _MAX_NODES:
            return []
    return nodes


def leaf_of(node: Any) -> torch.Tensor | None:
    """Return the tensor into whose `.grad` a node accumulates, or None for any other node."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def describe_graph(nodes: list[Any], parameters: Mapping[int, NamedTensor]) -> list[GraphNode]:
    """Return the nodes as JSON. `parameters` names the leaves, by their ids."""
    indices = {node: index for index, node in enumerate(nodes)}
    entries = []
    for node in nodes:
        entry: GraphNode = {"name": node.name().rpartition("::")[2]}
        leaf = leaf_of(node)
        if leaf is None:
            entry["sequence"] = node_sequence_number(node)
            entry["edges"] = [[indices[child], output] for child, output in _edges(node)]
            if entry["name"] in _BROADCASTING_NODES:
                _add_broadcast_shapes(entry, node)
        elif named := parameters.get(id(leaf)):
            entry["parameter"] = [named.owner, named.name]
        if reduction := node_reduction(node):
            entry["reduction"] = reduction
        entries.append(entry)
    return entries


def edges_behind(tensor: torch.Tensor) -> list[list[int]]:
    """Return the edges by which a gradient reaches `tensor`, and whatever it is a copy of.

    An edge is a node's sequence number and the index of one of that node's outputs.
    """
    edges = []
    node, output = tensor.grad_fn, tensor.output_nr
    while node is not None and leaf_of(node) is None:
        edges.append([node_sequence_number(node), output])
        if node.name() not in _COPYING_NODES:
            break
        node, output = node.next_functions[0]
    return edges


def _edges(node: Any) -> list[tuple[Any, int]]:
    return [(child, output) for child, output in node.next_functions if child is not None]


def _add_broadcast_shapes(entry: GraphNode, node: Any) -> None:
    """Add the shapes of a node's result and of its one differentiable operand, if they differ."""
    operands = _edges(node)
    if len(operands) != 1:
        return
    shape = node_output_shape(node, 0)
    operand_shape = node_output_shape(*operands[0])
    if shape and operand_shape and shape != operand_shape:
        entry["shape"] = shape
        entry["operand"] = operand_shape
