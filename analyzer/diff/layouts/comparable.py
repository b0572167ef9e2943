"""Which tensors and steps of two runs stand for the same thing."""

import math
from collections.abc import Iterator

from ranktrace._analyzer.compare.unsharded import Whole
from ranktrace._analyzer.diff.layouts.step_view import (
    RunScope,
    StepView,
    Tensors,
    names_in,
    with_common_names,
)
from ranktrace._analyzer.diff.result import PARAMETER, DiffResult, Divergence
from ranktrace._analyzer.words import counted, some_of
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.vocabulary import Kind


class Correspondence:
    def __init__(self, ours: RunScope, theirs: RunScope) -> None:
        self.scopes = with_common_names(ours, theirs)
        self._views = [scope.view(0) for scope in self.scopes]
        self._weights = [_first_weights(view) for view in self._views]
        self._left_out: set[str] = set()
        self._parted: dict[int, int] = {}  # by side, the step in which its replicas first disagree
        self._cut = self._find_undeclared_shards()

    @property
    def step_count(self) -> int:
        """With the tail, where it has the only backward of a script without an optimizer."""
        counts = [scope.step_count for scope in self.scopes]
        ranks = [rank for scope in self.scopes for rank in scope.ranks]
        has_tail = all(r.ended_well and r.steps[-1].of_kind(Kind.BACKWARD) for r in ranks)
        return min(counts) + (has_tail and counts[0] == counts[1])

    def comparable(self, ours: Tensors, theirs: Tensors, absent_is_zero: bool) -> Iterator[str]:
        unusable = ours.incomplete | theirs.incomplete | self._cut
        self._left_out |= unusable
        for side, tensors in enumerate((ours, theirs)):
            copies = (each[0].pieces[0] for each in tensors.wholes.values() if len(each) > 1)
            if piece := next((piece for piece in copies if piece.is_declared), None):
                self._parted.setdefault(side, piece.event.step)
        may_be_absent = absent_is_zero and bool(ours.wholes and theirs.wholes) and self._is_complete
        for name in {**ours.wholes, **theirs.wholes}:
            if name in ours.wholes and name in theirs.wholes:
                if name not in unusable:
                    yield name
            elif may_be_absent and name not in unusable and all(name in w for w in self._weights):
                yield name

    def report_unmatched(self, comparison: DiffResult) -> None:
        """Parameters that one side lacks, or holds in another shape."""
        if not self.step_count:
            return
        ours, theirs = self._weights
        names = [names_in(view) for view in self._views]
        shared = names[0] & names[1]
        reshaped = [n for n in ours if n in theirs and ours[n][0].shape != theirs[n][0].shape]
        if all(names) and not shared - (set(reshaped) - self._cut):
            raise TraceError(
                f"{' and '.join(comparison.sides)} have no parameter of the same name and shape: "
                "they train unrelated models"
            )
        alone = [name for name in {**ours, **theirs} if name not in shared]
        if self._cut or not self._is_complete or not all(names):
            self._left_out.update(alone)
            alone = []
        for name in [each for each in alone + reshaped if each not in self._cut][:1]:
            view = self._views[0]
            event = (view.step.training_forwards or view.step.events)[0]
            a, b = (
                str(each[name][0].shape) if name in each else "absent" for each in self._weights
            )
            comparison.divergences.append(
                Divergence(view.rank.number, event, PARAMETER, name, math.nan, None, (a, b))
            )

    def report_left_out(self, comparison: DiffResult) -> None:
        for side, step in self._parted.items():
            comparison.notes.append(
                f"The replicas of {comparison.sides[side]} disagree in step {step}. A diff of that "
                "run alone says more."
            )
        if names := sorted(self._left_out):
            comparison.notes.append(
                f"Not compared in every respect: {counted(len(names), 'tensor')} "
                f"({some_of(names)}), since what the ranks hold of them is not known to make a "
                "whole."
            )

    @property
    def _is_complete(self) -> bool:
        return all(scope.is_complete for scope in self.scopes)

    def _find_undeclared_shards(self) -> set[str]:
        """Tensors that a program cuts up by hand, and stages and experts that share a name."""
        ours, theirs = self._weights
        cut = set()
        for view, own, other in ((self._views[0], ours, theirs), (self._views[1], theirs, ours)):
            lacks_some = bool(other.keys() - own.keys())
            for name in own.keys() & other.keys() if len(view.steps) > 1 else ():
                is_share = _is_share(own[name][0].shape, other[name][0].shape, len(view.steps))
                varies = lacks_some and len(own[name]) > 1
                if not own[name][0].pieces[0].is_declared and (is_share or varies):
                    cut.add(name)
        return cut


def _is_share(part: list[int], whole: list[int], ranks: int) -> bool:
    if len(part) != len(whole):
        return False
    unequal = [(a, b) for a, b in zip(part, whole, strict=True) if a != b]
    ways = [count for count in range(2, ranks + 1) if ranks % count == 0]
    return len(unequal) == 1 and any(unequal[0][0] == -(-unequal[0][1] // n) for n in ways)


def _first_weights(view: StepView) -> dict[str, list[Whole]]:
    return view.weights_after.wholes | view.weights_before.wholes
