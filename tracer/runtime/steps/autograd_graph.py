"""Describes the autograd graph behind a loss. It keeps no node."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.torch_private.tensors import (
    node_output_shape,
    node_reduction,
    node_sequence_number,
)

_MOST_NODES = 50_000
_BROADCASTING_NODES = ("SubBackward0", "ExpandBackward0")
_COPYING_NODES = ("CloneBackward0", "ToCopyBackward0", "ViewBackward0", "UnsqueezeBackward0")


def graph_nodes(roots: Iterable[torch.Tensor]) -> list[Any]:
    """The nodes, from the roots down; none if there are too many."""
    nodes = list(dict.fromkeys(root.grad_fn for root in roots if root.grad_fn is not None))
    seen = set(nodes)
    for node in nodes:
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                nodes.append(child)
        if len(nodes) > _MOST_NODES:
            return []
    return nodes


def leaf_of(node: Any) -> torch.Tensor | None:
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def describe_graph(nodes: list[Any], parameters: Mapping[int, NamedTensor]) -> list[dict[str, Any]]:
    numbers = {node: number for number, node in enumerate(nodes)}
    described = []
    for node in nodes:
        entry: dict[str, Any] = {"name": node.name().rpartition("::")[2]}
        if (leaf := leaf_of(node)) is None:
            entry["sequence"] = node_sequence_number(node)
            entry["edges"] = [[numbers[to], at] for to, at in node.next_functions if to is not None]
            if entry["name"] in _BROADCASTING_NODES:
                entry |= _shapes(node)
        elif named := parameters.get(id(leaf)):
            entry["parameter"] = [named.owner, named.name]
        if reduction := node_reduction(node):
            entry["reduction"] = reduction
        described.append(entry)
    return described


def _shapes(node: Any) -> dict[str, list[int]]:
    """Of its result and of its one differentiable operand, if they differ."""
    operands = [(to, at) for to, at in node.next_functions if to is not None]
    if len(operands) != 1:
        return {}
    shapes = {"shape": node_output_shape(node, 0), "operand": node_output_shape(*operands[0])}
    return shapes if all(shapes.values()) and shapes["shape"] != shapes["operand"] else {}


def edges_behind(tensor: torch.Tensor) -> list[list[int]]:
    """The edge by which a gradient would reach `tensor`, and those of what it is a copy of."""
    edges = []
    node, output = tensor.grad_fn, tensor.output_nr
    while node is not None and leaf_of(node) is None:
        edges.append([node_sequence_number(node), output])
        node, output = node.next_functions[0] if node.name() in _COPYING_NODES else (None, 0)
    return edges
