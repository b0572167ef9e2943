"""The way into `trace verify` and `ranktrace.verify`: `verify_run`, and `verify_command`."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ranktrace._analyzer.check.attempts import check_attempts
from ranktrace._analyzer.check.config import CheckConfig
from ranktrace._analyzer.check.experiments import DeclaredExperiment
from ranktrace._analyzer.report.content.run import has_trained
from ranktrace._analyzer.trace.opening import with_other_attempts
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._replay.attempt.nodes import attempts_folder
from ranktrace._replay.attempt.progress import ReplayProgress
from ranktrace._replay.attempt.runner import AttemptRunner
from ranktrace._replay.attempt.save_run import require_unused_folder
from ranktrace._replay.planning import consent
from ranktrace._replay.planning.plan import ReplayOptions, ReplayPlan, make_plan
from ranktrace._replay.planning.redacted import require_source
from ranktrace._replay.verify.findings import as_rule
from ranktrace._replay.verify.first_steps import prepare_job, record_first_steps
from ranktrace._replay.verify.render import VerifyAnswer, VerifyOutcome, render_answer
from ranktrace._replay.verify.replays import (
    ExperimentReplays,
    default_step,
    replay_with_experiments,
)
from ranktrace._replay.verify.selection import VerifySelection, select_checks
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.launch import secret_store

# Enough for the experiments' step, and for the rules to see that steps differ from each other.
DEFAULT_FIRST_STEPS = 8

Approve = Callable[[ReplayPlan], None]  # raises an exception to keep a plan from running


@dataclass(frozen=True)
class VerifyRequest:
    """The options that `trace verify` has for a run and for a command alike."""

    config: CheckConfig
    step: int | None = None
    only: Sequence[str] = ()
    options: ReplayOptions = field(default_factory=ReplayOptions)


def verify_run(
    run: Run, request: VerifyRequest, approve: Approve, progress: ReplayProgress
) -> VerifyAnswer:
    """Check all attempts of a run, and experiment on a step of this one."""
    selection = select_checks(request.config, request.only)
    return render_answer(_verify(run, request, selection, approve, progress))


def verify_command(
    words: Sequence[str],
    request: VerifyRequest,
    progress: ReplayProgress,
    *,
    ranks: int | None = None,
    steps: int | None = None,
    output: Path | None = None,
) -> VerifyAnswer:
    """Record the first steps of a script or a command, and verify that run.

    The run is deleted afterwards, unless `output` names a folder for it.
    """
    selection = select_checks(request.config, request.only)
    steps = _steps_to_record(steps, request.step)
    if output:
        require_unused_folder(output)
    # With a network the command may start ranks on other nodes, which share the working folder.
    parent = Path.cwd() if request.options.network else None
    with tempfile.TemporaryDirectory(prefix=".ranktrace-", dir=parent) as name:
        scratch = Path(name)
        folder = output or scratch / "run"
        job = prepare_job(words, ranks, folder)
        try:
            first = record_first_steps(job, steps, request.options, folder, scratch)
            if output:
                consent.remember_launch(job.launch)
                consent.remember_ranks(first.run, job.launch)
            if first.failure and request.step is not None and request.step > first.run.step_count:
                raise TraceError(f"{first.failure}, before step {request.step}")
            outcome = _verify(first.run, request, selection, lambda _plan: None, progress)
        finally:
            if not output:
                secret_store.forget(job.launch.entropy)
        failure = first.failure or outcome.failure
        if not failure and not has_trained(first.run):
            failure = "the command trained nothing"
        notes = [*first.caveats, *outcome.notes]
        return render_answer(replace(outcome, failure=failure, notes=notes, is_kept=bool(output)))


def _steps_to_record(steps: int | None, step: int | None) -> int:
    if steps is not None and steps < 1:
        raise TraceError("--steps must be 1 or more")
    if step is None:
        return steps or DEFAULT_FIRST_STEPS
    if step < 0:
        raise TraceError(f"there is no step {step}; steps count from 0")
    if steps is not None and step >= steps:
        raise TraceError(f"step {step} is not among the first {steps} steps; they count from 0")
    return steps or max(DEFAULT_FIRST_STEPS, step + 1)


def _verify(
    run: Run,
    request: VerifyRequest,
    selection: VerifySelection,
    approve: Approve,
    progress: ReplayProgress,
) -> VerifyOutcome:
    if request.step is not None:
        run.require_step(request.step)
    replays = _experiment(run, request, selection.experiments, approve, progress)
    results = sorted(replays.results, key=lambda result: result.experiment.name)
    rules = [as_rule(result, run) for result in results]
    config = replace(selection.config, own_rules=[*selection.config.own_rules, *rules])
    with Executor(None, None) as executor:
        attempts = check_attempts(with_other_attempts(run), config, (), executor)
    return VerifyOutcome(
        attempts, results, replays.step, replays.match, replays.notes, replays.failure
    )


def _experiment(
    run: Run,
    request: VerifyRequest,
    experiments: list[DeclaredExperiment],
    approve: Approve,
    progress: ReplayProgress,
) -> ExperimentReplays:
    """Run the experiments. If the run cannot be replayed, the rules' findings still stand."""
    replays = ExperimentReplays()
    if not experiments:
        return replays
    if not has_trained(run):
        replays.skip(experiments, "the run trained nothing")
        return replays
    step = default_step(run) if request.step is None else request.step
    try:
        plan = make_plan(run, step, None, request.options)
        require_source(plan, is_edited=False)
    except TraceError as error:
        replays.fail(experiments, str(error))
        return replays
    approve(plan)
    with attempts_folder([plan]) as folder:
        return replay_with_experiments(AttemptRunner(folder, progress), plan, experiments)
