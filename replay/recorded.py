"""Replays a step as it was recorded: attempts until one is exact, then the fault and the cause.

`--against` and `--pdb` build on that result, with further attempts of their own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ranktrace._analyzer.check.config_file import load_config
from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.words import some_of
from ranktrace._replay.attempt.runner import AttemptRunner, ReplayAttempt
from ranktrace._replay.capsule.run.details import CapsuleDetails
from ranktrace._replay.fallback import FallbackOutcome, attempt_with_fallbacks
from ranktrace._replay.fault import FaultKind, ReplayFault
from ranktrace._replay.isolate.differing_op import first_differing_ops
from ranktrace._replay.isolate.find_cause import CauseKind, MismatchCause, changed_files, find_cause
from ranktrace._replay.isolate.find_fault import (
    find_fault,
    is_hidden_by_compilation,
    tensors_to_track,
)
from ranktrace._replay.mailbox import WatchOptions
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.recurrence import Recurrence, find_recurrences
from ranktrace._replay.result import ReplayResult
from ranktrace._replay.watchers.records import NanOrigin, NanSource
from ranktrace._tracer.format.vocabulary import Role

# A job's last writes to its own files may be dated a little after its last heartbeat.
_LAST_WRITES_SECONDS = 1


@dataclass
class RunDetails:
    """The part of a `ReplayResult` that only the replay of a recorded command has."""

    plan: ReplayPlan
    findings: Sequence[Finding]  # of the replayed step
    recurrences: Sequence[Recurrence]  # one for each finding
    attempts: FallbackOutcome
    fault_attempt: ReplayAttempt  # the attempt in which the fault was seen
    cause: MismatchCause | None = None  # why the replay is not exact
    precision: ReplayResult[CapsuleDetails] | None = None  # for `--precision`
    output: Path | None = None  # where the replay's trace was saved
    notes: list[str] = field(default_factory=list)
    written: list[str] = field(default_factory=list)  # a sentence for each file that was saved


def replay_recorded(
    runner: AttemptRunner,
    plan: ReplayPlan,
    findings: Sequence[Finding],
    taped_rank: int | None = None,
) -> ReplayResult[RunDetails]:
    """Replay the plan's step, whose findings these are. `taped_rank` also writes a capsule."""
    watch = WatchOptions(
        keep=list(plan.options.keep), tensors=tensors_to_track(findings), taped_rank=taped_rank
    )
    attempts = attempt_with_fallbacks(runner, plan, watch)
    attempts.watched.require_trace()
    best = attempts.best
    recurrences = find_recurrences(best, findings, load_config())
    details = RunDetails(plan, findings, recurrences, attempts, fault_attempt=attempts.watched)
    result = ReplayResult(
        step=plan.step,
        ranks=list(plan.last_calls),
        match=best.verification.match_given(attempts.drift.noise),
        method=best.start.method,
        distance=best.verification.distance,
        seconds=runner.seconds,
        fault=find_fault(attempts.watched, findings),
        details=details,
    )
    if is_hidden_by_compilation(attempts.watched, result.fault):
        _find_fault_without_compilation(runner, result)
    if result.is_exact:
        _note_newer_files(details)
        return result

    if any(report.has_restored_weights for report in best.reports.values()):
        details.notes.append(f"Step {plan.step} was given the weights that were kept at the NaN.")
    if any(
        each.finding.rule == "non-finite" and each.has_recurred is False for each in recurrences
    ):
        _look_for_missing_nan(runner, result)
    details.cause = details.cause or find_cause(runner, attempts)
    if result.fault is None and not findings:  # beside a finding, it would pass for its fault
        result.fault = details.cause.fault
    return result


def compare_with_run(
    runner: AttemptRunner, result: ReplayResult[RunDetails], other: ReplayPlan
) -> None:
    """Replay the same step of another run, and make the first op that differs the fault."""
    details = result.details
    path = other.run.path
    other_attempt = attempt_with_fallbacks(runner, other, WatchOptions()).watched
    if not other_attempt.is_exact:
        details.notes.append(f"Step {other.step} of {path} did not replay exactly.")
    ours = details.attempts.watched.require_trace()
    differing = first_differing_ops(ours, other_attempt.require_trace(), result.ranks)
    if not differing:
        details.notes.append(f"Every op of the step gives the same as in {path}.")
        return
    # An op that differs for equal inputs is the source. Other ranks may only have received it.
    first = max(differing, key=lambda each: each.has_equal_inputs)
    if first.other_name is not None:
        how = f"runs where {path} runs {first.other_name}"
    elif not first.has_equal_inputs:
        how = f"is the first to differ from {path}, and its inputs came in different"
    elif first.has_other_rng_state:
        how = f"draws other random numbers than in {path}"
    else:
        how = f"gets the same tensors as in {path}, and gives another result"
    message = f"{first.op.title} {how}."
    result.fault = ReplayFault(FaultKind.DIVERGENCE, message, first.rank, first.op)
    details.fault_attempt = details.attempts.watched


def debug_step(
    runner: AttemptRunner, result: ReplayResult[RunDetails], rank: int | None, *, at_fault: bool
) -> None:
    """Replay the step once more, and stop in pdb. A fault is known only when the step is over."""
    details = result.details
    stop_after_op = None
    if at_fault and result.fault:
        rank = result.fault.rank
        if result.fault.op.number is None:
            details.notes.append("The debugger stopped at the step's start, and not at this op.")
        else:
            stop_after_op = max(result.fault.op.number, 1)
    elif rank is None:
        rank = result.ranks[0]
    earlier = details.fault_attempt
    watch = replace(earlier.watch, taped_rank=None, debugged_rank=rank, stop_after_op=stop_after_op)
    runner.attempt(details.plan, earlier.start, watch, "Debugging")


def _find_fault_without_compilation(
    runner: AttemptRunner, result: ReplayResult[RunDetails]
) -> None:
    details = result.details
    watched = details.attempts.watched
    watch = replace(watched.watch, eager=True, taped_rank=None)
    eager = runner.attempt(details.plan, watched.start, watch, "Without torch.compile")
    fault = find_fault(eager, details.findings)
    if fault is None or fault.kind != FaultKind.NON_FINITE:
        details.notes.append("Without torch.compile the step stays finite.")
        return
    result.fault = fault
    details.fault_attempt = eager
    details.notes.append(
        "Compiled kernels hide their ops, so the op was found in a further run of this step "
        "without torch.compile."
    )


def _look_for_missing_nan(runner: AttemptRunner, result: ReplayResult[RunDetails]) -> None:
    """Say why a NaN has not come again: from other weights, or from uninitialised memory."""
    details = result.details
    watched = details.attempts.watched
    for each in watched.verification.divergences:
        if each.step == result.step and each.role in (Role.WEIGHT, Role.BATCH):
            details.notes.append(
                f"Step {result.step} did not start from the recorded {each.kind}, and whether a "
                "value overflows can depend on the last bit. Record with --deterministic."
            )
            return
    watch = replace(watched.watch, fills_new_memory=True, taped_rank=None)
    filled = runner.attempt(details.plan, watched.start, watch, "With NaN in all new memory")
    fault = find_fault(filled, details.findings)
    if fault and isinstance(fault.op, NanOrigin) and fault.op.how == NanSource.UNINITIALISED:
        result.fault = fault
        details.fault_attempt = filled
        message = (
            "The step reads uninitialised memory, which holds other values in each run. The fault "
            "was found in a further run, in which all new memory held NaN."
        )
        details.cause = MismatchCause(CauseKind.UNKNOWN, message, ["uninitialised memory"])


def _note_newer_files(details: RunDetails) -> None:
    """Name changed files even after an exact replay: a snapshot may hold their old content."""
    ended = max(rank.last_alive for rank in details.plan.run.ranks.values())
    if names := changed_files(details.attempts.best, since=ended + _LAST_WRITES_SECONDS):
        details.notes.append(f"The script reads files that are newer: {some_of(names, 5)}.")
