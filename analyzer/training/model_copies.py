"""Works out which weights are a copy of trained ones: an average, a target network or a reference.

A copy is a model, or a submodule, that nothing trains. It is known by its values: some of its
tensors begin with the very bits of the source's, or all of them lie close to the source's. Names
serve only to pair the remaining tensors, by their places in the two modules.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.averages import sketch_distance
from ranktrace._analyzer.training.weight_history import (
    ModelHistory,
    TensorHistory,
    is_constant,
    model_histories,
)
from ranktrace._tracer.format.vocabulary import Kind, Role

# A program may make a model in every step. A fault in how it treats copies shows in the first ones.
_MAX_MODELS = 32
# The relative distance up to which two models are related. Independent ones are about 1.4 apart.
_RELATED_DISTANCE = 0.5


class TensorPair(NamedTuple):
    """A parameter of a copy, and its counterpart in the source."""

    name: str
    copy: TensorHistory
    source: TensorHistory

    @property
    def began_equal(self) -> bool:
        return self.copy.first.hash == self.source.first.hash


class ModelPart(NamedTuple):
    """A model or one of its submodules."""

    model: ModelHistory
    prefix: str  # of its parameters' names, with the final dot; empty for the whole model

    @property
    def tensors(self) -> dict[str, TensorHistory]:
        tensors = self.model.tensors
        return {name: tensor for name, tensor in tensors.items() if name.startswith(self.prefix)}


@dataclass(frozen=True)
class ModelCopy:
    """Untrained weights, and the trained ones that they were taken from."""

    copy: ModelPart
    source: ModelPart
    pairs: list[TensorPair]

    @property
    def is_inside_source(self) -> bool:
        """Whether one model holds both, as a policy holds its target network."""
        return self.copy.model is self.source.model

    @property
    def last_change(self) -> int | None:
        """The step in which the copy was last seen to change."""
        steps = [each.last_change for each in self.copy.tensors.values() if not each.is_trained]
        return max((step for step in steps if step is not None), default=None)

    @property
    def source_changes(self) -> range:
        """The steps from the first in which the source was seen changed to the last."""
        steps = []
        for tensor in self.source.tensors.values():
            if tensor.first_change is not None and tensor.last_change is not None:
                steps += [tensor.first_change, tensor.last_change]
        return range(min(steps), max(steps) + 1) if steps else range(0)


@cached
def model_copies(rank: Rank) -> list[ModelCopy]:
    """Return the copies that a rank has of the models that it trains."""
    declarations = rank.of_kind(Kind.MODEL)
    if len(declarations) < 2 and not _has_repeated_weights(rank):
        return []
    models = list(model_histories(rank).values())[:_MAX_MODELS]
    return find_copies(models, [model for model in models if model.is_trained])


def find_copies(models: Iterable[ModelHistory], sources: list[ModelHistory]) -> list[ModelCopy]:
    """Return the copies in `models` of those `sources` that change. They may be on other ranks."""
    copies = []
    for model in models:
        if model.is_trained:
            found = [each for source in sources for each in _copied_submodules(model, source)]
        else:
            found = [each for source in sources for each in _copy_by_equal_start(model, source)]
            found = found or list(_copy_by_closeness(model, sources))
        copies += [each for each in found if each.source_changes]
    return copies


def _has_repeated_weights(rank: Rank) -> bool:
    """Return whether the only model begins with two equal tensors, so that it may hold a copy."""
    for forward in rank.of_kind(Kind.FORWARD):
        tensors = forward.tensors(Role.WEIGHT)
        if tensors:
            hashes = [tensor.hash for tensor in tensors.values() if not is_constant(tensor)]
            return len(set(hashes)) < len(hashes)
    return False


def _copy_by_equal_start(model: ModelHistory, source: ModelHistory) -> Iterator[ModelCopy]:
    """Yield a whole model as a copy, if some of its tensors begin as the source's do."""
    pairs: dict[str, TensorPair] = {}
    for prefix, source_prefix in _matching_prefixes(model, source):
        for pair in _pairs_under(ModelPart(model, prefix), ModelPart(source, source_prefix)):
            pairs.setdefault(pair.name, pair)
    if pairs:
        yield ModelCopy(ModelPart(model, ""), ModelPart(source, ""), list(pairs.values()))


def _copied_submodules(model: ModelHistory, source: ModelHistory) -> Iterator[ModelCopy]:
    """Yield the wholly untrained submodules of a trained model that begin as trained ones do."""
    taken = set()
    for prefix, source_prefix in _matching_prefixes(model, source):
        part, original = ModelPart(model, prefix), ModelPart(source, source_prefix)
        if prefix in taken or any(tensor.is_trained for tensor in part.tensors.values()):
            continue
        if any(tensor.is_trained for tensor in original.tensors.values()):
            taken.add(prefix)
            yield ModelCopy(part, original, _pairs_under(part, original))


def _copy_by_closeness(model: ModelHistory, sources: list[ModelHistory]) -> Iterator[ModelCopy]:
    """An average that is first called late equals no state of its source, but ends near it."""
    ours = [tensor.last for tensor in model.tensors.values()]
    size = float(np.linalg.norm([tensor.norm for tensor in ours]))
    nearest, smallest_gap = None, _RELATED_DISTANCE * size
    for source in sources:
        if _shapes(source) != _shapes(model):
            continue
        firsts = [tensor.first for tensor in source.tensors.values()]
        lasts = [tensor.last for tensor in source.tensors.values()]
        gap = min(sketch_distance(ours, firsts), sketch_distance(ours, lasts))
        if gap < smallest_gap:
            nearest, smallest_gap = source, gap
    if nearest:
        counterparts = zip(model.tensors.items(), nearest.tensors.values(), strict=True)
        pairs = [TensorPair(name, copy, original) for (name, copy), original in counterparts]
        yield ModelCopy(ModelPart(model, ""), ModelPart(nearest, ""), pairs)


def _matching_prefixes(model: ModelHistory, source: ModelHistory) -> list[tuple[str, str]]:
    """Return how the names of tensors that begin equal differ, the commonest difference first."""
    names_by_hash = defaultdict(list)
    for name, tensor in source.tensors.items():
        if not is_constant(tensor.first):
            names_by_hash[tensor.first.hash].append(name)
    counts: Counter[tuple[str, str]] = Counter()
    for name, tensor in model.tensors.items():
        if tensor.is_trained:
            continue
        for source_name in names_by_hash.get(tensor.first.hash, ()):
            if model is not source or name != source_name:
                counts[_without_common_end(name, source_name)] += 1
    return [prefixes for prefixes, _ in counts.most_common()]


def _without_common_end(name: str, other: str) -> tuple[str, str]:
    """Return `("target.", "online.")` for `target.0.bias` and `online.0.bias`."""
    ours, theirs = name.split("."), other.split(".")
    if ours[-1] != theirs[-1]:
        return name, other
    while ours and theirs and ours[-1] == theirs[-1]:
        ours.pop()
        theirs.pop()
    return "".join(f"{part}." for part in ours), "".join(f"{part}." for part in theirs)


def _pairs_under(part: ModelPart, original: ModelPart) -> list[TensorPair]:
    pairs = []
    for name, tensor in part.tensors.items():
        source = original.model.tensors.get(original.prefix + name.removeprefix(part.prefix))
        if source and source.first.layout["shape"] == tensor.first.layout["shape"]:
            pairs.append(TensorPair(name, tensor, source))
    return pairs


def _shapes(model: ModelHistory) -> list[list[int]]:
    return [tensor.first.layout["shape"] for tensor in model.tensors.values()]
