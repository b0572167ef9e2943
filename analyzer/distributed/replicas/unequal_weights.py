"""Finds gradients that a program averages among ranks whose weights for them differ.

Such ranks are never inferred to be replicas, so no sync point shows the fault. Either they were
meant to be replicas (`replicas-diverged`), or they hold different parts of a model and should not
average at all (`gradients-averaged-across-models`).
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ranktrace._analyzer.distributed.collectives import carries_tensors
from ranktrace._analyzer.distributed.data_parallel import opening_steps
from ranktrace._analyzer.trace.cache import cached, cross_rank_summary
from ranktrace._analyzer.trace.events import CollectiveEvent, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

# The fault is in how the program sets up its ranks, so it shows at the start of a segment.
_STEPS_TO_SEARCH = 8


@dataclass(frozen=True)
class UnequalWeights:
    """A step in which some ranks differ in some parameters."""

    steps: dict[int, Step]  # by rank
    hashes: dict[str, dict[int, int]]  # of the tensors that differ, by name and rank
    is_tie: bool = False  # each rank has the tensor under another name, which `hashes` joins

    @property
    def step(self) -> Step:
        """The lowest rank's step."""
        return next(iter(self.steps.values()))

    @property
    def is_of_shards(self) -> bool:
        """Whether the ranks exchange activations, and so hold parts of one model."""
        if self.is_tie:
            return False
        forward = self.step.of_kind(Kind.FORWARD)[0]
        backward = self.step.of_kind(Kind.BACKWARD)[0]
        calls = between(self.step.of_kind(Kind.COLLECTIVE), forward.seq, backward.seq)
        return any(map(carries_tensors, calls))

    @property
    def reduction(self) -> CollectiveEvent | None:
        """The step's first all-reduce after its backward passes, or else its last all-reduce."""
        calls = [
            call for call in self.step.of_kind(Kind.COLLECTIVE) if call.subject == "all_reduce"
        ]
        after_backward = between(calls, self.step.of_kind(Kind.BACKWARD)[-1].last_seq)
        if after_backward:
            return after_backward[0]
        return calls[-1] if calls else None


class _ParameterHashes(NamedTuple):
    """The hashes of one undeclared parameter in one update."""

    model: str  # its shared name
    name: str
    weight: int
    local_gradient: int
    applied_gradient: int


@cached
def first_averaging_of_unequal_weights(run: Run) -> UnequalWeights | None:
    """Return the first step that applies equal gradients to unequal weights.

    The local gradients must differ too, which shows that the applied ones were averaged.
    """
    numbers: set[int] = set()
    for rank in run.ranks.values():
        numbers.update(_opening_hashes(rank))
    for number in sorted(numbers):
        # Tied weights that part later were equal once, which `ties.py` deals with.
        for is_tie in [False] if number else [False, True]:
            weights = _unequal_among(_with_one_gradient(run, number, is_tie=is_tie))
            if weights:
                ranks = sorted(set[int]().union(*weights.values()))
                return UnequalWeights(_steps_numbered(run, ranks, number), weights, is_tie)
    return None


def _with_one_gradient(run: Run, step: int, *, is_tie: bool) -> list[dict[int, _ParameterHashes]]:
    """Return, by rank, parameters that get the same gradient: of one name, or else of several."""
    by_name: dict[tuple[str, str, int], dict[int, _ParameterHashes]] = defaultdict(dict)
    for rank in run.ranks.values():
        for each in _opening_hashes(rank).get(step, ()):
            by_name[each.model, each.name, each.applied_gradient][rank.number] = each
    if not is_tie:
        return list(by_name.values())
    by_gradient: dict[int, list[dict[int, _ParameterHashes]]] = defaultdict(list)
    for (_, _, gradient), by_rank in by_name.items():
        by_gradient[gradient].append(by_rank)
    ties = []
    for namesakes in by_gradient.values():
        joined = {number: each for by_rank in namesakes for number, each in by_rank.items()}
        # Two parameters of one rank may have one gradient, as the two biases of an LSTM do.
        if len(namesakes) > 1 and len(joined) == sum(map(len, namesakes)):
            ties.append(joined)
    return ties


def _unequal_among(groups: list[dict[int, _ParameterHashes]]) -> dict[str, dict[int, int]]:
    unequal = {}
    for by_rank in groups:
        weights = {number: each.weight for number, each in by_rank.items()}
        local_gradients = {each.local_gradient for each in by_rank.values()}
        if len(set(weights.values())) > 1 and len(local_gradients) > 1:
            names = dict.fromkeys(each.name for each in by_rank.values())
            unequal[" / ".join(names)] = weights
    return unequal


def unequal_gradients_before(run: Run, unequal: UnequalWeights) -> UnequalWeights | None:
    """Return the step before `unequal`, if it applied different gradients to still equal weights.

    The result's `hashes` are those of the gradients.
    """
    previous = unequal.step.number - 1
    if previous < 0:
        return None
    by_parameter: dict[tuple[str, str], dict[int, _ParameterHashes]] = defaultdict(dict)
    for number in unequal.steps:
        for each in _opening_hashes(run.ranks[number]).get(previous, ()):
            if number in unequal.hashes.get(each.name, ()):
                by_parameter[each.model, each.name][number] = each

    gradients = {}
    for (_, name), by_rank in by_parameter.items():
        has_all_ranks = by_rank.keys() == unequal.hashes[name].keys()
        weights = {each.weight for each in by_rank.values()}
        applied = {number: each.applied_gradient for number, each in by_rank.items()}
        if has_all_ranks and len(weights) == 1 and len(set(applied.values())) > 1:
            gradients[name] = applied
    if gradients.keys() != unequal.hashes.keys():
        return None
    return UnequalWeights(_steps_numbered(run, unequal.steps, previous), gradients)


def _steps_numbered(run: Run, ranks: Iterable[int], step: int) -> dict[int, Step]:
    return {number: run.ranks[number].steps[step] for number in ranks}


@cross_rank_summary
def _opening_hashes(rank: Rank) -> dict[int, list[_ParameterHashes]]:
    steps = opening_steps(rank, _STEPS_TO_SEARCH)
    return {step.number: list(_parameter_hashes(rank, step)) for step in steps}


def _parameter_hashes(rank: Rank, step: Step) -> Iterator[_ParameterHashes]:
    weights: dict[TensorKey, int] = {}
    for forward in reversed(step.of_kind(Kind.FORWARD)):  # so that the first reading counts
        for reading in forward.readings_of(Role.WEIGHT):
            if not reading.replicas:
                weights |= reading.column("hash")
    if not weights:
        return

    for update in step.updates:
        backward = step.last_before(update.call, Kind.BACKWARD)
        if backward is None:
            continue
        local = backward.column(Role.LOCAL_GRADIENT, "hash")
        norms = update.gradients("norm")
        largest = update.gradients("max_abs")
        for key, applied in update.gradients("hash").items():
            # A gradient with one nonzero element may be equal by chance, once it is clipped.
            if key in weights and key in local and norms[key] > largest[key] > 0:
                owner, name = key
                model = rank.shared_name(owner)
                yield _ParameterHashes(model, name, weights[key], local[key], applied)
