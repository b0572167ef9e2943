"""Gradients that a program averages among ranks whose weights for them differ."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ranktrace._analyzer.distributed.collectives import carries_tensors
from ranktrace._analyzer.distributed.data_parallel import opening_steps
from ranktrace._analyzer.trace.cache import cached, cross_rank_summary
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

_STEPS_LOOKED_AT = 8
_Gradient = tuple[tuple[str, str, int], tuple[int, int]]


@dataclass(frozen=True)
class UnequalWeights:
    steps: dict[int, Step]  # by rank
    hashes: dict[str, dict[int, int]]  # of the weights that differ, by name and rank

    @property
    def step(self) -> Step:
        return next(iter(self.steps.values()))

    @property
    def is_of_shards(self) -> bool:
        """Ranks that exchange activations hold parts of one model. Others mean to be replicas."""
        first = self.step.of_kind(Kind.FORWARD)[0]
        backward = self.step.of_kind(Kind.BACKWARD)[0]
        calls = self.step.of_kind(Kind.COLLECTIVE)
        return any(first.seq < call.seq < backward.seq and carries_tensors(call) for call in calls)

    @property
    def reduction(self) -> Event | None:
        calls = [
            call for call in self.step.of_kind(Kind.COLLECTIVE) if call.subject == "all_reduce"
        ]
        end = self.step.of_kind(Kind.BACKWARD)[-1].last_seq
        return next((call for call in calls if call.seq > end), next(reversed(calls), None))


@cached
def first_averaging_of_unequal_weights(run: Run) -> UnequalWeights | None:
    """Where equal gradients are applied, although the weights and the local gradients differ."""
    numbers = {number for rank in run.ranks.values() for number in _first_gradients(rank)}
    for number in sorted(numbers):
        sharers: dict[tuple[str, str, int], dict[int, tuple[int, int]]] = defaultdict(dict)
        for rank in run.ranks.values():
            for key, own in _first_gradients(rank).get(number, ()):
                sharers[key][rank.number] = own
        weights = {
            name: {rank: weight for rank, (weight, _) in by_rank.items()}
            for (_, name, _), by_rank in sharers.items()
            if all(len(set(values)) > 1 for values in zip(*by_rank.values(), strict=True))
        }
        if ranks := sorted({rank for each in weights.values() for rank in each}):
            return UnequalWeights({rank: run.ranks[rank].steps[number] for rank in ranks}, weights)
    return None


def unequal_gradients_before(run: Run, blend: UnequalWeights) -> UnequalWeights | None:
    """The step before, if its ranks still had equal weights, and applied different gradients.

    `hashes` are then those of the gradients.
    """
    if (number := blend.step.number - 1) < 0:
        return None
    seen: dict[tuple[str, str], dict[int, tuple[int, int]]] = defaultdict(dict)
    for rank in blend.steps:
        before = _first_gradients(run.ranks[rank]).get(number, ())
        for (model, name, applied), (weight, _) in before:
            if rank in blend.hashes.get(name, ()):
                seen[model, name][rank] = weight, applied
    gradients = {}
    for (_, name), by_rank in seen.items():
        weights, applied_ones = map(set, zip(*by_rank.values(), strict=True))
        if by_rank.keys() == blend.hashes[name].keys() and len(weights) == 1 < len(applied_ones):
            gradients[name] = {rank: applied for rank, (_, applied) in by_rank.items()}
    if gradients.keys() != blend.hashes.keys():
        return None
    return UnequalWeights({rank: run.ranks[rank].steps[number] for rank in blend.steps}, gradients)


@cross_rank_summary
def _first_gradients(rank: Rank) -> dict[int, list[_Gradient]]:
    steps = opening_steps(rank, _STEPS_LOOKED_AT)
    return {step.number: list(_gradients(rank, step)) for step in steps}


def _gradients(rank: Rank, step: Step) -> Iterator[_Gradient]:
    """A parameter with its applied gradient's hash, then its weight's and its local gradient's."""
    weights: dict[TensorKey, int] = {}
    for forward in reversed(step.of_kind(Kind.FORWARD)):
        for reading in forward.readings_of(Role.WEIGHT):
            weights |= {} if reading.replicas else reading.column("hash")
    for update in step.updates:
        backward = step.last_before(update.call, Kind.BACKWARD)
        local, norms = (
            backward.column(Role.LOCAL_GRADIENT, "hash") if backward else {},
            update.gradients("norm"),
        )
        sizes = update.gradients("max_abs")
        for key, applied in update.gradients("hash").items():
            # A gradient of one number, clipped, may be equal by chance.
            if key in weights and key in local and norms[key] > sizes[key] > 0:
                yield (rank.shared_name(key[0]), key[1], applied), (weights[key], local[key])
