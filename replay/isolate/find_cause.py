"""Says why a replay is not exact: the source, the data, the software, or the recording's machine.

The ordinary causes are looked for first. Corruption, which means faulty hardware or a stray write,
is named only when nothing else is left that could explain the difference.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from ranktrace._analyzer.compare.divergence import Divergence
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.words import some_of, span_of_ranks
from ranktrace._replay.attempt.changes import environment_changes, is_in_another_job
from ranktrace._replay.attempt.runner import AttemptRunner, ReplayAttempt
from ranktrace._replay.exactness import first_disagreement, is_contribution
from ranktrace._replay.fallback import FallbackOutcome
from ranktrace._replay.fault import FaultKind, ReplayFault
from ranktrace._replay.isolate.differing_op import DifferingOp, first_differing_ops
from ranktrace._replay.isolate.unrecorded_inputs import unrecorded_inputs
from ranktrace._replay.mailbox import WatchOptions
from ranktrace._replay.nondeterminism import allows_nondeterminism
from ranktrace._replay.planning.starts import estimate_start
from ranktrace._tracer.format.vocabulary import Kind, Role

# A first difference in one of these came from outside the computation.
_DATA_ROLES = (Role.BATCH, Role.INPUT, Role.SAMPLE, Role.LOADED)
# What else `--deterministic` sets for an op, by a part of the op's name.
_DETERMINISM_FLAGS = {
    "convolution": "torch.backends.cudnn.deterministic = True",
    "cudnn": "torch.backends.cudnn.deterministic = True",
    "mm.": "CUBLAS_WORKSPACE_CONFIG=:4096:8",
}
_MAX_SHOWN_ENVIRONMENT_CHANGES = 6
_SNAPSHOT_DOUBT = (
    "The snapshot may lack some of the script's state. A re-run from the start, which --full "
    "allows, would tell."
)
_RECORD_AGAIN = "Record the job again, and compare the two runs with `trace diff`."
_ON_A_GPU = (
    "The job ran on a GPU without deterministic algorithms, where runs differ by rounding. For an "
    "exact replay, record with --deterministic."
)
_DETERMINISM_WOULD_TELL = "A recording with --deterministic would show what else has changed."


class CauseKind(StrEnum):
    """The kinds of cause. docs/replay.md gives the evidence for each."""

    SOURCE = "source"
    DATA = "data"
    ENVIRONMENT = "environment"
    NONDETERMINISM = "nondeterminism"
    RANDOMNESS = "randomness"
    CORRUPTION = "corruption"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class MismatchCause:
    """Why a replay differs from the recording."""

    kind: CauseKind
    message: str
    names: Sequence[str] = ()  # of what has changed, or was not recorded
    blame: Sequence[int] = ()  # the ranks that computed a corrupt value
    fault: ReplayFault | None = None  # the nondeterministic op
    ruled_out: Sequence[str] = ()


def find_cause(runner: AttemptRunner, attempts: FallbackOutcome) -> MismatchCause:
    """Explain a replay that is not exact. This may take further attempts."""
    attempt = attempts.watched
    plan = attempt.plan
    first = attempt.verification.first
    assert first is not None
    is_by_chance = attempts.drift.is_by_chance
    if is_by_chance and attempts.disagreement:
        return _nondeterminism(runner, attempts, attempts.disagreement)
    if names := [plan.run.short_path(file) for file in plan.changed_sources]:
        message = f"The source has changed: {some_of(names, 5)}."
        return MismatchCause(CauseKind.SOURCE, message, names)
    if names := changed_files(attempt, since=plan.launch.started) + plan.leftovers.lost:
        message = f"The script reads files that have changed since: {some_of(names, 5)}."
        return MismatchCause(CauseKind.DATA, message, names)
    if names := _environment_changes(attempt):
        message = f"The environment differs: {'; '.join(names[:_MAX_SHOWN_ENVIRONMENT_CHANGES])}."
        return MismatchCause(CauseKind.ENVIRONMENT, message, names)
    if "seeds" in plan.run.left_out:
        doubt = (
            "The run was packed without its seeds, so its random draws may be others. Replay the "
            "original, or a pack that was made with --tensors."
        )
        return _unknown(attempts, doubt)
    if attempt.start.snapshots and (first.step == attempt.start.step or not first.tensors):
        return _unknown(attempts, _SNAPSHOT_DOUBT)
    is_initial_state = first.step == 0 and first.role in (Role.WEIGHT, Role.BUFFER)
    if first.role in _DATA_ROLES or is_initial_state:
        message = "The script gets other data than it did, from no file that it opens."
        if is_in_another_job(plan.run.ranks[first.rank], attempt.replayed_ranks.get(first.rank)):
            message += " It also has another SLURM_JOB_ID, from which it may take a seed or a path."
        return MismatchCause(CauseKind.DATA, message)
    if is_by_chance and attempt.verification.begins_unmeasured:
        doubt = "The size of the difference cannot be told, as --max-size dropped that detail."
        return _unknown(attempts, f"{doubt} {_ON_A_GPU}")
    if is_by_chance:
        message = (
            "The first difference is as small as rounding. No second replay has differed from this "
            f"one, so a kernel varies only now and then, or is chosen by timing. {_ON_A_GPU}"
        )
        return MismatchCause(CauseKind.NONDETERMINISM, message)
    if attempts.disagreement:
        doubt = "Two replays differ from each other, but by much less than from the recording."
        return _unknown(attempts, f"{doubt} {_DETERMINISM_WOULD_TELL}")
    if allows_nondeterminism(plan):  # then no replay is a yardstick for the hardware
        return _unknown(attempts, _DETERMINISM_WOULD_TELL)
    return _corruption_or_unknown(runner, attempts, first)


def changed_files(attempt: ReplayAttempt, since: float) -> list[str]:
    """Return the files that the script read and that were modified later, but not by the job."""
    plan = attempt.plan
    own_folders = (f"{os.path.abspath(plan.run.path)}/", f"{attempt.scratch_folder.absolute()}/")
    changed = []
    for path in attempt.files_read():
        is_newer = os.path.isfile(path) and os.path.getmtime(path) > since
        if is_newer and not path.startswith(own_folders) and not plan.leftovers.covers(path):
            changed.append(plan.run.short_path(path))
    return changed


def _environment_changes(attempt: ReplayAttempt) -> list[str]:
    recorded_ranks = attempt.plan.run.ranks
    changes = []
    for number, rank in attempt.replayed_ranks.items():
        if number in recorded_ranks:
            changes += environment_changes(recorded_ranks[number], rank)
    return list(dict.fromkeys(changes))


def _unknown(attempts: FallbackOutcome, doubt: str, names: Sequence[str] = ()) -> MismatchCause:
    ruled_out = _ruled_out(attempts)
    message = f"The cause is not known. {doubt} Ruled out: {some_of(ruled_out, len(ruled_out))}."
    return MismatchCause(CauseKind.UNKNOWN, message, names, ruled_out=ruled_out)


def _ruled_out(attempts: FallbackOutcome) -> list[str]:
    """Return what `find_cause` has looked for before it comes to corruption or gives up."""
    checked = ["changes to recorded source files", "newer data files", "other versions or settings"]
    if attempts.repeat and attempts.repeat.trace and not attempts.disagreement:
        checked.append("nondeterminism between two replays")
    return checked


def _corruption_or_unknown(
    runner: AttemptRunner, attempts: FallbackOutcome, first: Divergence
) -> MismatchCause:
    """Blame the recording's machine, unless a third replay finds an input that was not recorded."""
    attempt = attempts.watched
    if attempts.repeat is None:
        return _unknown(attempts, "To tell why, it must be repeated, which --full allows.")
    if attempt.start.snapshots:
        return _unknown(attempts, _SNAPSHOT_DOUBT)
    corrupt = _corrupt_contributions(attempt, first)
    if corrupt:
        first = corrupt[0]
    else:
        for each in attempt.verification.divergences:
            if each.step == first.step and each.role == first.role:
                corrupt.append(each)
    blame = sorted({each.rank for each in corrupt})

    watch = WatchOptions(ops=False, inputs=True)
    third = runner.attempt(attempts.repeat.plan, attempts.repeat.start, watch, "Listing its inputs")
    names = unrecorded_inputs(third) if third.trace else []
    if names:
        doubt = (
            f"The step may depend on what was not recorded: {some_of(names, 5)}. Replay with "
            "that as it was, or record again without it."
        )
        return _unknown(attempts, doubt, names)
    if doubt := _other_explanation(attempt, first, blame) or _doubt_from_third(attempt, third):
        return _unknown(attempts, doubt)
    message = (
        f"The recorded run went wrong on {span_of_ranks(blame)} in step {first.step}. Two "
        "replays agree with each other, and with every earlier step of the recording, until "
        f"{attempt.verification.describe(first)}. The script's Python code reads nothing that "
        "was not recorded. That is the mark of faulty hardware or of a stray write."
    )
    ruled_out = [*_ruled_out(attempts), "other inputs"]
    return MismatchCause(CauseKind.CORRUPTION, message, blame=blame, ruled_out=ruled_out)


def _corrupt_contributions(attempt: ReplayAttempt, first: Divergence) -> list[Divergence]:
    """Return what differed on its way into the step's first reduction that got a different input.

    A sharded gradient is first read after its reduction, on a rank that may not be at fault.
    """
    if first.role not in (Role.GRADIENT, Role.APPLIED_GRADIENT, Role.OUTPUT):
        return []
    by_position: dict[int, list[Divergence]] = defaultdict(list)  # among the step's collectives
    for each in attempt.verification.incidental:
        is_reduction = each.event.subject in ("reduce_scatter", "all_reduce")
        if each.step != first.step or not is_reduction or not is_contribution(each):
            continue
        if first.role == Role.OUTPUT and not each.event.inside(Kind.FORWARD):
            continue
        step = attempt.plan.run.ranks[each.rank].steps[each.step]
        by_position[step.of_kind(Kind.COLLECTIVE).index(each.event)].append(each)
    return by_position[min(by_position)] if by_position else []


def _other_explanation(attempt: ReplayAttempt, first: Divergence, blame: Sequence[int]) -> str:
    """Say what else would look like corruption here, and what to try. Empty if nothing would."""
    run = attempt.plan.run
    if run.missing_ranks:
        absent = span_of_ranks(run.missing_ranks)
        return f"There is no trace of {absent} to compare. Add its files to the run."
    if len(attempt.plan.last_calls) < len(run.ranks):
        return "It may lie on a rank that was not compared. Replay without --rank."
    if any(rank.has_gap_in(first.step) for rank in run.ranks.values()):
        return f"The recording has a gap in step {first.step}, which `trace check` describes."
    for each in attempt.verification.incidental:
        if each.kind == "rng" and each.step <= first.step:
            return f"A random generator has another state in step {each.step}. Seed it."
    if not first.tensors:
        return f"The script takes another course, and not only other values. {_RECORD_AGAIN}"
    if len(run.ranks) > 1 and len(blame) == len(run.ranks):
        return f"All ranks differ at once, which a fault of one does not explain. {_RECORD_AGAIN}"
    if _chooses_kernels_by_timing(attempt, first.rank):
        return "cudnn.benchmark or torch.compile may have chosen other kernels. Record without."
    if first.step == 0:
        return f"No step shows that the replay computes as the recording did. {_RECORD_AGAIN}"
    return ""


def _chooses_kernels_by_timing(attempt: ReplayAttempt, rank: int) -> bool:
    is_compiled = attempt.report_of(rank).compiled
    for event in attempt.plan.run.ranks[rank].of_kind(Kind.SETTINGS):
        if event.details.get("gpu") and (is_compiled or event.details.get("cudnn_benchmark")):
            return True
    return False


def _doubt_from_third(attempt: ReplayAttempt, third: ReplayAttempt) -> str:
    """Say what is wrong with the attempt that listed the inputs. Empty if nothing is."""
    if third.trace is None or third.outcome.shortfall:
        return f"A replay that was to list the script's inputs failed. {_RECORD_AGAIN}"
    if any(report.compiled for report in attempt.reports.values()):
        return ""  # the third ran without torch.compile, and so may round differently
    if first_disagreement(third.plan, third.start, attempt.trace, third.trace):
        return "A third replay differs from the first two. Record with --deterministic."
    return ""


def _nondeterminism(
    runner: AttemptRunner, attempts: FallbackOutcome, disagreement: Event
) -> MismatchCause:
    """Find the op that makes two replays differ. `disagreement` is the call in which they do."""
    summary = f"Two replays differ from each other, from step {disagreement.step}."
    plan = attempts.watched.plan
    is_expected = allows_nondeterminism(plan) and attempts.watched.verification.begins_with_rounding
    if is_expected and not plan.options.full:
        advice = "--full looks for the op, which takes up to two more starts."
        return MismatchCause(CauseKind.NONDETERMINISM, f"{summary} {_ON_A_GPU} {advice}")
    differing = _watch_step_twice(runner, attempts, disagreement.step)
    for each in differing:
        if each.has_equal_inputs and not each.has_other_rng_state:
            message = f"{each.op.title} gives different results for equal inputs."
            fault = ReplayFault(FaultKind.NONDETERMINISM, message, each.rank, each.op)
            text = f"{summary} {message} {_determinism_advice(each.op.op)}"
            return MismatchCause(CauseKind.NONDETERMINISM, text, fault=fault)
    if disagreement.kind == Kind.BATCH:
        where = "the batch"
    elif differing:
        where = differing[0].op.title
    else:
        advice = "Which op is to blame did not show again. Record with --deterministic."
        return MismatchCause(CauseKind.NONDETERMINISM, f"{summary} {advice}")
    return MismatchCause(
        CauseKind.RANDOMNESS,
        f"{summary} It first shows in {where}, and comes from outside torch's ops: the clock, "
        "os.urandom, the order of threads, a collective or a compiled kernel.",
    )


def _watch_step_twice(
    runner: AttemptRunner, attempts: FallbackOutcome, step: int
) -> list[DifferingOp]:
    """Compare two attempts that watched this step's ops, making those that are missing."""
    watched = attempts.watched
    plan = watched.plan.for_step(step)
    start = estimate_start(plan, watched.start.method, watched.start.snapshots)
    made = (watched, attempts.repeat)
    pair = [each for each in made if each and each.plan.step == step and each.watch.ops]
    while len(pair) < 2:
        pair.append(runner.attempt(plan, start, WatchOptions(), "Finding the op"))
    ours, theirs = (each.trace for each in pair)
    if ours is None or theirs is None:
        return []
    return first_differing_ops(ours, theirs, ours.ranks)


def _determinism_advice(op_name: str) -> str:
    if not op_name.startswith("aten."):
        return "It is not one of torch's own, so no flag of torch's makes it repeatable."
    remedy = "torch.use_deterministic_algorithms(True)"
    flags = [flag for part, flag in _DETERMINISM_FLAGS.items() if part in op_name]
    if flags:
        remedy += f" and {flags[0]}"
    return f"Record with --deterministic, which sets {remedy}."
