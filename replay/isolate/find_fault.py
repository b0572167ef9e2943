"""Picks the fault out of what the agents saw in the replayed step."""

from collections.abc import Sequence
from itertools import zip_longest

from ranktrace._analyzer.check.finding import Category, Finding
from ranktrace._analyzer.words import some_of
from ranktrace._replay.attempt.runner import ReplayAttempt
from ranktrace._replay.fault import (
    MUST_STAY_FINITE,
    FaultKind,
    ReplayFault,
    exception_fault,
    is_intended,
    non_finite_fault,
)
from ranktrace._replay.isolate.differing_op import op_inputs
from ranktrace._replay.watchers.records import NanOrigin, NanSource, TensorAccess
from ranktrace._tracer.format.vocabulary import Kind, Role

# Each tracked tensor is hashed at every op, and more would crowd the result.
_MAX_TRACKED_TENSORS = 3
# A GradScaler expects overflows, and outputs may be masked. So a NaN or Inf in these counts only if
# a finding is about numerics.
_MUST_STAY_FINITE_IF_REPORTED = {
    Role.GRADIENT: "the gradient of {}",
    Role.OUTPUT: "the model's output",
}
# When ranks name different origins, the one that says most about the cause is chosen.
_MOST_DIRECT_FIRST = (
    NanSource.COMPUTED,
    NanSource.NATIVE,
    NanSource.CONSTANT,
    NanSource.EARLIER,
    NanSource.UNINITIALISED,
    NanSource.RECEIVED,
    NanSource.UNSEEN,
)


def find_fault(attempt: ReplayAttempt, findings: Sequence[Finding]) -> ReplayFault | None:
    """Return the most specific fault that an attempt shows. `findings` are those of its step."""
    return (
        _non_finite_origin(attempt, findings)
        or _raising_op(attempt)
        or _replica_divergence(attempt, findings)
        or _tensor_accesses(attempt, findings)
    )


def with_effects(findings: Sequence[Finding]) -> list[Finding]:
    """Return each finding, followed by the findings that it caused."""
    result = []
    for finding in findings:
        result += [finding, *finding.effects]
    return result


def tensors_to_track(findings: Sequence[Finding]) -> list[str]:
    """Return the first few tensors that the findings name, whose accesses the agents list."""
    names: list[str] = []
    for finding in with_effects(findings):
        names += finding.tensors
    return list(dict.fromkeys(names))[:_MAX_TRACKED_TENSORS]


def is_hidden_by_compilation(attempt: ReplayAttempt, fault: ReplayFault | None) -> bool:
    """Whether a NaN or Inf may have come from a compiled kernel, whose ops cannot be watched."""
    if fault is None or not isinstance(fault.op, NanOrigin):
        return False
    return fault.op.how != NanSource.COMPUTED and attempt.reports[fault.rank].compiled


def _non_finite_origin(attempt: ReplayAttempt, findings: Sequence[Finding]) -> ReplayFault | None:
    phrases = dict(MUST_STAY_FINITE)
    categories = {finding.category for finding in with_effects(findings)}
    if categories & {Category.NUMERICS, Category.PRECISION}:
        phrases |= _MUST_STAY_FINITE_IF_REPORTED
    for role, phrase in phrases.items():
        origins = {}
        for rank, report in attempt.reports.items():
            origin = report.origins.get(role)
            if origin and not is_intended(origin, role):
                origins[rank] = origin
        if origins:
            rank, origin = min(origins.items(), key=lambda item: _indirectness(item[1]))
            return non_finite_fault(origin, rank, phrase)
    return None


def _indirectness(origin: NanOrigin) -> tuple[int, int]:
    return _MOST_DIRECT_FIRST.index(origin.how), origin.order


def _raising_op(attempt: ReplayAttempt) -> ReplayFault | None:
    """Return the op that raised, if the recording crashed in this step and the replay did too."""
    if attempt.plan.run.first_exception is None:
        return None
    rank, recorded = attempt.plan.run.first_exception
    if recorded.step != attempt.plan.step:
        return None
    op = attempt.report_of(rank.number).unfinished
    replayed = attempt.require_trace().ranks.get(rank.number)
    if op is None or not op.raised or replayed is None or replayed.exception is None:
        return None
    exception = replayed.exception
    return exception_fault(op, rank.number, exception.subject, exception.details["message"])


def _replica_divergence(attempt: ReplayAttempt, findings: Sequence[Finding]) -> ReplayFault | None:
    """For a finding about replicas, compare a blamed rank's writes with another rank's."""
    for finding in with_effects(findings):
        if finding.category != Category.REPLICA:
            continue
        named = [rank for rank in finding.ranks if rank in attempt.reports]
        suspects = [rank for rank in finding.blame if rank in attempt.reports] or named[1:]
        others = [rank for rank in (*named, *attempt.reports) if rank not in suspects]
        if not suspects or not others:
            continue
        for name in finding.tensors:
            if fault := _first_unequal_write(attempt, name, suspects[0], others[0]):
                return fault
    return None


def _first_unequal_write(
    attempt: ReplayAttempt, name: str, suspect: int, other: int
) -> ReplayFault | None:
    """Return the write after which a tensor differs on two ranks, if it began equal."""
    suspect_writes = _values_of(attempt, suspect, name)
    other_writes = _values_of(attempt, other, name)
    if not suspect_writes or not other_writes or suspect_writes[0].hash != other_writes[0].hash:
        return None
    for ours, theirs in zip_longest(suspect_writes, other_writes):
        if ours and theirs and ours.hash == theirs.hash:
            continue
        if ours and theirs and ours.op and (ours.op, ours.stack) == (theirs.op, theirs.stack):
            rank, write = suspect, ours
            message = _describe_same_op(attempt, name, {suspect: ours, other: theirs})
        elif len(suspect_writes) >= len(other_writes):
            rank, write = suspect, ours
            message = _describe_extra_write(write, rank, peer=other)
        else:
            rank, write = other, theirs
            message = _describe_extra_write(write, rank, peer=suspect)
        accesses = _reads_and_writes(attempt, rank, [name])
        return ReplayFault(FaultKind.DIVERGENCE, message, rank, write, accesses)
    return None


def _describe_extra_write(write: TensorAccess, rank: int, peer: int) -> str:
    where = f"on rank {rank}, and not on rank {peer}"
    if write.op:
        return f"{write.title} wrote {write.tensor} {where}."
    return (
        f"{write.tensor} changed {where}, just before this line. "
        "No torch op wrote it: NumPy, native code or the hardware did."
    )


def _describe_same_op(attempt: ReplayAttempt, name: str, writes: dict[int, TensorAccess]) -> str:
    """Describe an op that two ranks ran with different results. `writes` is by rank."""
    inputs = []
    for number, write in writes.items():
        ops = attempt.require_trace().ranks[number].of_kind(Kind.OP)
        inputs.append([op_inputs(op) for op in ops if op.seq == write.event])
    how = "although its inputs were equal" if inputs[0] == inputs[1] else "as its inputs differed"
    ranks = " and ".join(str(number) for number in sorted(writes))
    title = next(iter(writes.values())).title
    return f"{name} was equal on ranks {ranks} until {title} wrote it, {how}."


def _tensor_accesses(attempt: ReplayAttempt, findings: Sequence[Finding]) -> ReplayFault | None:
    """List the ops that used the findings' tensors, on the first rank that the findings name."""
    names = tensors_to_track(findings)
    ranks = []
    for finding in findings:
        ranks += [*finding.blame, *finding.ranks]
    for rank in ranks:
        accesses = _reads_and_writes(attempt, rank, names)
        if not accesses:
            continue
        writes = [each for each in accesses if each.action == "write"]
        updated = {each.tensor for each in writes if each.part == "value"}
        message = f"These ops read or wrote {some_of(names, _MAX_TRACKED_TENSORS)}."
        if unchanged := [name for name in names if name not in updated]:
            message += f" None changed {some_of(unchanged, _MAX_TRACKED_TENSORS)}."
        return ReplayFault(FaultKind.TOUCH, message, rank, (writes or accesses)[0], accesses)
    return None


def _reads_and_writes(attempt: ReplayAttempt, rank: int, names: list[str]) -> list[TensorAccess]:
    accesses = attempt.report_of(rank).touches
    return [each for each in accesses if each.tensor in names and each.action != "found"]


def _values_of(attempt: ReplayAttempt, rank: int, name: str) -> list[TensorAccess]:
    """Return the first sight of a tensor's value on a rank, and each write to it."""
    accesses = [each for each in attempt.report_of(rank).touches if each.tensor == name]
    return [each for each in accesses if each.part == "value" and each.action != "read"]
