"""Chooses the step to experiment on, and replays it as often as the experiments need.

One replay serves most of them. Compiled code hides its ops, so a program that compiles is replayed
once more without `torch.compile`. What a job saved is examined in the step that saves it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ranktrace._analyzer.check.experiments import DeclaredExperiment
from ranktrace._analyzer.trace.cuda_graphs import use_a_graph
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step, StepEnding
from ranktrace._analyzer.words import percent, some_of
from ranktrace._replay.attempt.runner import AttemptRunner, ReplayAttempt
from ranktrace._replay.attempt.sandboxed_job import ExposureError
from ranktrace._replay.fallback import starts_left_after, starts_worth_trying, take_affordable
from ranktrace._replay.mailbox import WatchOptions
from ranktrace._replay.nondeterminism import has_only_drifted
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.starts import ReplayStart, is_affordable, too_slow
from ranktrace._replay.result import ReplayMatch
from ranktrace._replay.verify.findings import ExperimentResult, skipped_experiment
from ranktrace._replay.verify.save_step import steps_of_saves
from ranktrace._tracer.format.errors import TraceError

# Layers that begin at zero, as LoRA's do, hide paths until some updates have moved them. A warm-up
# often begins with a rate of zero, and a loss scaler may skip the first updates.
_UPDATES_BEFORE_THE_STEP = 3
# A generator or an actor may be updated only in every fifth or tenth step.
_EARLY_STEPS = 32
# A re-run is surer than a snapshot, and is preferred unless it takes this much longer.
_WORTH_A_SNAPSHOT_SECONDS = 10


@dataclass
class ExperimentReplays:
    """What came of the replays for some experiments."""

    results: list[ExperimentResult] = field(default_factory=list)
    step: int | None = None  # that was replayed; None if none was
    match: ReplayMatch | None = None  # of that replay
    notes: list[str] = field(default_factory=list)
    failure: str | None = None  # why a replay did not get through its step, as a clause

    def skip(self, experiments: Sequence[DeclaredExperiment], reason: str) -> None:
        """Note that these experiments could not be tried."""
        self.results += [skipped_experiment(each, reason) for each in experiments]

    def fail(self, experiments: Sequence[DeclaredExperiment], reason: str) -> None:
        """Note that no replay can be made, and skip the experiments that have no result yet."""
        self.failure = reason
        finished = [result.experiment for result in self.results]
        self.skip([each for each in experiments if each not in finished], reason)


def default_step(run: Run) -> int:
    """Return an early, eager step in which as many optimizers as possible make an update."""
    rank = _busiest_rank(run)
    early = [rank.steps[number] for number in range(min(rank.step_count, _EARLY_STEPS))]
    early = [step for step in early if not use_a_graph(step.events)] or early
    updating = [step for step in early if step.ending != StepEnding.SKIPPED]
    candidates = updating[_UPDATES_BEFORE_THE_STEP:] or updating[-1:] or early[-1:]
    if not candidates:
        return 0
    return max(candidates, key=lambda step: len(_optimizers_of(step))).number


def _busiest_rank(run: Run) -> Rank:
    return max(run.ranks.values(), key=lambda rank: rank.step_count)


def _optimizers_of(step: Step) -> set[str]:
    return {inner.subject for update in step.updates for inner in update.inner_steps}


def _note_on_idle_optimizers(run: Run, step: int) -> list[str]:
    """Say which optimizers train only in other steps, such as those of a later phase."""
    rank = _busiest_rank(run)
    examined = _optimizers_of(rank.steps[step])
    first_steps: dict[str, int] = {}
    for update in rank.updates:
        for inner in update.inner_steps:
            if inner.subject not in examined:
                first_steps.setdefault(inner.subject, update.step)
    if not first_steps:
        return []
    return [
        f"Step {step} has no update by {some_of(list(first_steps), 3)}, so that training was not "
        f"examined; try --step {min(first_steps.values())}."
    ]


def replay_with_experiments(
    runner: AttemptRunner, plan: ReplayPlan, experiments: Sequence[DeclaredExperiment]
) -> ExperimentReplays:
    """Run the experiments. If a replay cannot be made, the results of earlier ones still stand."""
    replays = ExperimentReplays()
    try:
        _replay_all(runner, plan, experiments, replays)
    except ExposureError:
        raise  # the user may accept that
    except TraceError as error:
        replays.fail(experiments, str(error))
    return replays


def _replay_all(
    runner: AttemptRunner,
    plan: ReplayPlan,
    experiments: Sequence[DeclaredExperiment],
    replays: ExperimentReplays,
) -> None:
    on_saves = [each for each in experiments if each.subject == "saved"]
    others = [each for each in experiments if each.subject != "saved"]
    if others and plan.uses_a_graph:
        replays.skip(others, f"step {plan.step} uses a CUDA graph, whose ops cannot be watched")
    elif others:
        _replay_step(runner, plan, others, replays)
        replays.notes += _note_on_idle_optimizers(plan.run, plan.step)
    if on_saves and replays.failure:
        replays.skip(on_saves, replays.failure)
    elif on_saves:
        _replay_save(runner, plan, on_saves, replays)


def _replay_step(
    runner: AttemptRunner,
    plan: ReplayPlan,
    experiments: list[DeclaredExperiment],
    replays: ExperimentReplays,
) -> None:
    attempt = _attempt_until_faithful(runner, plan, experiments)
    is_compiled = any(report.compiled for report in attempt.reports.values())
    on_tape = [each for each in experiments if is_compiled and each.subject == "backward"]
    _collect(attempt, [each for each in experiments if each not in on_tape], replays)
    _note_match(attempt, replays)
    if on_tape:
        watch = replace(_watch(on_tape), eager=True)
        eager = runner.attempt(plan, attempt.start, watch, "Experimenting without torch.compile")
        _collect(eager, on_tape, replays)


def _replay_save(
    runner: AttemptRunner,
    plan: ReplayPlan,
    experiments: list[DeclaredExperiment],
    replays: ExperimentReplays,
) -> None:
    reason = "the job saved no trained model in the recorded steps"
    attempt = None
    for step in steps_of_saves(plan.run):
        save_plan = plan.for_step(step)
        quickest = min(_starts(runner, save_plan), key=lambda start: start.seconds)
        if not is_affordable(save_plan, quickest):
            duration = quickest.describe_duration()
            reason = f"replaying the save of step {step} takes {duration}; add --full"
            continue
        attempt = _attempt_until_faithful(runner, save_plan, experiments)
        if _has_examined(attempt):
            break
    if attempt is None:
        replays.skip(experiments, reason)
        return
    _collect(attempt, experiments, replays)
    _note_match(attempt, replays)


def _has_examined(attempt: ReplayAttempt) -> bool:
    for report in attempt.reports.values():
        outcomes = report.experiments.outcomes.values() if report.experiments else ()
        if any(outcome.examined for outcome in outcomes):
            return True
    return False


def _attempt_until_faithful(
    runner: AttemptRunner, plan: ReplayPlan, experiments: list[DeclaredExperiment]
) -> ReplayAttempt:
    """Try slower starts until the step is the recorded one, but for rounding."""
    starts = _starts(runner, plan)
    attempt = None
    while start := take_affordable(plan, starts):
        attempt = runner.attempt(plan, start, _watch(experiments), "Experimenting")
        if attempt.verification.match != ReplayMatch.DIFFERENT or has_only_drifted(attempt):
            return attempt
        starts = starts_left_after(attempt, starts)
    if attempt is None or (attempt.shortcut_failure and attempt.shortcut_failure.seconds_needed):
        raise too_slow(plan, starts)
    return attempt


def _starts(runner: AttemptRunner, plan: ReplayPlan) -> list[ReplayStart]:
    starts = starts_worth_trying(runner, plan)
    rerun = starts[-1]
    is_nearly_as_quick = rerun.seconds - starts[0].seconds < _WORTH_A_SNAPSHOT_SECONDS
    return [rerun] if is_nearly_as_quick and is_affordable(plan, rerun) else starts


def _watch(experiments: list[DeclaredExperiment]) -> WatchOptions:
    return WatchOptions(ops=False, experiments=[each.name for each in experiments])


def _collect(
    attempt: ReplayAttempt, experiments: list[DeclaredExperiment], replays: ExperimentReplays
) -> None:
    """Add the experiments' results from the ranks' reports."""
    plan = attempt.plan
    replays.notes += attempt.outcome.caveats
    reports = {}
    for rank, report in attempt.reports.items():
        if report.experiments:
            reports[rank] = report.experiments
    if attempt.outcome.shortfall:
        replays.failure = f"the replay of step {plan.step} failed: {attempt.describe_failure()}"
    if not reports:
        replays.skip(experiments, replays.failure or f"step {plan.step} computes nothing")
        return

    library_files: set[str] = set()
    for each in reports.values():
        library_files.update(each.library_files)
        plan.run.add_sources(each.sources)
    for experiment in experiments:
        outcomes = {rank: each.outcomes[experiment.name] for rank, each in reports.items()}
        result = ExperimentResult(experiment, plan.step, outcomes, frozenset(library_files))
        replays.results.append(result)


def _note_match(attempt: ReplayAttempt, replays: ExperimentReplays) -> None:
    if attempt.outcome.shortfall:
        return
    verification = attempt.verification
    if replays.step is None:
        replays.step = attempt.plan.step
        replays.match = verification.match
    if verification.match != ReplayMatch.DIFFERENT or verification.first is None:
        return
    if has_only_drifted(attempt):
        replays.notes.append(
            f"The experiments judge step {attempt.plan.step} as it was replayed. By then, rounding "
            f"has taken the replay {percent(verification.drift(), estimate=True)} from the "
            "recording, as is normal on a GPU without deterministic algorithms."
        )
    else:
        replays.notes.append(
            f"The experiments judge step {attempt.plan.step} as it was replayed, which is not as "
            f"it was recorded: {verification.describe(verification.first)}."
        )
