"""Tells which parameters and models of one run are which of another's.

`match_parameters` pairs two sets of names, for `trace diff` and for `check --against`. The latter
also has to choose which models to pair, with `match_models`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from enum import Enum, auto
from typing import NamedTuple

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

Shapes = Mapping[str, tuple[int, ...]]  # of a model's whole parameters, in its order

# Two models of one of these classes may have nothing to do with each other.
_GENERIC_CLASSES = ("Sequential", "Linear")
# The first forward passes of each rank show which source files call the models.
_FORWARDS_LOOKED_AT = 8


class Renaming(Enum):
    """How a parameter may have been renamed between two runs."""

    NONE = auto()
    # One program holds the model inside another module, as Lightning's `model.` shows.
    PREFIX = auto()
    # In any way, as by a wrapper or a shifted index. Shapes and positions then tell.
    ANY = auto()


class NameMatch(NamedTuple):
    """The parameters that two sides have in common."""

    names: dict[str, str]  # from their name to ours
    our_prefix: str = ""  # which our names have and theirs lack
    their_prefix: str = ""


def match_parameters(ours: Shapes, theirs: Shapes, renaming: Renaming) -> NameMatch:
    """Pair parameters by name, and then those that were renamed in the way that is allowed."""
    our_prefix = their_prefix = ""
    if renaming is Renaming.PREFIX:
        our_prefix, their_prefix = _extra_prefixes(ours, theirs)
    our_names = {name.removeprefix(our_prefix): name for name in ours}
    names = {}
    for name in theirs:
        if (our_name := our_names.get(name.removeprefix(their_prefix))) is not None:
            names[name] = our_name
    if renaming is Renaming.ANY:
        names = _with_renamed(ours, theirs, names)
    return NameMatch(names, our_prefix, their_prefix)


def _extra_prefixes(ours: Collection[str], theirs: Collection[str]) -> tuple[str, str]:
    """Return the shortest prefix, of one side only, without which the sides share a name."""
    for prefix in _common_prefixes(ours):
        if any(name.removeprefix(prefix) in theirs for name in ours):
            return prefix, ""
    for prefix in _common_prefixes(theirs):
        if any(name.removeprefix(prefix) in ours for name in theirs):
            return "", prefix
    return "", ""


def _common_prefixes(names: Collection[str]) -> list[str]:
    """Return the module paths with which all names begin, such as "", "model." and "model.net."."""
    prefixes = [""]
    for module in min(names, default="").split(".")[:-1]:
        prefix = f"{prefixes[-1]}{module}."
        if not all(name.startswith(prefix) for name in names):
            break
        prefixes.append(prefix)
    return prefixes


def _with_renamed(ours: Shapes, theirs: Shapes, namesakes: dict[str, str]) -> dict[str, str]:
    """Add the pairs that have the same shape and the same position among the unpaired."""
    if ours.keys() != theirs.keys() and list(ours.values()) == list(theirs.values()):
        return dict(zip(theirs, ours, strict=True))
    # A shifted index can give a name to another kind of layer, with other dimensions.
    names = {name: name for name in namesakes if len(ours[name]) == len(theirs[name])}
    our_rest = [name for name in ours if name not in names]
    their_rest = [name for name in theirs if name not in names]
    our_forms = [(name.rpartition(".")[2], ours[name]) for name in our_rest]
    their_forms = [(name.rpartition(".")[2], theirs[name]) for name in their_rest]
    matcher = SequenceMatcher(None, their_forms, our_forms, autojunk=False)
    for block in matcher.get_matching_blocks():
        for offset in range(block.size):
            names[their_rest[block.a + offset]] = our_rest[block.b + offset]
    return names


@dataclass(frozen=True)
class ParameterMatch:
    """Maps a good run's names to the checked run's. Models go by the names that all ranks share."""

    models: dict[str, str]
    parameters: dict[TensorKey, TensorKey]


class _ModelPair(NamedTuple):
    ours: str
    theirs: str
    names: dict[str, str]  # of the parameters, from theirs to ours
    similarity: float


def match_models(run: Run, good: Run) -> ParameterMatch:
    """Pair the models of two runs, the most similar first, and the parameters of each pair.

    Raises TraceError if the runs have no model in common.
    """
    ours, theirs = model_shapes(run), model_shapes(good)
    sources = _calling_source_digests(run)
    is_same_program = bool(sources) and sources == _calling_source_digests(good)
    candidates = []
    for our_model, our_shapes in ours.items():
        for their_model, their_shapes in theirs.items():
            names = match_parameters(our_shapes, their_shapes, Renaming.ANY).names
            is_related = is_same_program or _is_same_specific_class(our_model, their_model)
            if similarity := _similarity(our_shapes, their_shapes, names, is_related):
                candidates.append(_ModelPair(our_model, their_model, names, similarity))

    models: dict[str, str] = {}
    parameters: dict[TensorKey, TensorKey] = {}
    for pair in sorted(candidates, key=lambda pair: (-pair.similarity, pair.ours != pair.theirs)):
        if pair.theirs in models or pair.ours in models.values():
            continue
        models[pair.theirs] = pair.ours
        for their_name, our_name in pair.names.items():
            parameters[pair.theirs, their_name] = (pair.ours, our_name)
    if ours and not models:
        raise TraceError(
            f"{good.path} is no good run for {run.path}: it has {_describe_largest(theirs)}, "
            f"which is unrelated to {_describe_largest(ours)}"
        )
    return ParameterMatch(models, parameters)


def _similarity(ours: Shapes, theirs: Shapes, names: dict[str, str], is_related: bool) -> float:
    """Return the share of the parameters that two models have in common, or 0 if under half.

    Other data changes some sizes, so a parameter with another shape can count half. A trial run
    has fewer layers, so of related models half of the smaller one is enough.
    """
    common = 0.0
    for their_name, our_name in names.items():
        our_shape, their_shape = ours[our_name], theirs[their_name]
        if our_shape == their_shape:
            common += 1
        elif is_related or any(a == b for a, b in zip(our_shape, their_shape, strict=True)):
            common += 0.5
    fewer, more = sorted([len(ours), len(theirs)])
    needed = (fewer if is_related else more) / 2
    return common / more if common >= needed else 0.0


def _is_same_specific_class(ours: str, theirs: str) -> bool:
    return _class_of(ours) == _class_of(theirs) and _class_of(ours) not in _GENERIC_CLASSES


def _class_of(model: str) -> str:
    return model.partition("#")[0].removeprefix("FSDP")


def _calling_source_digests(run: Run) -> set[str]:
    """Return the SHA-256 digests of the source files that call the models."""
    files: set[str] = set()
    for rank in run.ranks.values():
        for forward in rank.of_kind(Kind.FORWARD)[:_FORWARDS_LOOKED_AT]:
            files.update(frame.file for frame in forward.stack)
    sources = [run.source(file) for file in files]
    return {source["sha256"] for source in sources if source and "sha256" in source}


def _describe_largest(models: Mapping[str, Shapes]) -> str:
    if not models:
        return "no model"
    name = max(models, key=lambda model: len(models[model]))
    first, shape = next(iter(models[name].items()))
    return f"{name} ({counted(len(models[name]), 'tensor')}, the first {first} {list(shape)})"


class FirstReading(NamedTuple):
    """A tensor as it was first read, with the call that read it."""

    tensor: RecordedTensor
    event: Event


@cached
def model_shapes(run: Run) -> dict[str, dict[str, tuple[int, ...]]]:
    """Return the shapes of each model's parameters. A rank may hold only a stage or a shard."""
    models: dict[str, dict[str, tuple[int, ...]]] = {}
    for rank in run.ranks.values():
        for (owner, name), (tensor, _) in first_weights(rank).items():
            shape = tuple(tensor.layout.get("whole_shape", tensor.layout["shape"]))
            models.setdefault(rank.shared_name(owner), {}).setdefault(name, shape)
    return models


@cached
def first_weights(rank: Rank) -> dict[TensorKey, FirstReading]:
    """Return each weight as it was first read."""
    return first_readings(rank, Role.WEIGHT, Role.UPDATED_WEIGHT)


def first_readings(rank: Rank, *roles: Role) -> dict[TensorKey, FirstReading]:
    """Return each tensor of these roles as it was first read, by the rank's own labels."""
    found: dict[TensorKey, FirstReading] = {}
    seen = set()  # a reading of as many tensors in the same slot brings no new one
    for event in rank.events:
        if event.kind == Kind.EXIT:
            continue
        for reading in event.readings:
            if reading.role not in roles or (reading.slot, reading.count) in seen:
                continue
            seen.add((reading.slot, reading.count))
            for name, tensor in reading.tensors().items():
                found.setdefault((reading.owner, name), FirstReading(tensor, event))
    return found
