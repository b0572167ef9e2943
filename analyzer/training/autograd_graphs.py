"""The recorded autograd graphs: those of the first steps, and the first one of each new optimizer.

Rules search them for the operations that lead to the loss, such as a softmax before cross-entropy.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ranktrace._analyzer.trace.events import BackwardEvent, Event, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.event_details import GraphNode
from ranktrace._tracer.format.vocabulary import Kind

# These operations pass values on unchanged, or only rearrange them.
_TRANSPARENT = (
    "Alias",
    "Clone",
    "Permute",
    "ReshapeAlias",
    "Select",
    "Slice",
    "Squeeze",
    "T",
    "ToCopy",
    "Transpose",
    "UnsafeView",
    "Unsqueeze",
    "View",
    "_DDPSink",
)


@dataclass(frozen=True)
class AutogradGraph:
    """The graph that one backward pass ran through."""

    backward: BackwardEvent
    nodes: list[GraphNode]  # the loss's own node comes first

    def inputs(self, node: GraphNode, through: tuple[str, ...] = ()) -> Iterator[GraphNode]:
        """Yield the nodes that computed a node's inputs.

        Views, copies and the operations in `through` are passed over.
        """
        return self._sources(node.get("edges", []), through)

    def first_input(self, node: GraphNode, through: tuple[str, ...] = ()) -> GraphNode | None:
        """Return the node that computed a node's first input.

        For a loss that is the prediction, and not a target that is learned too.
        """
        return next(self._sources(node.get("edges", [])[:1], through), None)

    def has_operation(self, *operations: str) -> bool:
        """Return whether any node is one of these operations, such as `Softmax`."""
        return any(node_operation(node) in operations for node in self.nodes)

    def reaches(self, edge: Sequence[int]) -> bool:
        """Return whether a gradient flows to `edge`: a node's sequence number and its output."""
        sequence, output = edge
        if self.nodes[0].get("sequence") == sequence:
            return True
        for node in self.nodes:
            for index, used_output in node.get("edges", ()):
                if self.nodes[index].get("sequence") == sequence and used_output == output:
                    return True
        return False

    def nearby_calls(self, rank: Rank) -> list[Event]:
        """Return the last two forward passes, latest first, and then the backward pass.

        Nodes have no source lines, so a finding points at these calls instead.
        """
        forwards = rank.steps[self.backward.step].of_kind(Kind.FORWARD)
        earlier = between(forwards, before=self.backward.seq)
        return [*reversed(earlier[-2:]), self.backward]

    def _sources(
        self, edges: Sequence[Sequence[int]], through: tuple[str, ...]
    ) -> Iterator[GraphNode]:
        pending = [edges]
        seen = set()
        while pending:
            for index, _ in pending.pop():
                if index in seen:
                    continue
                seen.add(index)
                source = self.nodes[index]
                if node_operation(source) in _TRANSPARENT + through:
                    pending.append(source.get("edges", []))
                else:
                    yield source


def autograd_graphs(rank: Rank) -> list[AutogradGraph]:
    """Return all graphs that a rank recorded, in order."""
    graphs = []
    for event in rank.of_kind(Kind.GRAPH):
        if event.parent and event.details["nodes"]:
            graphs.append(AutogradGraph(event.parent, event.details["nodes"]))
    return graphs


def graphs_after(rank: Rank, event: Event) -> list[AutogradGraph]:
    """Return the graphs of the rest of an event's step, or none unless the trace has them all."""
    backwards = between(rank.steps[event.step].of_kind(Kind.BACKWARD), event.seq)
    graphs = [graph for graph in autograd_graphs(rank) if graph.backward in backwards]
    return graphs if len(graphs) == len(backwards) else []


def node_operation(node: GraphNode) -> str:
    """Return the forward operation of a node, such as `Softmax` for `SoftmaxBackward0`."""
    return str(node["name"]).partition("Backward")[0]
