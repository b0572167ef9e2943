"""Compares one call with its counterpart, bit for bit, and says which calls are compared at all.

A diff of two runs with the same layout rests on this, and so does the verification of a replay.
"""

from collections.abc import Iterator

from ranktrace._analyzer.compare.distance import compare_readings
from ranktrace._analyzer.compare.divergence import ComparisonSite, Observation, RankEvent
from ranktrace._analyzer.compare.hyperparameters import BETWEEN_RUNS
from ranktrace._analyzer.compare.weights import WEIGHT_ROLES, WeightReading, compare_weights
from ranktrace._analyzer.trace.events import READ_ON_ENTRY, Event, is_kind
from ranktrace._analyzer.trace.index.calls import TRAINING_KINDS
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.wrapper_names import names_wrappers
from ranktrace._tracer.format.vocabulary import Kind, Role

# The kinds of call that are compared. Others, such as checkpoints, warnings and snapshots, may be
# triggered by the clock.
COMPARED_KINDS = frozenset(
    {
        *TRAINING_KINDS,
        Kind.BATCH,
        Kind.ZERO_GRAD,
        Kind.CLIP,
        Kind.SCHEDULER_STEP,
        Kind.SCALE_LOSS,
        Kind.UNSCALE,
        Kind.SCALER_STEP,
        Kind.SCALER_UPDATE,
        Kind.COLLECTIVE,
        Kind.NO_SYNC,
        Kind.DDP_WRAP,
        Kind.DDP_FORWARD,
        Kind.LOAD_STATE,
        Kind.LOG,
        Kind.EXCEPTION,
        Kind.EXIT,
    }
)

# Strings and numbers in batches and inputs are no difference by themselves, because batches also
# carry temporary paths, ids and timings. They only explain a tensor that differs.
_PLAIN_ROLES = (Role.PLAIN_BATCH, Role.PLAIN_INPUT)
_DATA_ROLES = (Role.BATCH, Role.INPUT, Role.SAMPLE)
# Traces of earlier releases have neither the norm given to a clipping nor a loss's own gradient.
_NOT_IN_EVERY_TRACE = ((Kind.CLIP, Role.GRADIENT_NORM), (Kind.BACKWARD, Role.LOSS_SCALE))


def comparable_calls(rank: Rank, kinds: frozenset[Kind] = COMPARED_KINDS) -> list[Event]:
    """Return a rank's calls of these kinds, in order.

    Calls of background threads, such as a prefetcher's, have no fixed place and are left out.
    """
    training_threads: set[int] = set()
    for kind in TRAINING_KINDS:
        training_threads.update(event.thread for event in rank.of_kind(kind))
    calls = [event for event in rank.events if event.kind in kinds]
    if not training_threads:
        return calls
    return [call for call in calls if call.thread in training_threads or call.parent is not None]


def see_same_backwards(ours: Rank, theirs: Rank) -> bool:
    """Return False if one rank calls autograd's engine directly, and 0.1.0 recorded the other.

    That release did not see such calls.
    """
    if names_wrappers(ours) == names_wrappers(theirs):
        return True
    newer = theirs if names_wrappers(ours) else ours
    return not any(backward.details.get("direct") for backward in newer.of_kind(Kind.BACKWARD))


def compare_calls(
    ours: RankEvent, theirs: RankEvent, until: float, *, complete_weights: bool = False
) -> Iterator[Observation]:
    """Compare the hyperparameters, the ending and the tensors of two calls.

    If our call had not returned by the sequence number `until`, only what it read on entry counts.
    With `complete_weights`, a weight that only one call read is looked up in the other's step.
    """
    call, other = ours.event, theirs.event
    site = ComparisonSite(ours.rank.number, call, theirs)
    has_ended = call.end_seq is not None and call.end_seq <= until
    if is_kind(call, Kind.OPTIMIZER_STEP):
        our_groups, their_groups = call.details["groups"], other.details["groups"]
        yield from site.observe_hyperparameters(our_groups, their_groups, BETWEEN_RUNS)
    if has_ended and call.kind != Kind.COLLECTIVE and _ending(call) != _ending(other):
        yield site.call_divergence(_ending(call), _ending(other))

    our_readings = {reading.slot: reading for reading in call.readings}
    their_readings = {reading.slot: reading for reading in other.readings}
    for slot, either in (our_readings | their_readings).items():
        role = either.role
        a, b = our_readings.get(slot), their_readings.get(slot)
        if a and b:
            is_due = has_ended or role in READ_ON_ENTRY
        else:
            lacking = theirs if a else ours
            is_left_out = lacking.rank.is_read_in_part(lacking.event)
            is_due = has_ended and not is_left_out and _is_always_read(lacking.event, role)
        if not is_due or not _is_comparable(role, call, other):
            continue
        if complete_weights and role in WEIGHT_ROLES:
            differences = compare_weights(WeightReading(*ours, a), WeightReading(*theirs, b))
        else:
            differences = compare_readings(a, b)
        yield from site.observe_tensors(role, differences)

    if has_ended and _has_other_output_from_equal_tensors(call, other):
        yield from compare_plain_values(site, Role.PLAIN_INPUT, shown_as=Role.INPUT)


def compare_plain_values(site: ComparisonSite, role: Role, shown_as: Role) -> Iterator[Observation]:
    """Compare the strings and numbers in two batches or inputs, to explain another difference."""
    assert site.other is not None
    for ours, theirs in zip(
        site.event.readings_of(role), site.other.event.readings_of(role), strict=False
    ):
        yield from site.observe_tensors(shown_as, compare_readings(ours, theirs))


def _ending(call: Event) -> str:
    if call.end_seq is None:
        return "never finished"
    return "returned" if call.succeeded else f"raised {call.outcome['raised']}"


def _is_always_read(call: Event, role: str) -> bool:
    """Whether it is a difference if only one side has a reading of this role."""
    if call.kind == Kind.EXIT:  # a model may have been freed by then
        return False
    if role == Role.OPTIMIZER_STATE:  # only `--keep` reads it
        return False
    return (call.kind, role) not in _NOT_IN_EVERY_TRACE


def _is_comparable(role: str, call: Event, other: Event) -> bool:
    if role in _PLAIN_ROLES:
        return False
    if call.was_in_flight(role) != other.was_in_flight(role):  # 0.1.0 read those all the same
        return False
    if role == Role.RECEIVED:  # release 0.1.0 read a coalesced call's too early, or never
        return ("coalesced" in call.details) == ("coalesced" in other.details)
    if role not in _DATA_ROLES or ("unread" in call.outcome) == ("unread" in other.outcome):
        return True
    # One trace is of release 0.1.0, which found fewer of the tensors in a batch.
    container = Role.BATCH if role == Role.BATCH else Role.INPUT
    return _tensor_names(call, container) == _tensor_names(other, container)


def _tensor_names(call: Event, role: Role) -> list[tuple[int, int]]:
    return [
        (reading.count, reading.digest.contents.names_hash) for reading in call.readings_of(role)
    ]


def _has_other_output_from_equal_tensors(call: Event, other: Event) -> bool:
    return (
        call.kind == Kind.FORWARD
        and call.succeeded
        and call.rollups(Role.INPUT) == other.rollups(Role.INPUT)
        and call.rollups(Role.OUTPUT) != other.rollups(Role.OUTPUT)
    )
