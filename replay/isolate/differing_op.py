"""Finds the first op that differs between two replays which both watched the same step."""

from collections.abc import Iterable
from dataclasses import dataclass

from ranktrace._analyzer.compare.align import BY_POSITION, align
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._replay.watchers.records import ObservedOp
from ranktrace._tracer.format.event_details import CallOutcome, OpDetails
from ranktrace._tracer.format.vocabulary import Kind, Role


@dataclass(frozen=True)
class DifferingOp:
    """The first op on one rank whose result, or whose name, is not the other replay's."""

    rank: int
    op: ObservedOp
    has_equal_inputs: bool = False
    has_other_rng_state: bool = False
    other_name: str | None = None  # of the op that the other replay runs in its place


def first_differing_ops(ours: Run, theirs: Run, ranks: Iterable[int]) -> list[DifferingOp]:
    """Return the first differing op of each of these ranks that has one."""
    found = []
    for number in ranks:
        if number in ours.ranks and number in theirs.ranks:
            found.append(_first_differing_op(ours.ranks[number], theirs.ranks[number]))
    return [each for each in found if each]


def op_inputs(op: Event[OpDetails, CallOutcome]) -> object:
    """Return a value that is equal for two op events if their tensors and numbers were."""
    return op.rollups(Role.INNER_INPUT), op.details.get("numbers")


def _first_differing_op(ours: Rank, theirs: Rank) -> DifferingOp | None:
    for op, other in align(_watched_ops(ours), _watched_ops(theirs), BY_POSITION):
        if op is None or other is None:
            break
        if op.subject != other.subject:
            return DifferingOp(ours.number, _observed(op), other_name=other.subject)
        if _output_hashes(op) != _output_hashes(other):
            return DifferingOp(
                ours.number,
                _observed(op),
                has_equal_inputs=op_inputs(op) == op_inputs(other),
                has_other_rng_state=op.rollups(Role.RNG_BEFORE) != other.rollups(Role.RNG_BEFORE),
            )
    return None


def _watched_ops(rank: Rank) -> list[Event[OpDetails, CallOutcome]]:
    """Return the ops of the replayed step. A recording at `--level op` has earlier ones too."""
    watch_events = rank.of_kind(Kind.WATCH)
    if not watch_events:
        return []
    return [op for op in rank.of_kind(Kind.OP) if op.seq > watch_events[0].seq]


def _output_hashes(op: Event[OpDetails, CallOutcome]) -> list[int]:
    """Leave out workspaces and attention's unused seeds, which are partly uninitialised."""
    outputs = op.tensors(Role.INNER_OUTPUT).values()
    if len(outputs) == 1:
        return [tensor.hash for tensor in outputs]
    scratch_dtypes = ("uint8", "int64", "uint64") if "attention" in op.subject else ("uint8",)
    return [tensor.hash for tensor in outputs if tensor.layout.get("dtype") not in scratch_dtypes]


def _observed(op: Event[OpDetails, CallOutcome]) -> ObservedOp:
    return ObservedOp(
        op=op.subject,
        module=op.details.get("module", ""),
        node=op.details.get("node", ""),
        stack=op.stack,
        event=op.seq,
    )
