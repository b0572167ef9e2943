"""Compares two runs step by step by the names of their tensors, however each is spread over ranks.

Each step compares the weights before it, its gradients, its global batch, its hyperparameters and
the weights after it. Activations and losses depend on the layout, and are not compared.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from ranktrace._analyzer.compare.distance import TensorDifferences, unknown_as_largest
from ranktrace._analyzer.compare.divergence import (
    UPDATE_VERBS,
    ComparisonNote,
    ComparisonSite,
    Divergence,
    Observation,
    RankEvent,
    ValuesCompared,
    kind_of_role,
)
from ranktrace._analyzer.compare.hyperparameters import distinct_groups, first_change_in_any_order
from ranktrace._analyzer.compare.unsharded import (
    TensorGap,
    UnshardedTensor,
    joint_distance,
    tensor_gap,
)
from ranktrace._analyzer.diff.layouts.comparable import ComparableTensors
from ranktrace._analyzer.diff.layouts.global_batch import batch_mismatch, global_batch
from ranktrace._analyzer.diff.layouts.step_view import AssembledTensors, RunScope, StepView
from ranktrace._analyzer.diff.result import StepDistances
from ranktrace._analyzer.diff.tolerance import DiffTolerance, RunNoise, WeightGap
from ranktrace._analyzer.trace.steps import StepEnding
from ranktrace._analyzer.words import span_of
from ranktrace._tracer.format.vocabulary import Kind, Role


class NamedComparison(NamedTuple):
    """What a comparison by name has found."""

    observations: list[Observation]
    distances: list[StepDistances]  # of every step, also within the tolerance
    noise: RunNoise  # the same by tensor, for use as the tolerance of another comparison


class _TensorPair(NamedTuple):
    ours: UnshardedTensor | None  # only a gradient may be absent
    theirs: UnshardedTensor | None
    gap: TensorGap


_TensorPairs = dict[str, _TensorPair]


def compare_by_name(
    ours: RunScope,
    theirs: RunScope,
    tolerance: DiffTolerance,
    sides: tuple[str, str],
    known: Sequence[Divergence] = (),
) -> NamedComparison:
    """Compare all steps that both runs have. `known` are the divergences from before the first."""
    return _StepComparer(ComparableTensors(ours, theirs, sides), tolerance, known).compare()


class _StepComparer:
    """Goes through the steps in order, and carries along what the tolerance needs to know."""

    def __init__(
        self, comparable: ComparableTensors, tolerance: DiffTolerance, known: Sequence[Divergence]
    ) -> None:
        self._distances: list[StepDistances] = []
        self._noise = RunNoise()
        self._divergent_steps = {divergence.step for divergence in known}  # so far
        self._comparable = comparable
        self._tolerance = tolerance
        self._unread_steps: list[int] = []  # they were paused, or their detail was dropped
        self._latest_weights: _TensorPairs = {}
        self._travelled: dict[str, float] = defaultdict(float)  # by weight
        self._pure_rounding: set[str] = set()  # whose gradient has been nothing but rounding

    def compare(self) -> NamedComparison:
        observations = []
        for observation in self._compare_all_steps():
            observations.append(observation)
            if isinstance(observation, Divergence):
                self._divergent_steps.add(observation.step)
        return NamedComparison(observations, self._distances, self._noise)

    def _compare_all_steps(self) -> Iterator[Observation]:
        if unmatched := self._comparable.unmatched_parameter():
            yield unmatched
        for offset in range(self._comparable.step_count):
            yield from self._compare_step(offset)
        yield from self._comparable.notes()
        if self._unread_steps:
            steps = span_of(self._unread_steps, "step", 6)
            yield ComparisonNote(f"Not compared: {steps}, whose fingerprints a trace lacks.")

    def _compare_step(self, offset: int) -> Iterator[Observation]:
        ours, theirs = self._comparable.ours.view(offset), self._comparable.theirs.view(offset)

        before = self._pair(ours.weights_before, theirs.weights_before)
        # Without an optimizer, the update shows only in the weights of the next forward pass.
        if offset > 0 and ours.rank.steps[ours.number - 1].ending == StepEnding.BY_HAND:
            self._add_travel(before)
        yield from self._compare_weights(before, offset)

        gradients = self._pair(ours.gradients, theirs.gradients, absent_is_zero=True)
        gradient_gaps = _gaps(gradients)
        self._pure_rounding |= self._tolerance.gradients_of_pure_rounding(gradient_gaps)
        yield from self._observe(gradients, self._tolerance.gradients_beyond(gradient_gaps, offset))
        yield from self._compare_samples(ours, theirs, offset)
        yield from self._compare_updates(ours, theirs)

        after = self._pair(_weights_after(ours, theirs), _weights_after(theirs, ours))
        self._add_travel(after)
        yield from self._compare_weights(after, offset)

        if ours.step.ending == StepEnding.UPDATE and not (before or gradients or after):
            self._unread_steps.append(ours.number)
        weight_gaps = _gaps(after or before)
        self._noise.add_step(gradient_gaps, weight_gaps)
        self._distances.append(
            StepDistances(
                ours.number, _distance_if_any(gradient_gaps), _distance_if_any(weight_gaps)
            )
        )

    def _pair(
        self, ours: AssembledTensors, theirs: AssembledTensors, *, absent_is_zero: bool = False
    ) -> _TensorPairs:
        pairs = {}
        for name in self._comparable.names(ours, theirs, absent_is_zero=absent_is_zero):
            pairs[name] = _furthest_pair(ours.versions.get(name), theirs.versions.get(name))
        return pairs

    def _may_step_at_random(self, name: str, gap: TensorGap) -> bool:
        # A part of a vector can be without gradient too, as in a joint query, key and value bias.
        return name in self._pure_rounding or gap.is_of_a_vector

    def _add_travel(self, weights: _TensorPairs) -> None:
        """Add how far each weight has moved since it was last seen."""
        for name, now in weights.items():
            if last := self._latest_weights.get(name):
                moves = (
                    tensor_gap(last.ours, now.ours).size,
                    tensor_gap(last.theirs, now.theirs).size,
                )
                is_random = self._may_step_at_random(name, now.gap)
                self._travelled[name] += max(moves) if is_random else min(moves)

    def _compare_weights(self, pairs: _TensorPairs, offset: int) -> Iterator[Observation]:
        weights = {}
        for name, (ours, theirs, gap) in pairs.items():
            assert ours is not None
            assert theirs is not None
            # The names sort by precision: bfloat16, float16, float32, float64.
            coarser_dtype = min(ours.dtype, theirs.dtype)
            is_random = self._may_step_at_random(name, gap)
            weights[name] = WeightGap(gap, coarser_dtype, self._travelled[name], is_random)
        self._latest_weights |= pairs
        yield from self._observe(pairs, self._tolerance.weights_beyond(weights, offset))

    def _compare_samples(
        self, ours: StepView, theirs: StepView, offset: int
    ) -> Iterator[Observation]:
        our_batch, their_batch = global_batch(ours), global_batch(theirs)
        if not our_batch or not their_batch:
            return
        mismatch = batch_mismatch(our_batch, their_batch, self._tolerance.limit(offset))
        # A mismatch that may be only padding counts if something else differs in this step too.
        if mismatch and not mismatch.is_certain and ours.number not in self._divergent_steps:
            return
        yield ValuesCompared(Role.SAMPLE, our_batch.size)
        if mismatch:
            call, values = our_batch.forwards[0], (mismatch.ours, mismatch.theirs)
            yield Divergence(ours.rank.number, call, Role.SAMPLE, "global batch", values=values)

    def _compare_updates(self, ours: StepView, theirs: StepView) -> Iterator[Observation]:
        if not ours.step.updates or not theirs.step.updates:
            return
        rank, call = ours.rank.number, ours.step.updates[0].outermost_step
        if ours.step.ending != theirs.step.ending:
            verbs = UPDATE_VERBS[ours.step.ending], UPDATE_VERBS[theirs.step.ending]
            yield ComparisonSite(rank, call).call_divergence(*verbs)
            return
        our_groups = distinct_groups(ours.steps.values())
        their_groups = distinct_groups(theirs.steps.values())
        yield ValuesCompared(Role.HYPERPARAMETER, sum(map(len, our_groups)))
        change = first_change_in_any_order(our_groups, their_groups, exact=self._tolerance.is_exact)
        if change is None:
            return
        # The line that tells most is that of the scheduler, if it set the rate.
        their_call = theirs.step.updates[0].outermost_step
        scheduler_steps = theirs.step.of_kind(Kind.SCHEDULER_STEP)
        if change.name.endswith("lr") and scheduler_steps:
            their_call = scheduler_steps[-1]
        yield Divergence(
            rank,
            call,
            Role.HYPERPARAMETER,
            change.name,
            change.distance,
            values=(change.old, change.new),
            other=RankEvent(theirs.rank, their_call),
            side=1,
        )

    def _observe(self, pairs: _TensorPairs, beyond: list[str]) -> Iterator[Observation]:
        """Count some weights or gradients, and yield a divergence for those `beyond` the limit."""
        ours = {name: pair.ours for name, pair in pairs.items() if pair.ours}
        if not ours:
            return
        shards = [tensor.first_shard for tensor in ours.values()]
        rank, event, reading, _ = min(shards, key=lambda shard: shard.rank.number)
        kind = kind_of_role(reading.role)
        yield ValuesCompared(kind, len(pairs))
        if not beyond:
            return

        gaps = _gaps(pairs)
        candidates = [name for name in beyond if name not in self._pure_rounding] or beyond
        chosen = _most_telling({name: gaps[name] for name in candidates}, kind)
        distances = {name: gaps[name].distance for name in beyond}
        theirs = {name: pair.theirs for name, pair in pairs.items() if pair.theirs}
        other = None
        if chosen in theirs:
            other = RankEvent(theirs[chosen].first_shard.rank, theirs[chosen].first_shard.event)
        # Only the first divergence is looked at closely, so later ones need not keep tensors.
        may_be_first = all(step >= event.step for step in self._divergent_steps)
        yield Divergence(
            rank.number,
            event,
            reading.role,
            chosen,
            distances[chosen],
            TensorDifferences(distances, len(pairs), joint_distance(gaps.values())),
            other=other,
            unsharded=(ours, theirs) if may_be_first else None,
        )


def _weights_after(view: StepView, other: StepView) -> AssembledTensors:
    """Return a step's updated weights, and unchanged those that only the other side updates."""
    after, before = view.weights_after, view.weights_before.versions
    if not after.versions:
        return after
    unchanged = (other.weights_after.versions.keys() & before.keys()) - after.versions.keys()
    versions = after.versions | {name: before[name] for name in sorted(unchanged)}
    return AssembledTensors(versions, after.incomplete)


def _furthest_pair(
    ours: list[UnshardedTensor] | None, theirs: list[UnshardedTensor] | None
) -> _TensorPair:
    """Of the versions of one tensor on each side, return the two that are furthest apart."""
    if ours and theirs and len(ours) == len(theirs):
        # Replicas that disagree in the same way on both sides are no difference between the sides.
        pairs = [_TensorPair(a, b, tensor_gap(a, b)) for a, b in zip(ours, theirs, strict=True)]
    else:
        absent: list[UnshardedTensor | None] = [None]
        combinations = product(ours or absent, theirs or absent)
        pairs = [_TensorPair(a, b, tensor_gap(a, b)) for a, b in combinations]
    return max(pairs, key=lambda pair: unknown_as_largest(pair.gap.size))


def _most_telling(gaps: Mapping[str, TensorGap], kind: str) -> str:
    """Choose the tensor after which a divergence is named."""
    if kind != "gradient":
        return max(gaps, key=lambda name: unknown_as_largest(gaps[name].size))
    # Of the furthest gradients, take the layer that backward reaches first: the rest may follow.
    distances = {name: unknown_as_largest(gap.distance) for name, gap in gaps.items()}
    largest = max(distances.values())
    furthest = [name for name, distance in distances.items() if distance >= largest / 2]
    last_layer = _layer_of(furthest[-1])
    in_last_layer = [name for name in furthest if _layer_of(name) == last_layer]
    return in_last_layer[0]


def _layer_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _gaps(pairs: _TensorPairs) -> dict[str, TensorGap]:
    return {name: pair.gap for name, pair in pairs.items()}


def _distance_if_any(gaps: Mapping[str, TensorGap]) -> float | None:
    return None if all(gap.same_bits for gap in gaps.values()) else joint_distance(gaps.values())
