"""The operations behind the losses of the first steps: the model's, and the loss's own."""

from collections import Counter
from dataclasses import dataclass, field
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

CAST = "ToCopy"
_LEAF = "AccumulateGrad"
_REARRANGING = frozenset(
    "Alias AsStrided Clone Expand Permute ReshapeAlias Squeeze T Transpose Unsqueeze UnsafeView "
    f"View _DDPSink {CAST}".split()
)
_PICKING = frozenset({"Select", "Slice", "Split", "SplitWithSizes", "Unbind"})
_ARITHMETIC = frozenset({"Add", "Div", "Mul"})
_LAYERS = ("mm", "conv", "embedding", "norm", "linear", "rnn", "compiled", "checkpoint")


@dataclass
class StepOperations:
    """Of one step."""

    backward: Event
    of_loss: Counter[str] = field(default_factory=Counter)
    of_model: Counter[str] = field(default_factory=Counter)
    wiring: set[tuple[str, str]] = field(default_factory=set)  # what feeds what
    casts: int = 0
    is_cast: dict[TensorKey, bool] = field(default_factory=dict)  # each parameter, before its use
    is_opaque: bool = False  # a compiled or checkpointed part hides its operations


class OperationChanges(NamedTuple):
    added: list[str]
    removed: list[str]

    def __bool__(self) -> bool:
        return bool(self.added or self.removed)

    def __str__(self) -> str:
        parts = [(verb, names) for verb, names in zip(("has", "lacks"), self, strict=True) if names]
        return ", and ".join(f"{verb} {some_of(names, 3)}" for verb, names in parts)


def comparable_operations(
    pair: RankPair,
) -> tuple[list[StepOperations], list[StepOperations]] | None:
    """By step. None where the runs hide or hold different parts."""
    ours, theirs = _by_step(pair.ours), _by_step(pair.theirs)
    if not (ours and theirs) or ours[0].is_opaque != theirs[0].is_opaque:
        return None
    if not pair.runs.same_layout and ours[0].is_cast.keys() != theirs[0].is_cast.keys():
        return None  # other stages of a pipeline
    return ours, theirs


def changed_operations(
    pair: RankPair, ours: list[Counter[str]], theirs: list[Counter[str]], counts: bool
) -> OperationChanges:
    """What is in each step of one run and in none of the other: data may steer the rest."""
    found = OperationChanges([], [])
    for name in dict.fromkeys(name for each in ours + theirs for name in each):
        a, b = ({each[name] for each in side} for side in (ours, theirs))
        # Averaging over ranks and over micro-batches is done by the layout's own arithmetic.
        if not pair.runs.same_layout and (
            name in _ARITHMETIC or name in _PICKING or "(" in name[:1]
        ):
            continue
        if a == {0} and 0 not in b:
            found.removed.append(name)
        elif b == {0} and 0 not in a:
            found.added.append(name)
        elif counts and pair.runs.same_layout and len(a) == len(b) == 1 and a != b:
            more = max(a) - max(b)
            found[more < 0].append(f"{abs(more)} more {name}")
    return found


def _by_step(side: MatchedRank) -> list[StepOperations]:
    steps: dict[int, list[AutogradGraph]] = {}
    for graph in autograd_graphs(side.rank):
        steps.setdefault(graph.backward.step, []).append(graph)
    found: list[StepOperations] = []
    for number, of_step in steps.items():
        is_whole = len(of_step) == len(side.rank.steps[number].of_kind(Kind.BACKWARD))
        if is_whole or not found:
            found.append(StepOperations(of_step[0].backward))
            # Micro-batches repeat one graph, and their number is another matter.
            for graph in {tuple(n["name"] for n in each.nodes): each for each in of_step}.values():
                _count(side, graph, found[-1])
    return found


def _count(side: MatchedRank, graph: AutogradGraph, into: StepOperations) -> None:
    in_model = _of_the_model(graph)
    for number, node in enumerate(graph.nodes):
        name = node_operation(node)
        into.casts += name == CAST
        into.is_opaque |= name.startswith(("Compiled", "Checkpoint"))
        for child in (graph.nodes[each] for each, _ in node.get("edges", ())):
            if "parameter" in child:
                key = side.key(tuple(child["parameter"]))
                into.is_cast[key] = into.is_cast.get(key, False) or name == CAST
        if name == _LEAF or name in _REARRANGING:
            continue
        # torch numbers its own nodes. The others are custom functions, as wrappers insert them.
        label = name if node["name"][-1].isdigit() else f"({name})"
        label += f" ({node['reduction']})" if "reduction" in node else ""
        (into.of_model if number in in_model else into.of_loss)[label] += 1
        for child in graph.inputs(node, tuple(_REARRANGING)):
            source = side.key(tuple(child["parameter"]))[1] if "parameter" in child else ""
            into.wiring.add((source or node_operation(child), name))


def _of_the_model(graph: AutogradGraph) -> set[int]:
    """The layers and all below them. What lies between the last layer and the root is the loss."""
    pending = [
        number
        for number, node in enumerate(graph.nodes)
        if any(word in node["name"].lower() for word in _LAYERS)
        and any(node_operation(each) == _LEAF for each in graph.inputs(node, tuple(_REARRANGING)))
    ]
    found = set(pending)
    while pending:
        for number, _ in graph.nodes[pending.pop()].get("edges", ()):
            if number not in found:
                found.add(number)
                pending.append(number)
    return found
