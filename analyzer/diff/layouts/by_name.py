"""Two runs by the names of their tensors, step by step, however each is spread over ranks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple

from ranktrace._analyzer.compare.distance import TensorDifferences, unknown_as_largest
from ranktrace._analyzer.compare.unsharded import Gap, Whole, gap, joint_distance
from ranktrace._analyzer.diff.hyperparameters import first_change, groups_of
from ranktrace._analyzer.diff.layouts.comparable import Correspondence
from ranktrace._analyzer.diff.layouts.global_batch import global_batch, mismatch
from ranktrace._analyzer.diff.layouts.step_view import RunScope, StepView, Tensors
from ranktrace._analyzer.diff.result import (
    DiffResult,
    Divergence,
    RankEvent,
    StepDistances,
    kind_of_role,
)
from ranktrace._analyzer.diff.tolerance import DiffTolerance, Noise, Weight
from ranktrace._analyzer.trace.steps import StepEnding
from ranktrace._analyzer.words import span_of
from ranktrace._tracer.format.vocabulary import Kind, Role


class _Pair(NamedTuple):
    ours: Whole | None
    theirs: Whole | None
    gap: Gap


_Pairs = dict[str, _Pair]


def compare_by_name(
    comparison: DiffResult, ours: RunScope, theirs: RunScope, tolerance: DiffTolerance
) -> Noise:
    """Returns the distances that it saw, for use as another comparison's noise."""
    walk = _Walk(comparison, Correspondence(ours, theirs), tolerance)
    walk.names.report_unmatched(comparison)
    for number in range(walk.names.step_count):
        walk.compare_step(number)
    walk.names.report_left_out(comparison)
    if walk.unread:
        comparison.notes.append(
            f"Not compared: {span_of(walk.unread, 'step', 6)}, whose fingerprints a trace lacks."
        )
    return walk.noise


class _Walk:
    def __init__(
        self, comparison: DiffResult, names: Correspondence, tolerance: DiffTolerance
    ) -> None:
        self.comparison, self.names, self.tolerance = comparison, names, tolerance
        self.noise = Noise()
        self.unread: list[int] = []  # steps that were paused, or whose detail was dropped
        self._latest: _Pairs = {}  # the weights as they were last seen
        self._travelled: dict[str, float] = defaultdict(float)
        self._mere_rounding: set[str] = set()  # whose gradient has been nothing else

    def compare_step(self, number: int) -> None:
        a, b = (scope.view(number) for scope in self.names.scopes)
        before = self._pair(a.weights_before, b.weights_before)
        # Weights change before a forward pass only where no optimizer changes them.
        is_by_hand = number > 0 and a.rank.steps[a.number - 1].ending == StepEnding.BY_HAND
        self._compare_weights(before, number, is_update=is_by_hand)
        gradients = self._compare_gradients(a, b, number)
        self._compare_samples(a, b, number)
        self._compare_updates(a, b)
        after = self._pair(_after(a, b), _after(b, a))
        self._compare_weights(after, number, is_update=True)
        if a.step.ending == StepEnding.UPDATE and not (before or gradients or after):
            self.unread.append(a.number)
        gaps = _gaps(gradients), _gaps(after or before)
        self.noise.add(*gaps)
        distances = (_distance_if_any(each) for each in gaps)
        self.comparison.measured.append(StepDistances(a.number, *distances))

    def _pair(self, ours: Tensors, theirs: Tensors, *, absent_is_zero: bool = False) -> _Pairs:
        """Where replicas disagree, those that are furthest from the other side."""
        pairs = {}
        for name in self.names.comparable(ours, theirs, absent_is_zero):
            candidates = _candidates(ours.wholes.get(name), theirs.wholes.get(name))
            pairs[name] = max(candidates, key=lambda pair: unknown_as_largest(pair.gap.size))
        return pairs

    def _compare_weights(self, pairs: _Pairs, number: int, *, is_update: bool) -> None:
        weights = {}
        for name, (ours, theirs, apart) in pairs.items():
            assert ours is not None
            assert theirs is not None
            # Part of a vector can be without gradient too, as of a joint query, key and value.
            is_free = name in self._mere_rounding or apart.is_of_a_vector
            if is_update and (last := self._latest.get(name)):
                moves = gap(last.ours, ours).size, gap(last.theirs, theirs).size
                self._travelled[name] += max(moves) if is_free else min(moves)
            dtype = min(ours.dtype, theirs.dtype)  # bfloat16, float16, float32, float64
            weights[name] = Weight(apart, dtype, self._travelled[name], is_free)
        self._latest |= pairs
        self._add(pairs, self.tolerance.weights_beyond(weights, number))

    def _compare_gradients(self, a: StepView, b: StepView, number: int) -> _Pairs:
        pairs = self._pair(a.gradients, b.gradients, absent_is_zero=True)
        gaps = _gaps(pairs)
        self._mere_rounding |= self.tolerance.mere_rounding(gaps)
        self._add(pairs, self.tolerance.gradients_beyond(gaps, number))
        return pairs

    def _compare_samples(self, a: StepView, b: StepView, number: int) -> None:
        ours, theirs = global_batch(a), global_batch(b)
        if not ours or not theirs:
            return
        found = mismatch(ours, theirs, self.tolerance.limit(number))
        has_effect = any(each.step == a.number for each in self.comparison.divergences[-2:])
        if found is None or found.is_certain or has_effect:
            self.comparison.compared[Role.SAMPLE] += ours.size
        if found and (found.is_certain or has_effect):
            values = (found.ours, found.theirs)
            call = ours.forwards[0]
            self.comparison.divergences.append(
                Divergence(a.rank.number, call, Role.SAMPLE, "global batch", math.nan, None, values)
            )

    def _compare_updates(self, a: StepView, b: StepView) -> None:
        if not a.step.updates or not b.step.updates:
            return
        rank, call = a.rank.number, a.step.updates[0].outermost_step
        if a.step.ending != b.step.ending:
            done = {StepEnding.SKIPPED: "skipped", StepEnding.UPDATE: "applied"}
            self.comparison.add_calls(rank, call, done[a.step.ending], done[b.step.ending])
            return
        ours, theirs = (_distinct_groups(view) for view in (a, b))
        self.comparison.compared[Role.HYPERPARAMETER] += sum(map(len, ours))
        if change := first_change(ours, theirs, exact=self.tolerance.is_exact):
            name, old, new, distance = change
            # The line that tells most is the scheduler's, where it set the rate.
            setters = b.step.of_kind(Kind.SCHEDULER_STEP) if name.endswith("lr") else []
            other = RankEvent(b.rank, (setters or [b.step.updates[0].outermost_step])[-1])
            role, values = Role.HYPERPARAMETER, (old, new)
            self.comparison.divergences.append(
                Divergence(rank, call, role, name, distance, None, values, other, side=1)
            )

    def _add(self, pairs: _Pairs, beyond: list[str]) -> None:
        wholes = [pair.ours for pair in pairs.values() if pair.ours]
        if not wholes:
            return
        piece = min((whole.pieces[0] for whole in wholes), key=lambda each: each.rank.number)
        self.comparison.compared[kind_of_role(piece.reading.role)] += len(pairs)
        if not beyond:
            return
        telling = [name for name in beyond if name not in self._mere_rounding]
        name = _most_telling(
            {name: pairs[name].gap for name in telling or beyond}, kind_of_role(piece.reading.role)
        )
        distances = {name: pairs[name].gap.distance for name in beyond}
        tensors = TensorDifferences(distances, len(pairs), joint_distance(_gaps(pairs).values()))
        is_early = all(each.step == piece.event.step for each in self.comparison.divergences[:1])
        ours = {name: pair.ours for name, pair in pairs.items() if pair.ours}
        theirs = {name: pair.theirs for name, pair in pairs.items() if pair.theirs}
        other = theirs[name].pieces[0] if name in theirs else None
        self.comparison.divergences.append(
            Divergence(
                piece.rank.number,
                piece.event,
                piece.reading.role,
                name,
                distances[name],
                tensors,
                other=other and RankEvent(other.rank, other.event),
                wholes=(ours, theirs) if is_early else None,
            )
        )


def _after(ours: StepView, theirs: StepView) -> Tensors:
    """What only their optimizer holds has stayed as it was on our side."""
    after, before = ours.weights_after, ours.weights_before.wholes
    if not after.wholes:
        return after
    kept = {name: before[name] for name in theirs.weights_after.wholes if name in before}
    missing = kept.keys() - after.wholes.keys()
    return Tensors(after.wholes | {name: kept[name] for name in sorted(missing)}, after.incomplete)


def _candidates(ours: list[Whole] | None, theirs: list[Whole] | None) -> Iterator[_Pair]:
    """Replicas that disagree in the same way on both sides are no difference between the sides."""
    if ours and theirs and len(ours) == len(theirs):
        return (_Pair(a, b, gap(a, b)) for a, b in zip(ours, theirs, strict=True))
    absent: list[Whole | None] = [None]
    return (_Pair(a, b, gap(a, b)) for a, b in product(ours or absent, theirs or absent))


def _most_telling(gaps: Mapping[str, Gap], kind: str) -> str:
    """Of the furthest gradients, the layer that backward reaches first: the rest may follow."""
    if kind != "gradient":
        return max(gaps, key=lambda name: unknown_as_largest(gaps[name].size))
    furthest = max(unknown_as_largest(each.distance) for each in gaps.values())
    names = [
        name for name, each in gaps.items() if unknown_as_largest(each.distance) >= furthest / 2
    ]
    layer = names[-1].rpartition(".")[0]
    return next(name for name in names if name.rpartition(".")[0] == layer)


def _distinct_groups(view: StepView) -> list[dict[str, object]]:
    groups = (group for step in view.steps.values() for group in groups_of(step))
    return list({repr(group): group for group in groups}.values())


def _gaps(pairs: _Pairs) -> dict[str, Gap]:
    return {name: pair.gap for name, pair in pairs.items()}


def _distance_if_any(gaps: Mapping[str, Gap]) -> float | None:
    return None if all(each.same_bits for each in gaps.values()) else joint_distance(gaps.values())
