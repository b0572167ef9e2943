"""Compares an attempt's trace with the recording, or with another attempt's, call by call.

The pairing and the comparison are those of `trace diff`. This file adds which part of each trace
counts, and which differences do not keep a replay from being exact.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property

from ranktrace._analyzer.compare.align import FOR_REPLAY, align
from ranktrace._analyzer.compare.calls import comparable_calls, compare_calls
from ranktrace._analyzer.compare.distance import unknown_as_largest
from ranktrace._analyzer.compare.divergence import (
    ComparisonSite,
    Divergence,
    Observation,
    RankEvent,
    collect,
    first_divergence,
)
from ranktrace._analyzer.compare.tolerance import (
    REPLAY_CLOSE,
    REPLAY_LARGEST_LIMIT,
    REPLAY_NOISE_MARGIN,
)
from ranktrace._analyzer.diff.result import DiffResult
from ranktrace._analyzer.diff.runs.precision import coarsest_precision
from ranktrace._analyzer.report.content.comparison import describe_divergence
from ranktrace._analyzer.trace.events import Event, is_kind
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.starts import ReplayStart
from ranktrace._replay.result import ReplayMatch
from ranktrace._tracer.format.locations import users_line
from ranktrace._tracer.format.vocabulary import Kind, Role

# An exception's message may hold addresses and temporary names, so two messages count as the same
# if their first lines are more similar than this.
_MIN_MESSAGE_SIMILARITY = 0.7
_MAX_MESSAGE_LENGTH = 200
# What kernels that add in no fixed order compute. An optimizer works element by element, and so
# a first difference in a weight is no more theirs than one in a batch.
_SUMMED_KINDS = ("output", "loss", "gradient", "buffer", "gradient_norm")


@dataclass(frozen=True)
class Verification:
    """How an attempt differs from the recording."""

    comparison: DiffResult  # without the incidental differences
    incidental: list[Divergence]  # those that an exact replay may have
    rank: Rank  # of the recording; it tells in which formats the job computes

    @property
    def divergences(self) -> Sequence[Divergence]:
        """The differences that keep the attempt from being exact."""
        return self.comparison.divergences

    @cached_property
    def first(self) -> Divergence | None:
        """The earliest of those differences."""
        return first_divergence(self.divergences)

    @cached_property
    def distance(self) -> float:
        """The largest distance of any tensors that were read together. NaN if calls differ too."""
        distance = _largest_distance(self.divergences)
        return math.nan if math.isinf(distance) else distance

    def drift(self, until_step: float = math.inf) -> float:
        """Return the distance up to a step, or before the first NaN or Inf that only one side has.

        It is infinite if calls differ too.
        """
        return _drift([each for each in self.divergences if each.step <= until_step])

    @cached_property
    def precision(self) -> str:
        """The floating-point format with the fewest digits that the job computes in."""
        formats = {coarsest_precision([self.rank])}
        if self.first:  # a long run has lost the fingerprints of its first steps
            for tensor in self.first.event.tensors(self.first.role).values():
                formats.add(tensor.layout.get("dtype", ""))
        return max(sorted(formats & REPLAY_CLOSE.keys()), key=REPLAY_CLOSE.__getitem__)

    @property
    def begins_with_rounding(self) -> bool:
        """Whether the first difference is one that a nondeterministic kernel can make."""
        first = self.first
        if first is None or first.kind not in _SUMMED_KINDS:
            return False
        return _largest_distance([first]) < REPLAY_CLOSE[self.precision]

    @property
    def begins_unmeasured(self) -> bool:
        """Whether the first difference may be rounding, but its fingerprints were dropped."""
        first = self.first
        if first is None or first.kind not in _SUMMED_KINDS:
            return False
        return not all(reading.has_detail for reading in first.event.readings_of(first.role))

    def tolerance(self, noise: float | None = None) -> float:
        """Return the distance below which it is close. `noise` is that between two replays."""
        if not self.begins_with_rounding:
            return REPLAY_CLOSE["float32"]
        of_dtype = REPLAY_CLOSE[self.precision]
        if noise is None:
            return of_dtype
        return max(of_dtype, min(REPLAY_NOISE_MARGIN * noise, REPLAY_LARGEST_LIMIT))

    @property
    def match(self) -> ReplayMatch:
        """The verdict on the attempt by itself."""
        return self.match_given(None)

    def match_given(self, noise: float | None) -> ReplayMatch:
        """Return the verdict on the attempt, if two replays are `noise` apart."""
        if not self.divergences:
            return ReplayMatch.EXACT
        return ReplayMatch.CLOSE if self.distance < self.tolerance(noise) else ReplayMatch.DIFFERENT

    def describe(self, divergence: Divergence) -> str:
        """Return a clause that says what differs."""
        return describe_divergence(self.comparison, divergence)


def verify(plan: ReplayPlan, start: ReplayStart, replayed: Run | None) -> Verification:
    """Compare every recorded call from the start up to the end of the plan's step."""
    observations: list[Observation] = []
    for number in plan.last_calls:
        observations += _compare_rank(plan, start, number, replayed)
    outcome = collect(observations)
    significant = []
    incidental = []
    for divergence in outcome.divergences:
        # A single rank gets stored sums, which would hide that its own contribution differs.
        is_hidden_elsewhere = start.is_alone and is_contribution(divergence)
        is_incidental = _is_incidental(divergence) or _is_unsaved_buffer(start, divergence)
        if is_incidental and not is_hidden_elsewhere:
            incidental.append(divergence)
        else:
            significant.append(divergence)
    sides = ("the recording", "the replay")
    comparison = DiffResult(sides, significant, outcome.compared)
    return Verification(comparison, incidental, plan.first_rank)


def first_disagreement(
    plan: ReplayPlan, start: ReplayStart, a: Run | None, b: Run | None
) -> Event | None:
    """Return the recorded call in which two replays from the same start first differ."""
    calls = []
    for number in plan.last_calls:
        for call, divergences in _compare_replays(plan, start, number, a, b):
            if divergences:
                calls.append(call)
                break
    return min(calls, key=lambda call: call.step, default=None)


def distance_between(plan: ReplayPlan, start: ReplayStart, a: Run | None, b: Run | None) -> float:
    """Return how far two replays from one start drift apart. Infinite if their calls differ."""
    distance = 0.0
    for number in plan.last_calls:
        found: list[Divergence] = []
        for _, divergences in _compare_replays(plan, start, number, a, b):
            if divergences is None:
                return math.inf
            found += divergences
        distance = max(distance, _drift(found))
    return distance


def restore_event(rank: Rank) -> Event | None:
    """Return the event at which a replayed rank restored its snapshot, if it got that far."""
    events = rank.of_kind(Kind.RESTORE)
    return events[0] if events else None


def is_contribution(divergence: Divergence) -> bool:
    """Whether a difference is in what a rank sends of a gradient or an activation."""
    is_in_model = divergence.event.inside(Kind.FORWARD, Kind.BACKWARD)
    return divergence.role == Role.SENT and bool(is_in_model)


def _compare_rank(
    plan: ReplayPlan, start: ReplayStart, number: int, replayed: Run | None
) -> Iterator[Observation]:
    rank = plan.run.ranks[number]
    last_seq = plan.last_calls[number].last_seq
    calls = _recorded_calls(plan, start, number)
    for call, other in zip(calls, _counterparts(calls, start, number, replayed), strict=True):
        site = ComparisonSite(number, call)
        if other is None:
            yield site.call_divergence("called", "not called")
            continue
        yield from compare_calls(RankEvent(rank, call), other, last_seq)
        if not _end_alike(plan, call, other.event):
            yield site.call_divergence(_describe_ending(call), _describe_ending(other.event))


def _compare_replays(
    plan: ReplayPlan, start: ReplayStart, number: int, a: Run | None, b: Run | None
) -> Iterator[tuple[Event, list[Divergence] | None]]:
    """Yield a rank's recorded calls, with how two replays differ in each; None if one lacks it."""
    last_seq = plan.last_calls[number].last_seq
    calls = _recorded_calls(plan, start, number)
    in_a = _counterparts(calls, start, number, a)
    in_b = _counterparts(calls, start, number, b)
    for call, ours, theirs in zip(calls, in_a, in_b, strict=True):
        if ours and theirs:
            # Of a call that is still running at the end of the step, only the inputs count.
            has_ended = call.end_seq is not None and call.end_seq <= last_seq
            until = math.inf if has_ended else ours.event.seq
            divergences = collect(compare_calls(ours, theirs, until)).divergences
            yield call, [each for each in divergences if not _is_incidental(each)]
        elif ours or theirs:
            yield call, None


def _largest_distance(divergences: Sequence[Divergence]) -> float:
    """Return infinity if one is unknown, unless that is because both sides hold NaN or Inf."""
    largest = 0.0
    for divergence in divergences:
        distance = divergence.joint_distance
        if not math.isnan(distance) or _non_finite_sides(divergence) < 2:
            largest = max(largest, unknown_as_largest(distance))
    return largest


def _drift(divergences: Sequence[Divergence]) -> float:
    """Return the largest distance before the step in which only one side gets a NaN or Inf.

    Whether a value overflows can hang on its last bit, so what follows from that says nothing.
    """
    end = math.inf
    for divergence in divergences:
        if math.isnan(divergence.joint_distance) and _non_finite_sides(divergence) == 1:
            end = min(end, divergence.step)
    return _largest_distance([each for each in divergences if each.step < end])


def _non_finite_sides(divergence: Divergence) -> int:
    """Return how many of the two sides hold a NaN or Inf in the tensors that differ."""
    if not divergence.tensors or divergence.other is None:
        return 0
    calls = (divergence.event, divergence.other.event)
    return sum(bool(call.nonfinite(divergence.role)) for call in calls)


def _recorded_calls(plan: ReplayPlan, start: ReplayStart, number: int) -> list[Event]:
    """Return the calls of a recorded rank that a replay from this start makes again."""
    skipped_until = start.last_skipped_seq(number)
    last_seq = plan.last_calls[number].last_seq
    calls = comparable_calls(plan.run.ranks[number])
    return [call for call in calls if skipped_until < call.seq <= last_seq]


def _counterparts(
    calls: list[Event], start: ReplayStart, number: int, replayed: Run | None
) -> list[RankEvent | None]:
    """Return, for each recorded call, the replay's same call, or None if it was not made."""
    rank = replayed.ranks.get(number) if replayed else None
    if rank is None:
        return [None] * len(calls)
    replayed_calls = comparable_calls(rank)
    if start.snapshots:  # what came before the snapshot was only the way there
        restore = restore_event(rank)
        replayed_calls = [call for call in replayed_calls if restore and call.seq > restore.seq]
    counterparts = []
    for call, other in align(calls, replayed_calls, FOR_REPLAY):
        if call is not None:  # a replay may have run on beyond the step
            counterparts.append(RankEvent(rank, other) if other else None)
    return counterparts


def _end_alike(plan: ReplayPlan, call: Event, other: Event) -> bool:
    """Whether two exits have the same status, or two exceptions the same line and message."""
    if call.kind == Kind.EXIT:
        return bool(call.details == other.details)
    if call.kind != Kind.EXCEPTION:
        return True
    # An edit moves the lines.
    if not plan.changed_sources and users_line(call.stack) != users_line(other.stack):
        return False
    similarity = SequenceMatcher(None, _describe_ending(call), _describe_ending(other)).ratio()
    return similarity > _MIN_MESSAGE_SIMILARITY


def _describe_ending(call: Event) -> str:
    if is_kind(call, Kind.EXIT):
        return f"status {call.details['status']}"
    assert is_kind(call, Kind.EXCEPTION)
    return repr(call.details["message"].partition("\n")[0][:_MAX_MESSAGE_LENGTH])


def _is_unsaved_buffer(start: ReplayStart, divergence: Divergence) -> bool:
    """Whether a difference is in the buffers with which a rank enters a checkpoint's first step.

    A checkpoint has those of rank 0, which DDP then sends to all. The step's outputs and its
    updated buffers show whether the rank's own would have mattered.
    """
    is_on_entry = divergence.role == Role.BUFFER and divergence.step == start.step
    return is_on_entry and divergence.rank != 0 and bool(start.checkpoint_files)


def _is_incidental(divergence: Divergence) -> bool:
    """Whether a difference is in a generator's state, a collective's payload or a logged value.

    Programs gather and log timings, pass on uninitialised memory, and draw random names. Where any
    of that matters, it shows in a weight, a gradient or an output as well.
    """
    return divergence.kind == "rng" or divergence.event.kind in (Kind.COLLECTIVE, Kind.LOG)
