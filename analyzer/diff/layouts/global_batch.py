"""The global batch of a step: what all ranks and micro-batches gave the model, in any order."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.diff.layouts.step_view import StepView
from ranktrace._analyzer.diff.runs.precision import BITS
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.reading.reader import RecordedTensor
from ranktrace._tracer.format.vocabulary import Role

_SAME_NORM = 1e-5


@dataclass
class GlobalBatch:
    forwards: list[Event]  # of ranks that were given the same data, only the first's
    has_copies: bool

    @cached_property
    def inputs(self) -> list[RecordedTensor]:
        return [tensor for forward in self.forwards if (tensor := first_input(forward))]

    @cached_property
    def rows(self) -> list[RecordedTensor]:
        """Empty after the first steps, and for large batches."""
        each = [list(forward.tensors(Role.SAMPLE).values()) for forward in self.forwards]
        return [row for rows in each for row in rows] if all(each) else []

    @property
    def size(self) -> int:
        return sum(tensor.layout["shape"][0] for tensor in self.inputs)

    @property
    def form(self) -> set[tuple[int, ...]]:
        return {tuple(tensor.layout["shape"][1:]) for tensor in self.inputs}

    @property
    def norm(self) -> float:
        return math.hypot(*(tensor.norm for tensor in self.inputs))


class Mismatch(NamedTuple):
    ours: str
    theirs: str
    is_certain: bool  # not where padding, or a batch along another axis, could explain it


def global_batch(view: StepView) -> GlobalBatch | None:
    """Later stages of a pipeline, which hold other parameters, are given activations."""
    shares: dict[tuple[int, ...], list[Event]] = {}
    names: set[str] | None = None
    ranks = 0
    for step in view.steps.values():
        if forwards := _entering(step):
            held = {name for _, name in forwards[0].column(Role.WEIGHT, "hash")}
            names = held if names is None else names
            if not names or not held or names & held:
                ranks += 1
                key = tuple(tensor.hash for each in forwards if (tensor := first_input(each)))
                shares.setdefault(key, forwards)
    batch = GlobalBatch([each for share in shares.values() for each in share], ranks > len(shares))
    return batch if batch.inputs and view.scope.is_complete else None


def first_input(forward: Event) -> RecordedTensor | None:
    """The first that can be a batch."""
    tensors = forward.tensors(Role.INPUT).values()
    return next((tensor for tensor in tensors if tensor.layout["shape"]), None)


def _entering(step: Step) -> list[Event]:
    """The calls of the module that the step calls first."""
    forwards = step.training_forwards
    places = [(forward.subject, forward.details["module"]) for forward in forwards]
    return [forward for forward, place in zip(forwards, places, strict=True) if place == places[0]]


def mismatch(ours: GlobalBatch, theirs: GlobalBatch, limit: float) -> Mismatch | None:
    """`limit` is for inputs that were computed, and so rounded. At 0, every bit counts."""
    if _hashes(ours.inputs) == _hashes(theirs.inputs):
        return None
    tensors = ours.inputs + theirs.inputs
    is_split_alike = sorted(_shapes(ours)) == sorted(_shapes(theirs))
    dtypes = {tensor.layout["dtype"] for tensor in tensors}
    is_integer = dtypes.isdisjoint(BITS)
    limit = 0.0 if is_integer else limit
    same_norm = _SAME_NORM if len(dtypes) == 1 else max(limit, _SAME_NORM)
    norms_agree = math.isclose(ours.norm, theirs.norm, rel_tol=1e-12 if is_integer else same_norm)
    if ours.form != theirs.form:
        return None if norms_agree else Mismatch(_describe(ours), _describe(theirs), False)
    if ours.size != theirs.size:
        return Mismatch(_describe(ours), _describe(theirs), True)
    if not (ours.rows and theirs.rows):
        is_bit_for_bit = is_split_alike and not limit and not is_integer
        if norms_agree and not is_bit_for_bit:
            return None
        return Mismatch(_describe(ours), "other ones", is_integer or is_bit_for_bit)
    others = (_hashes(theirs.rows) - _hashes(ours.rows)).total()
    if not others or (limit and _are_close(ours.rows, theirs.rows, limit)):
        return None
    return Mismatch(_describe(ours), f"{others:,} of them replaced by others", True)


def _hashes(tensors: list[RecordedTensor]) -> Counter[int]:
    return Counter(tensor.hash for tensor in tensors)


def _shapes(batch: GlobalBatch) -> list[list[int]]:
    return [tensor.layout["shape"] for tensor in batch.inputs]


def _are_close(ours: list[RecordedTensor], theirs: list[RecordedTensor], limit: float) -> bool:
    """Whether each of their rows that we lack lies next to one of ours."""
    hashes = [_hashes(rows) for rows in (ours, theirs)]
    left = np.array([row.fingerprint["sketch"] for row in ours if row.hash not in hashes[1]])
    return len(left) > 0 and all(
        np.linalg.norm(left - row.fingerprint["sketch"], axis=1).min() <= limit * row.norm
        for row in theirs
        if row.hash not in hashes[0]
    )


def _describe(batch: GlobalBatch) -> str:
    copies = " (some ranks have the same ones)" if batch.has_copies else ""
    return counted(batch.size, "sample") + copies
