"""Compares the autograd operations of a run's first steps with those of its good run.

The operations of the model are counted apart from those of the loss. The rules
`computation-changed`, `loss-changed` and `precision-changed` use this.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.training.autograd_graphs import (
    AutogradGraph,
    autograd_graphs,
    node_operation,
)
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.vocabulary import Kind

_CAST = "ToCopy"
_LEAF = "AccumulateGrad"
# These compute nothing, so they are not counted and are looked through.
_REARRANGING = (
    "Alias",
    "AsStrided",
    "Clone",
    "Expand",
    "Permute",
    "ReshapeAlias",
    "Squeeze",
    "T",
    "Transpose",
    "Unsqueeze",
    "UnsafeView",
    "View",
    "_DDPSink",
    _CAST,
)
# A layout averages over ranks and micro-batches, and picks out its shares, with these.
_USED_BY_LAYOUTS = frozenset(
    {"Add", "Div", "Mul", "Select", "Slice", "Split", "SplitWithSizes", "Unbind"}
)
# A node is a layer if its name has one of these words and a parameter goes into it.
_LAYER_WORDS = ("mm", "conv", "embedding", "norm", "linear", "rnn", "compiled", "checkpoint")
_MAX_NAMED_CHANGES = 3


@dataclass
class StepOperations:
    """The autograd operations of one step. A custom function's name is in parentheses."""

    backward: Event  # the step's first
    of_loss: Counter[str] = field(default_factory=Counter)
    of_model: Counter[str] = field(default_factory=Counter)
    wiring: set[tuple[str, str]] = field(default_factory=set)  # (source, operation that it feeds)
    casts: int = 0
    is_cast: dict[TensorKey, bool] = field(default_factory=dict)  # each parameter, before its use
    is_opaque: bool = False  # a compiled or checkpointed part hides its operations


class OperationChanges(NamedTuple):
    """The operations that a run has and its good run has not, and the reverse. False if none."""

    added: list[str]
    removed: list[str]

    def __bool__(self) -> bool:
        return bool(self.added or self.removed)

    def __str__(self) -> str:
        parts = []
        if self.added:
            parts.append(f"has {some_of(self.added, _MAX_NAMED_CHANGES)}")
        if self.removed:
            parts.append(f"lacks {some_of(self.removed, _MAX_NAMED_CHANGES)}")
        return ", and ".join(parts)


def comparable_operations(
    pair: RankPair,
) -> tuple[list[StepOperations], list[StepOperations]] | None:
    """Return both runs' operations by step, or None if they hide or hold different parts."""
    ours, theirs = _operations_by_step(pair.current), _operations_by_step(pair.good)
    if not ours or not theirs or ours[0].is_opaque != theirs[0].is_opaque:
        return None
    has_other_parameters = ours[0].is_cast.keys() != theirs[0].is_cast.keys()
    if has_other_parameters and not pair.runs.same_layout:  # they are other stages of a pipeline
        return None
    return ours, theirs


def changed_operations(
    pair: RankPair, ours: list[Counter[str]], theirs: list[Counter[str]], counts: bool
) -> OperationChanges:
    """Return the operations that are in each step of one run and in no step of the other.

    The data may steer those that come and go. With `counts`, an operation is also a change if each
    run has it equally often in all its steps, but the two numbers differ.
    """
    changes = OperationChanges([], [])
    same_layout = pair.runs.same_layout
    for name in dict.fromkeys(chain(*ours, *theirs)):
        is_custom_function = name.startswith("(")  # as wrappers insert them
        if not same_layout and (name in _USED_BY_LAYOUTS or is_custom_function):
            continue
        our_counts = {step[name] for step in ours}
        their_counts = {step[name] for step in theirs}
        if our_counts == {0} and 0 not in their_counts:
            changes.removed.append(name)
        elif their_counts == {0} and 0 not in our_counts:
            changes.added.append(name)
        elif counts and same_layout and len(our_counts) == len(their_counts) == 1:
            surplus = ours[0][name] - theirs[0][name]
            if surplus > 0:
                changes.added.append(f"{surplus} more {name}")
            elif surplus < 0:
                changes.removed.append(f"{-surplus} more {name}")
    return changes


def _operations_by_step(side: MatchedRank) -> list[StepOperations]:
    """Return the operations of the first step, and of each later one that has all its graphs."""
    graphs_by_step: dict[int, list[AutogradGraph]] = {}
    for graph in autograd_graphs(side.rank):
        graphs_by_step.setdefault(graph.backward.step, []).append(graph)
    found: list[StepOperations] = []
    for number, graphs in graphs_by_step.items():
        has_all_graphs = len(graphs) == len(side.rank.steps[number].of_kind(Kind.BACKWARD))
        if found and not has_all_graphs:
            continue
        # Micro-batches repeat one graph, and their number is another rule's matter.
        distinct = {_node_names(graph): graph for graph in graphs}
        operations = StepOperations(graphs[0].backward)
        for graph in distinct.values():
            _add_graph(operations, graph, side)
        found.append(operations)
    return found


def _node_names(graph: AutogradGraph) -> tuple[str, ...]:
    return tuple(node["name"] for node in graph.nodes)


def _add_graph(operations: StepOperations, graph: AutogradGraph, side: MatchedRank) -> None:
    in_model = _model_nodes(graph)
    for index, node in enumerate(graph.nodes):
        name = node_operation(node)
        if name == _CAST:
            operations.casts += 1
        if name.startswith(("Compiled", "Checkpoint")):
            operations.is_opaque = True
        for source, _ in node.get("edges", ()):
            if parameter := graph.nodes[source].get("parameter"):
                key = side.key((parameter[0], parameter[1]))
                operations.is_cast[key] = operations.is_cast.get(key, False) or name == _CAST
        if name == _LEAF or name in _REARRANGING:
            continue

        # The names of torch's own nodes end in a number, and those of custom functions do not.
        label = name if node["name"][-1].isdigit() else f"({name})"
        if "reduction" in node:
            label += f" ({node['reduction']})"
        counter = operations.of_model if index in in_model else operations.of_loss
        counter[label] += 1
        for source_node in graph.inputs(node, _REARRANGING):
            if parameter := source_node.get("parameter"):
                _, source_name = side.key((parameter[0], parameter[1]))
            else:
                source_name = node_operation(source_node)
            operations.wiring.add((source_name, name))


def _model_nodes(graph: AutogradGraph) -> set[int]:
    """Return the indices of the layers and all that feeds them. The other nodes are the loss."""
    pending = []
    for index, node in enumerate(graph.nodes):
        if not any(word in node["name"].lower() for word in _LAYER_WORDS):
            continue
        if any(node_operation(source) == _LEAF for source in graph.inputs(node, _REARRANGING)):
            pending.append(index)
    found = set(pending)
    while pending:
        for source, _ in graph.nodes[pending.pop()].get("edges", ()):
            if source not in found:
                found.add(source)
                pending.append(source)
    return found
