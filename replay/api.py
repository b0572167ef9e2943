"""The way into replay: `run_replay` is all that `trace replay` and `ranktrace.replay` do.

It checks the options, makes a plan, has the user approve it, and then hands over to `recorded.py`,
`edited.py` or a capsule. The package's `__init__.py` lists the stages.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from rich.text import Text

from ranktrace._analyzer.check.config_file import load_config
from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.diff import entry
from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.run import Run
from ranktrace._replay.attempt.nodes import attempts_folder
from ranktrace._replay.attempt.progress import ReplayProgress
from ranktrace._replay.attempt.runner import AttemptRunner
from ranktrace._replay.attempt.save_run import require_unused_folder, save_as_run
from ranktrace._replay.capsule.run.supervisor import run_capsule
from ranktrace._replay.edited import replay_edited
from ranktrace._replay.planning import consent
from ranktrace._replay.planning.plan import ReplayOptions, ReplayPlan, first_suspect_step, make_plan
from ranktrace._replay.planning.redacted import require_source
from ranktrace._replay.recorded import RunDetails, compare_with_run, debug_step, replay_recorded
from ranktrace._replay.render.capsule import capsule_json, capsule_lines
from ranktrace._replay.render.edited import edited_json, edited_lines
from ranktrace._replay.render.recorded import recorded_json, recorded_lines, stored_note
from ranktrace._replay.result import ReplayResult
from ranktrace._tracer.format.capsule_file import is_capsule
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.launch.supervisor.output_folder import reserve_run


@dataclass(frozen=True)
class ReplayRequest:
    """The options of `trace replay`."""

    path: Path | None = None  # a run or a capsule; None for the latest run
    attempt: int | None = None
    step: int | None = None
    rank: int | None = None
    output: Path | None = None
    against: Path | None = None
    save: Path | None = None
    device: str | None = None
    precision: bool = False
    edited: bool = False
    pdb: str | None = None  # "start", or "fault" to stop at the fault if there is one
    options: ReplayOptions = field(default_factory=ReplayOptions)


@dataclass(frozen=True)
class ReplayAnswer:
    """A `ReplayResult` as JSON and as text.

    Both are rendered at once, since the attempts' traces are deleted when the replay returns.
    """

    succeeded: bool  # the replay is exact, or the edit has removed the finding
    json: Json
    lines: list[Text]


def run_replay(
    request: ReplayRequest, approve: Callable[[ReplayPlan], None], progress: ReplayProgress
) -> ReplayAnswer:
    """Replay a step of a run, or run a capsule.

    `approve` is shown each plan before anything runs, and raises an exception to refuse it.
    """
    if request.path is not None and is_capsule(request.path):
        return _replay_capsule(request, request.path)
    _check_options(request)
    run = open_run(request.path, request.attempt)
    config = load_config()
    other_run = open_run(request.against) if request.against else None
    findings = check(run, config).findings

    step = _choose_step(request, run, other_run, findings)
    plan = make_plan(run, step, request.rank, request.options)
    other_plan = None
    if other_run:
        other_plan = make_plan(other_run, step, request.rank, replace(request.options, launcher=()))
    plans = [plan, other_plan] if other_plan else [plan]
    for each in plans:
        require_source(each, is_edited=request.edited)
        # Only an edit that needs the state before its step runs the source that the trace holds.
        approve(replace(each, is_as_recorded=request.edited and step > 0))

    with _with_output(request) as request, attempts_folder(plans) as folder:
        runner = AttemptRunner(folder, progress)
        if request.edited:
            edit = replay_edited(runner, plan, findings, config, request.output)
            return ReplayAnswer(edit.details.is_fixed, edited_json(edit), list(edited_lines(edit)))
        step_findings = [finding for finding in findings if finding.step == step]
        return _replay_run(request, runner, plan, other_plan, step_findings)


def _replay_run(
    request: ReplayRequest,
    runner: AttemptRunner,
    plan: ReplayPlan,
    other_plan: ReplayPlan | None,
    findings: list[Finding],
) -> ReplayAnswer:
    needs_capsule = request.save or request.precision
    if needs_capsule and plan.uses_a_graph:
        raise TraceError(f"step {plan.step} uses a CUDA graph, whose ops cannot be taped")
    taped_rank = _most_suspect_rank(plan, findings) if needs_capsule else None
    result = replay_recorded(runner, plan, findings, taped_rank)
    if plan.uses_a_graph:
        result.details.notes.append("The ops inside the step's CUDA graphs could not be watched.")
    if other_plan:
        compare_with_run(runner, result, other_plan)
    if request.output:
        _save_trace(result, request.output)
    if taped_rank is not None:
        _use_capsule(request, result.details, taped_rank)
    if request.pdb:
        debug_step(runner, result, request.rank, at_fault=request.pdb == "fault")
    result.seconds = runner.seconds
    return ReplayAnswer(result.is_exact, recorded_json(result), list(recorded_lines(result)))


def _replay_capsule(request: ReplayRequest, path: Path) -> ReplayAnswer:
    needing_a_run = {
        "-o": request.output,
        "--against": request.against,
        "--save": request.save,
        "--edited": request.edited,
        "--pdb": request.pdb,
        "--keep": request.options.keep,
        "a launcher": request.options.launcher,
    }
    for flag, value in needing_a_run.items():
        if value:
            raise TraceError(f"{path} is a capsule, and {flag} needs a run")
    result = run_capsule(path, device=request.device, precision=request.precision)
    (rank,) = result.ranks
    if request.step not in (None, result.step) or request.rank not in (None, rank):
        raise TraceError(f"{path} holds step {result.step} of rank {rank}, and no other")
    return ReplayAnswer(result.is_exact, capsule_json(result), list(capsule_lines(result)))


def _check_options(request: ReplayRequest) -> None:
    """Refuse what cannot work now, and not after a replay that may take long."""
    if request.device:
        raise TraceError("--device runs a capsule elsewhere; make one first, with --save step.h5")
    needing_the_recorded_step = {
        "--against": request.against,
        "--save": request.save,
        "--precision": request.precision,
        "--pdb": request.pdb,
    }
    for flag, value in needing_the_recorded_step.items():
        if value and request.edited:
            raise TraceError(f"{flag} looks at the recorded step, and --edited runs another")
    if request.output:
        require_unused_folder(request.output)
    if request.save and request.save.exists():
        raise TraceError(f"{request.save} exists; choose another name for --save")
    if request.save and not request.save.absolute().parent.is_dir():
        raise TraceError(f"there is no folder {request.save.parent} for --save")


def _choose_step(
    request: ReplayRequest, run: Run, other_run: Run | None, findings: list[Finding]
) -> int:
    if request.step is not None:
        return request.step
    if other_run is None:
        return first_suspect_step(run, findings)
    first = entry.diff(run, other_run).first
    if first is None:
        raise TraceError(
            f"{run.path} and {other_run.path} show no difference; choose a step with --step"
        )
    return first.step


def _most_suspect_rank(plan: ReplayPlan, findings: list[Finding]) -> int:
    """Return the first verified rank that a finding blames or names, or else the lowest."""
    for finding in findings:
        for rank in (*finding.blame, *finding.ranks):
            if rank in plan.last_calls:
                return rank
    return min(plan.last_calls)


@contextmanager
def _with_output(request: ReplayRequest) -> Iterator[ReplayRequest]:
    """Give a request with `--keep` but without `-o` a new folder, for the tensors to go to."""
    if request.output or not request.options.keep:
        yield request
        return
    output = reserve_run("replay")
    try:
        yield replace(request, output=output)
    finally:
        with suppress(OSError):
            output.rmdir()  # if it is still empty


def _save_trace(result: ReplayResult[RunDetails], output: Path) -> None:
    """Keep the best attempt as a run of the user's own, which can be replayed in its turn."""
    details = result.details
    attempt = details.attempts.best
    details.output = output
    save_as_run(attempt, output, stored_note(result))
    saved = open_run(output)
    for launch in saved.launches:
        consent.remember_launch(launch)
        consent.remember_commands(saved, launch)
        # Not from `saved`, which also has the recording's copies of files that may not have run.
        consent.remember_sources(attempt.require_trace(), launch)
    details.written.append(f"The replay's trace is in {output}.")


def _use_capsule(request: ReplayRequest, details: RunDetails, rank: int) -> None:
    """Run the capsule that the agent wrote for `--precision`, and move it for `--save`."""
    attempt = details.attempts.watched
    capsule = attempt.mailbox.capsule_path(rank)
    if not capsule.exists():
        cause = attempt.report_of(rank).tape_failure or attempt.outcome.shortfall
        raise TraceError(f"the step could not be taped: {cause}")
    if request.precision:
        details.precision = run_capsule(capsule, precision=True)
    if request.save:
        try:
            request.save.touch(0o600)  # or a copy to another file system begins readable by all
            shutil.move(capsule, request.save)
        except OSError as error:
            raise TraceError(f"cannot write {request.save}: {error.strerror}") from error
        details.written.append(f"The capsule of rank {rank} is {request.save}.")
        if not attempt.is_exact:
            details.notes.append("The capsule holds the step as it was replayed, not as recorded.")
