"""One call against its counterpart, bit for bit. Replay's verdict rests on this."""

from collections import Counter
from collections.abc import Iterator

from ranktrace._analyzer.compare.distance import compare_readings
from ranktrace._analyzer.compare.weights import WEIGHT_ROLES, WeightReading, compare_weights
from ranktrace._analyzer.diff.plain_values import compare_plain_inputs, is_compared_directly
from ranktrace._analyzer.diff.result import DiffResult
from ranktrace._analyzer.trace.events import READ_ON_ENTRY, Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind, Role

TRAINING_KINDS = (Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP)
# The rest, such as checkpoints, warnings and snapshots, may come by the clock.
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

_Key = tuple[str, str, int]


def compare_call(
    comparison: DiffResult,
    rank: int,
    call: Event,
    other: Event,
    until: float,
    sides: tuple[Rank, Rank] | None = None,
) -> None:
    """With `sides`, a weight that only one of them updates is looked up in the other's step."""
    if call.kind == Kind.OPTIMIZER_STEP:
        comparison.add_hyperparameters(rank, call, call.details["groups"], other.details["groups"])
    has_ended = call.end_seq is not None and call.end_seq <= until
    if has_ended and _ending(call) != _ending(other) and call.kind != Kind.COLLECTIVE:
        comparison.add_calls(rank, call, _ending(call), _ending(other))
    ours, theirs = ({reading.slot: reading for reading in e.readings} for e in (call, other))
    for slot in {**ours, **theirs}:
        role, a, b = slot[0], ours.get(slot), theirs.get(slot)
        was_read = has_ended or role in READ_ON_ENTRY
        # A model may be freed before the exit, and only `--keep` reads the optimizer's state.
        is_due = has_ended and call.kind != Kind.EXIT and role != Role.OPTIMIZER_STATE
        # Earlier releases read neither the norm given to a clipping nor a loss's own gradient.
        if (call.kind, role) in ((Kind.CLIP, Role.GRADIENT_NORM), (Kind.BACKWARD, Role.LOSS_SCALE)):
            is_due = False
        if not was_read or not ((a and b) or is_due):
            continue
        if not is_compared_directly(role, call, other):
            continue
        if sides and role in WEIGHT_ROLES:
            tensors = compare_weights(
                WeightReading(sides[0], call, a), WeightReading(sides[1], other, b)
            )
        else:
            tensors = compare_readings(a, b)
        comparison.add_tensors(rank, call, role, tensors)
    if has_ended:
        compare_plain_inputs(comparison, rank, call, other)


def _ending(call: Event) -> str:
    if call.end_seq is None:
        return "never finished"
    return "returned" if call.succeeded else f"raised {call.outcome['raised']}"


def numbered(rank: Rank, kinds: frozenset[Kind]) -> Iterator[tuple[_Key, Event]]:
    """Calls of background threads, such as a prefetcher's, have no fixed place and are left out."""
    threads = {event.thread for kind in TRAINING_KINDS for event in rank.of_kind(kind)}
    seen: Counter[tuple[str, str]] = Counter()
    for event in rank.events:
        in_order = not threads or event.thread in threads or event.parent is not None
        if in_order and event.kind in kinds:
            seen[event.kind, event.subject] += 1
            yield (event.kind, event.subject, seen[event.kind, event.subject]), event
