"""The plan of a replay: the step, the ranks to verify, and the last call that each must make."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.trace.cuda_graphs import use_a_graph
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._replay.planning.leftovers import Leftovers, find_leftovers
from ranktrace._replay.planning.sources import changed_source_files
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.launch.supervisor.command import resolve

COMPUTING_KINDS = (Kind.BATCH, Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP)
_RESULT_ROLES = (Role.BATCH, Role.OUTPUT, Role.GRADIENT, Role.UPDATED_WEIGHT)
_MAX_NOTES_ON_CHECKPOINTS = 3  # older ones mostly have the same reason


@dataclass(frozen=True)
class ReplayOptions:
    """The options of `trace replay` that apply to every attempt."""

    network: bool = False
    protected: bool = True  # run in the sandbox
    full: bool = False  # replay however long that takes
    keep: Sequence[str] = ()
    launcher: Sequence[str] = ()  # a command that starts all ranks, instead of the recorded ones
    accepts_exposure: bool = False  # run even if signals or connections cannot be blocked here


@dataclass(frozen=True)
class ReplayPlan:
    """What to replay. How to get there is a `ReplayStart`."""

    run: Run
    step: int
    launch: Launch  # of the lowest rank
    last_calls: dict[int, Event]  # for each rank to verify, the call that ends the replay
    options: ReplayOptions
    is_as_recorded: bool = False  # changed source files run with their recorded text
    # Why checkpoints nearer than its first start are of no use, by their steps. Planning fills it.
    passed_over: dict[int, str] = field(default_factory=dict)

    @property
    def first_rank(self) -> Rank:
        """The lowest of the ranks to verify."""
        return self.run.ranks[next(iter(self.last_calls))]

    @property
    def uses_a_graph(self) -> bool:
        """Whether any rank captures or replays a CUDA graph in the step."""
        for rank in self.run.ranks.values():
            if self.step <= rank.step_count and use_a_graph(rank.steps[self.step].events):
                return True
        return False

    @cached_property
    def leftovers(self) -> Leftovers:
        """The files that the run has left behind on this machine."""
        return find_leftovers(self.run)

    @cached_property
    def changed_sources(self) -> list[str]:
        """The recorded source and configuration files that are different today."""
        return changed_source_files(self.run)

    def for_step(self, step: int) -> "ReplayPlan":
        """Return the same plan for another step."""
        ranks = [self.run.ranks[number] for number in self.last_calls]
        last_calls = _last_calls(self.run, ranks, step)
        return replace(self, step=step, last_calls=last_calls, passed_over={})

    def notes_on_checkpoints(self) -> list[str]:
        """Return a sentence for each of the nearest checkpoints that were passed over."""
        notes = []
        for step, reason in islice(self.passed_over.items(), _MAX_NOTES_ON_CHECKPOINTS):
            notes.append(f"The checkpoint of step {step} was passed over: {reason}.")
        return notes


def make_plan(run: Run, step: int, rank: int | None, options: ReplayOptions) -> ReplayPlan:
    """Plan to verify one rank, or all if `rank` is None. Raise TraceError if that cannot work."""
    run.require_step(step)
    ranks = list(run.ranks.values()) if rank is None else [run.rank(rank)]
    if rank is not None and step > ranks[0].step_count:
        raise TraceError(
            f"rank {rank} never reached step {step}; its tail is {ranks[0].step_count}"
        )
    _require_replayable(run)
    _require_startable(run, options.launcher)
    last_calls = _last_calls(run, ranks, step)
    if not last_calls:
        raise TraceError(f"{run.path} holds nothing to replay up to step {step}")
    return ReplayPlan(run, step, run.launches[0], last_calls, options)


def first_suspect_step(run: Run, findings: Sequence[Finding]) -> int:
    """Return the step to replay by default: that of the first finding, or of the crash."""
    if findings:
        return findings[0].step
    if run.status not in (RunStatus.CRASHED, RunStatus.KILLED):
        raise TraceError(f"{run.path} has no finding to replay; choose a step with --step")
    if run.first_exception:
        _, exception = run.first_exception
        return exception.step
    return run.step_count


def _require_replayable(run: Run) -> None:
    if not run.launches:
        raise TraceError(f"{run.path} does not say which command made it")
    if not run.launches[0].entropy:
        raise TraceError(f"{run.path} was made from Python, and only `trace record` allows replay")
    if run.status == RunStatus.RUNNING:
        raise TraceError(f"{run.path} is still being recorded")


def _require_startable(run: Run, launcher: Sequence[str]) -> None:
    """Check that the working folders exist here, and the launcher if one is given."""
    launches = run.launches[:1] if launcher else run.launches
    for launch in launches:
        if not os.path.isdir(launch.cwd):
            message = f"the job ran in {launch.cwd}, which does not exist here"
            if run.left_out:
                message += f", and {run.path} was packed without its {' and '.join(run.left_out)}"
            raise TraceError(message)
    if launcher:
        resolve(launcher, None)


def _last_calls(run: Run, ranks: Sequence[Rank], step: int) -> dict[int, Event]:
    calls = {rank.number: _last_call(run, rank, step) for rank in ranks}
    return {number: call for number, call in calls.items() if call}


def _last_call(run: Run, rank: Rank, step: int) -> Event | None:
    if step < rank.step_count:
        return rank.steps[step].last
    failed_first = run.first_exception is not None and run.first_exception[0] is rank
    if rank.ended_well or failed_first:
        return rank.exception or rank.exit
    # The rank was killed, or failed because a peer did, so how far it got is a matter of timing.
    finished = [call for call in rank.events if call.succeeded and call.kind in COMPUTING_KINDS]
    # A GPU's host runs ahead of a stuck collective, but the results of those calls never came.
    with_results = [call for call in finished if any(map(call.readings_of, _RESULT_ROLES))]
    return max(with_results or finished, key=lambda call: call.last_seq, default=None)
