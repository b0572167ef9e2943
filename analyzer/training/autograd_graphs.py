"""The autograd graphs of the first steps, and the first one for each new optimizer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ranktrace._analyzer.check.finding import Site, site
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind

Node = dict[str, Any]

# These pass values on unchanged, or only rearrange them.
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
    backward: Event
    nodes: list[Node]  # the loss's own comes first

    def inputs(self, node: Node, through: tuple[str, ...] = ()) -> Iterator[Node]:
        """The nodes that computed what went into one, seen through views, copies and `through`."""
        pending, seen = [node], set()
        while pending:
            for number, _ in pending.pop().get("edges", ()):
                if number not in seen:
                    seen.add(number)
                    child = self.nodes[number]
                    if node_operation(child) in _TRANSPARENT + through:
                        pending.append(child)
                    else:
                        yield child

    def first_input(self, node: Node, through: tuple[str, ...] = ()) -> Node | None:
        """Of a loss: its prediction, and not a target that is learned too."""
        return next(self.inputs({"edges": node.get("edges", [])[:1]}, through), None)

    def sites(self, rank: Rank) -> list[Site]:
        """Nodes have no lines, so those of the last calls before the backward stand in."""
        forwards = rank.steps[self.backward.step].of_kind(Kind.FORWARD)
        latest = [each for each in forwards if each.seq < self.backward.seq][-2:]
        return [each for event in [*reversed(latest), self.backward] for each in site(event)]

    def reaches(self, edge: list[int]) -> bool:
        """Whether a gradient flows to one output of the node with a sequence number."""
        sequence, output = edge
        return self.nodes[0].get("sequence") == sequence or any(
            self.nodes[number].get("sequence") == sequence and at == output
            for node in self.nodes
            for number, at in node.get("edges", ())
        )


def autograd_graphs(rank: Rank) -> list[AutogradGraph]:
    events = rank.of_kind(Kind.GRAPH)
    return [
        AutogradGraph(e.parent, e.details["nodes"])
        for e in events
        if e.parent and e.details["nodes"]
    ]


def graphs_after(rank: Rank, event: Event) -> list[AutogradGraph]:
    """Those of the rest of its step, if the trace has them all."""
    backwards = [e for e in rank.steps[event.step].of_kind(Kind.BACKWARD) if e.seq > event.seq]
    found = [graph for graph in autograd_graphs(rank) if graph.backward in backwards]
    return found if len(found) == len(backwards) else []


def node_operation(node: Node) -> str:
    """`Softmax` for `SoftmaxBackward0`."""
    return str(node["name"]).partition("Backward")[0]
