"""Replays a step from plan to verdict, fault and cause."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.words import some_of
from ranktrace._replay.attempt.runner import Attempt, Workshop
from ranktrace._replay.capsule.result import CapsuleResult
from ranktrace._replay.fallback import Climb, climb
from ranktrace._replay.fault import Fault, name_op
from ranktrace._replay.isolate.find_cause import Cause, changed_files, find_cause
from ranktrace._replay.isolate.find_fault import (
    first_differing_op,
    is_hidden_by_compilation,
    isolate,
    tensors_to_track,
)
from ranktrace._replay.mailbox import Watch
from ranktrace._replay.planning.plan import ReplayPlan

_LAST_WRITES_SECONDS = 1


@dataclass
class Result:
    plan: ReplayPlan
    findings: Sequence[Finding]  # of the replayed step
    climb: Climb
    witness: Attempt  # in which the fault was seen
    fault: Fault | None = None
    cause: Cause | None = None
    precision: CapsuleResult | None = None
    output: Path | None = None
    notes: list[str] = field(default_factory=list)
    written: list[str] = field(default_factory=list)  # says where each file went

    @property
    def is_exact(self) -> bool:
        return self.climb.best.is_exact


def replay(
    workshop: Workshop, plan: ReplayPlan, findings: Sequence[Finding], taped_rank: int | None = None
) -> Result:
    tensors = tensors_to_track(findings)
    watch = Watch(keep=list(plan.options.keep), tensors=tensors, taped_rank=taped_rank)
    state = climb(workshop, plan, watch)
    state.watched.require_trace()
    result = Result(plan, findings, state, state.watched, isolate(state.watched, findings))
    if is_hidden_by_compilation(state.watched, result.fault):
        _look_without_compilation(workshop, result)
    if result.is_exact:  # a snapshot may hold what the script had read from them
        ended = max(rank.last_alive for rank in plan.run.ranks.values()) + _LAST_WRITES_SECONDS
        if names := changed_files(state.best, ended):
            result.notes.append(f"The script reads files that are newer: {some_of(names, 5)}.")
    else:
        result.cause = find_cause(workshop, state)
        if result.fault is None or result.fault.kind == "touch":
            result.fault = result.cause.fault or result.fault
    return result


def hold_against(workshop: Workshop, result: Result, other: ReplayPlan) -> None:
    """Replays the same step of another run, and makes the first differing op the fault."""
    theirs = climb(workshop, other, Watch()).watched
    if not theirs.is_exact:
        result.notes.append(f"Step {other.step} of {other.run.path} did not replay exactly.")
    ours, others = result.climb.watched.require_trace().ranks, theirs.require_trace().ranks
    found = [
        (op, number)
        for number in result.plan.last_calls
        if number in ours and number in others
        if (op := first_differing_op(ours[number], others[number]))
    ]
    if not found:
        result.notes.append(f"Every op of the step gives the same as in {other.run.path}.")
        return
    (seen, has_equal_inputs), rank = min(found, key=lambda each: not each[0][1])
    if "instead" in seen:
        how = f"runs where {other.run.path} runs {seen['instead']}"
    elif not has_equal_inputs:
        how = f"is the first to differ from {other.run.path}, and its inputs came in different"
    elif seen.get("random"):
        how = f"draws other random numbers than in {other.run.path}"
    else:
        how = f"gets the same tensors as in {other.run.path}, and gives another result"
    result.fault = Fault("divergence", f"{name_op(seen)} {how}.", rank, seen)
    result.witness = result.climb.watched


def debug(workshop: Workshop, result: Result, rank: int | None, *, at_fault: bool) -> None:
    """Once more, since a fault is known only when the step is over."""
    fault, witness = result.fault if at_fault else None, result.witness
    if fault and "number" not in fault.seen:
        result.notes.append("The debugger stopped at the step's start, and not at this op.")
        rank, fault = fault.rank, None
    rank = fault.rank if fault else next(iter(result.plan.last_calls)) if rank is None else rank
    watch = replace(witness.watch, taped_rank=None, debugged_rank=rank)
    watch = replace(watch, stop_after_op=max(fault.seen["number"], 1) if fault else None)
    workshop.attempt(result.plan, witness.start, watch, "Debugging")


def _look_without_compilation(workshop: Workshop, result: Result) -> None:
    watched = result.climb.watched
    watch = replace(watched.watch, eager=True, taped_rank=None)
    eager = workshop.attempt(result.plan, watched.start, watch, "Without torch.compile")
    fault = isolate(eager, result.findings)
    if fault and fault.kind == "non-finite":
        result.fault, result.witness = fault, eager
        result.notes.append(
            "Compiled kernels hide their ops, so the op was found in a further run of this step "
            "without torch.compile."
        )
    else:
        result.notes.append("Without torch.compile the step stays finite.")
