"""Finds gradients that are exactly zero, and what the autograd graph says about their cause.

A gradient of zeros is often a choice or a passing state: an expert that got no token, a layer
behind one that starts at zero. The rules `all-gradients-zero` and `layer-gradients-zero` decide.
"""

from collections.abc import Iterator, Set

from ranktrace._analyzer.training.autograd_graphs import AutogradGraph, node_operation
from ranktrace._analyzer.training.update_effects import UpdateEffect
from ranktrace._tracer.format.event_details import GraphNode
from ranktrace._tracer.format.reading.digests import TensorKey

# torch defines the derivative of these operations as zero.
_FLAT_OPERATIONS = ("Round", "Floor", "Ceil", "Trunc", "Sign")


def has_sharded_gradients(effect: UpdateEffect) -> bool:
    """Return whether a rank sees only a part of the gradients, which may be zero by itself."""
    return any(digest.contents.has_shards for digest in effect.update.applied)


def behind_flat_operations(graph: AutogradGraph) -> tuple[set[TensorKey], str]:
    """Return the parameters that reach the loss only through `round()` and the like.

    The second result names the first such operation, or is empty if the graph has none.
    """
    operation = ""
    reached = {0}
    pending = [0]
    while pending:
        node = graph.nodes[pending.pop()]
        if node_operation(node) in _FLAT_OPERATIONS:
            operation = operation or node_operation(node).lower()
            continue
        for index in _input_indices(node):
            if index not in reached:
                reached.add(index)
                pending.append(index)
    behind = set()
    for index, node in enumerate(graph.nodes):
        key = _parameter_of(node)
        if key and index not in reached:
            behind.add(key)
    return behind, operation


def layer_that_passes_nothing_back(
    graph: AutogradGraph, learning: Set[TensorKey], starved: Set[TensorKey]
) -> TensorKey | None:
    """Return a learning matrix whose input is computed from starved matrices, and from no other.

    The gradient then ends between that layer and the one before it. An unused expert differs: the
    layer after it also gets its input from experts that learn.
    """
    after_learning = _nodes_computed_from(graph, learning)
    after_starved = _nodes_computed_from(graph, starved)
    for node in graph.nodes:
        if id(node) not in after_learning or id(node) not in after_starved:
            continue
        own_matrices = []
        computed = []
        for source in graph.inputs(node):
            key = _parameter_of(source)
            if key is None:
                computed.append(id(source))
            elif key in learning:
                own_matrices.append(key)
        is_fed_by_starved = not after_starved.isdisjoint(computed)
        if own_matrices and is_fed_by_starved and after_learning.isdisjoint(computed):
            return own_matrices[0]
    return None


def _nodes_computed_from(graph: AutogradGraph, parameters: Set[TensorKey]) -> set[int]:
    """Return the `id` of each node whose result depends on one of some parameters."""
    consumers: dict[int, list[int]] = {}
    pending = []
    for index, node in enumerate(graph.nodes):
        for source in _input_indices(node):
            consumers.setdefault(source, []).append(index)
        if _parameter_of(node) in parameters:
            pending.append(index)
    found = set(pending)
    while pending:
        for index in consumers.get(pending.pop(), ()):
            if index not in found:
                found.add(index)
                pending.append(index)
    return {id(graph.nodes[index]) for index in found}


def _input_indices(node: GraphNode) -> Iterator[int]:
    for index, _ in node.get("edges", ()):
        yield index


def _parameter_of(node: GraphNode) -> TensorKey | None:
    if "parameter" not in node:
        return None
    owner, name = node["parameter"]
    return owner, name
