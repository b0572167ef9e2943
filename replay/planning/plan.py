"""Decides what to run again, in which environment, and how far each rank must get."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._replay.attempt.nodes import require_startable
from ranktrace._replay.planning.leftovers import Leftovers, find_leftovers
from ranktrace._replay.planning.sources import config_has_changed, is_written_by_job
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.vocabulary import Kind, Note, Role

COMPUTING = (Kind.BATCH, Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP)
_LARGEST_SOURCE = 1 << 20  # that the recorder keeps
_RESULTS = (Role.BATCH, Role.OUTPUT, Role.GRADIENT, Role.UPDATED_WEIGHT)


@dataclass(frozen=True)
class ReplayOptions:
    network: bool = False
    protected: bool = True
    full: bool = False  # fall back however long that takes
    keep: Sequence[str] = ()
    launcher: Sequence[str] = ()  # a command that starts all ranks, instead of the recorded ones
    accepts_exposure: bool = False  # run even if signals or connections cannot be blocked here


@dataclass(frozen=True)
class ReplayPlan:
    run: Run
    step: int
    launch: Launch  # of the lowest rank
    last_calls: dict[int, Event]  # for each rank to verify
    options: ReplayOptions
    is_as_recorded: bool = False  # changed source files get their recorded text back

    @cached_property
    def leftovers(self) -> Leftovers:
        return find_leftovers(self.run)

    def until(self, step: int) -> "ReplayPlan":
        """The same for another step."""
        calls = {n: last_call(self.run, self.run.ranks[n], step) for n in self.last_calls}
        return replace(self, step=step, last_calls={n: call for n, call in calls.items() if call})

    @cached_property
    def changed_sources(self) -> list[str]:
        run = self.run
        files = (f for rank in run.ranks.values() for f in rank.file.named_notes(Note.SOURCE))
        sources = {file: run.source(file) or {} for file in files}
        changed = [file for file, source in sources.items() if has_changed(file, source)]
        return [file for file in changed if not is_written_by_job(run, file)]


def make_plan(run: Run, step: int, rank: int | None, options: ReplayOptions) -> ReplayPlan:
    run.require_step(step)
    ranks = list(run.ranks.values()) if rank is None else [run.rank(rank)]
    if rank is not None and step > ranks[0].step_count:
        raise TraceError(
            f"rank {rank} never reached step {step}; its tail is {ranks[0].step_count}"
        )
    launch = _first_launch(run, options)
    last_calls = {each.number: call for each in ranks if (call := last_call(run, each, step))}
    if not last_calls:
        raise TraceError(f"{run.path} holds nothing to replay up to step {step}")
    return ReplayPlan(run, step, launch, last_calls, options)


def first_suspect_step(run: Run, findings: Sequence[Finding]) -> int:
    if findings:
        return findings[0].step
    if run.status in (RunStatus.CRASHED, RunStatus.KILLED):
        return failure[1].step if (failure := run.first_exception) else run.step_count
    raise TraceError(f"{run.path} has no finding to replay; choose a step with --step")


def _first_launch(run: Run, options: ReplayOptions) -> Launch:
    if not run.launches:
        raise TraceError(f"{run.path} does not say which command made it")
    if not run.launches[0].entropy:
        raise TraceError(f"{run.path} was made from Python, and only `trace record` allows replay")
    if run.status == RunStatus.RUNNING:
        raise TraceError(f"{run.path} is still being recorded")
    require_startable(run, options.launcher)
    return run.launches[0]


def last_call(run: Run, rank: Rank, step: int) -> Event | None:
    if step < rank.step_count:
        return rank.steps[step].last
    failure = run.first_exception
    if rank.ended_well or (failure and failure[0] is rank):
        return rank.exception or rank.exit
    # It was killed, or failed because a peer did. How far it got then is a matter of timing.
    # A GPU's host runs ahead of a stuck collective, but the results of those calls never came.
    done = [call for call in rank.events if call.succeeded and call.kind in COMPUTING]
    done = [call for call in done if any(map(call.readings_of, _RESULTS))] or done
    return max(done, key=lambda call: call.last_seq, default=None)


def has_changed(file: str, source: dict[str, str]) -> bool:
    """A trace can name any file, so no more of it is read than the recorder would have."""
    if source.get("sha256") is None:  # a notebook's cell
        return False
    if source.get("config"):
        return config_has_changed(file, source)
    try:
        size = os.path.getsize(file) if os.path.isfile(file) else None
        if size is None or size > _LARGEST_SOURCE:
            return True
        with open(file, "rb") as present:
            return hashlib.sha256(present.read(size)).hexdigest() != source["sha256"]
    except OSError:
        return True
