"""All that `trace replay` does, for the command and for the Python API alike."""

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
from ranktrace._replay.attempt.nodes import workshop_folder
from ranktrace._replay.attempt.runner import Progress, Workshop
from ranktrace._replay.attempt.save_run import keep_run, require_free
from ranktrace._replay.capsule import render as capsule_render
from ranktrace._replay.capsule.running import is_capsule, run_capsule
from ranktrace._replay.edited import try_edit
from ranktrace._replay.mailbox import CAPSULE
from ranktrace._replay.planning import consent
from ranktrace._replay.planning.plan import ReplayOptions, ReplayPlan, first_suspect_step, make_plan
from ranktrace._replay.planning.redacted import require_source
from ranktrace._replay.render import result_json, result_lines, result_note
from ranktrace._replay.render_edit import trial_json, trial_lines
from ranktrace._replay.result import Result, debug, hold_against, replay
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.launch.supervisor.launch_folder import reserve_run


@dataclass(frozen=True)
class ReplayRequest:
    """The command's options."""

    path: Path | None = None
    attempt: int | None = None
    step: int | None = None
    rank: int | None = None
    output: Path | None = None
    against: Path | None = None
    save: Path | None = None
    device: str | None = None
    precision: bool = False
    edited: bool = False
    pdb: str | None = None  # "start", or "fault" where there is one
    options: ReplayOptions = field(default_factory=ReplayOptions)


@dataclass(frozen=True)
class ReplayAnswer:
    succeeded: bool
    json: Json
    lines: list[Text]


def run_replay(
    request: ReplayRequest, approve: Callable[[ReplayPlan], None], progress: Progress
) -> ReplayAnswer:
    """`approve` sees each plan before anything runs, and raises if it must not."""
    if request.path is not None and request.path.is_file() and is_capsule(request.path):
        return _serve_capsule(request, request.path)
    _refuse_conflicts(request)
    run, config = open_run(request.path, request.attempt), load_config()
    other = open_run(request.against) if request.against else None
    findings = check(run, config).findings
    plan = make_plan(run, _step(request, run, other, findings), request.rank, request.options)
    their_options = replace(request.options, launcher=())
    their_plan = make_plan(other, plan.step, request.rank, their_options) if other else None
    for each in filter(None, (plan, their_plan)):
        require_source(each, is_edited=request.edited)
        # Only an edit that needs the state before its step runs the source that the trace holds.
        approve(replace(each, is_as_recorded=request.edited and each.step > 0))
    plans = [plan, their_plan] if their_plan else [plan]
    with _with_output(request) as request, workshop_folder(plans) as folder:
        workshop = Workshop(folder, progress)
        if request.edited:
            trial = try_edit(workshop, plan, findings, config, request.output)
            return ReplayAnswer(trial.is_fixed, trial_json(trial), list(trial_lines(trial)))
        seen = [finding for finding in findings if finding.step == plan.step]
        result = replay(workshop, plan, seen, _taped_rank(request, plan, seen))
        if their_plan:
            hold_against(workshop, result, their_plan)
        _keep(request, result)
        if request.pdb:
            debug(workshop, result, request.rank, at_fault=request.pdb == "fault")
        seconds = sum(attempt.ending.seconds for attempt in workshop.attempts)
        answer = result_json(result, seconds)
        return ReplayAnswer(result.is_exact, answer, list(result_lines(result, seconds)))


@contextmanager
def _with_output(request: ReplayRequest) -> Iterator[ReplayRequest]:
    """Tensors that are kept need a run to be in."""
    if request.output or not request.options.keep:
        yield request
        return
    output = reserve_run("replay")
    try:
        yield replace(request, output=output)
    finally:
        with suppress(OSError):
            output.rmdir()  # if it is still empty


def _serve_capsule(request: ReplayRequest, path: Path) -> ReplayAnswer:
    given = {
        "-o": request.output,
        "--against": request.against,
        "--save": request.save,
        "--edited": request.edited,
        "--pdb": request.pdb,
        "--keep": request.options.keep,
        "a launcher": request.options.launcher,
    }
    if flag := next((flag for flag, value in given.items() if value), None):
        raise TraceError(f"{path} is a capsule, and {flag} needs a run")
    result = run_capsule(path, device=request.device, precision=request.precision)
    if request.step not in (None, result.step) or request.rank not in (None, result.rank):
        raise TraceError(f"{path} holds step {result.step} of rank {result.rank}, and no other")
    lines = capsule_render.capsule_lines(result)
    return ReplayAnswer(result.exact, capsule_render.capsule_json(result), list(lines))


def _refuse_conflicts(request: ReplayRequest) -> None:
    if request.device:
        raise TraceError("--device runs a capsule elsewhere; make one first, with --save step.h5")
    others = {
        "--against": request.against,
        "--save": request.save,
        "--precision": request.precision,
        "--pdb": request.pdb,
    }
    if request.edited and (flag := next((flag for flag, on in others.items() if on), None)):
        raise TraceError(f"{flag} looks at the recorded step, and --edited runs another")
    if request.output:
        require_free(request.output)
    if request.save and request.save.exists():
        raise TraceError(f"{request.save} exists; choose another name for --save")
    if request.save and not request.save.absolute().parent.is_dir():
        raise TraceError(f"there is no folder {request.save.parent} for --save")


def _step(request: ReplayRequest, run: Run, other: Run | None, findings: list[Finding]) -> int:
    if request.step is not None:
        return request.step
    if other is None:
        return first_suspect_step(run, findings)
    if (first := entry.diff(run, other).first) is None:
        raise TraceError(
            f"{run.path} and {other.path} show no difference; choose a step with --step"
        )
    return first.step


def _taped_rank(request: ReplayRequest, plan: ReplayPlan, findings: list[Finding]) -> int | None:
    """By default the one that is blamed."""
    if not request.save and not request.precision:
        return None
    suspects = (rank for each in findings for rank in (*each.blame, *each.ranks))
    return next((rank for rank in suspects if rank in plan.last_calls), min(plan.last_calls))


def _keep(request: ReplayRequest, result: Result) -> None:
    watched = result.climb.watched
    if request.output:
        kept, result.output = result.climb.best, request.output
        keep_run(kept, request.output, result_note(result, kept))
        for launch in (run := open_run(request.output)).launches:
            consent.remember_launch(launch)
            consent.remember_commands(run, launch)
            # Not from `run`, which also has the recording's copies of files that may not have run.
            consent.remember_sources(kept.require_trace(), launch)
        result.written.append(f"The replay's trace is in {request.output}.")
    if (rank := watched.watch.taped_rank) is None:
        return
    capsule = watched.mailbox.path(CAPSULE, rank).with_suffix(".h5")
    if not capsule.exists():
        cause = watched.reports.get(rank, {}).get("tape_failure") or watched.ending.shortfall
        raise TraceError(f"the step could not be taped: {cause}")
    if request.precision:
        result.precision = run_capsule(capsule, precision=True)
    if request.save:
        try:
            request.save.touch(0o600)  # or a copy to another file system begins readable
            shutil.move(capsule, request.save)
        except OSError as error:
            raise TraceError(f"cannot write {request.save}: {error.strerror}") from error
        result.written.append(f"The capsule of rank {rank} is {request.save}.")
        if not watched.is_exact:
            result.notes.append("The capsule holds the step as it was replayed, not as recorded.")
