"""Decides what to run again, in which environment, and where each rank may stop."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from analyzer.events import Event
from analyzer.finding import Finding
from analyzer.rank import Rank
from analyzer.run import Run, Status
from tracer.format.errors import TraceError
from tracer.format.launch import Launch
from tracer.format.vocabulary import Kind, Note, Phase
from tracer.launch import variables

_COMPUTING = (Kind.BATCH, Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP)


class Target(NamedTuple):
    """The record after which a rank is done. Sequence numbers would depend on timing."""

    kind: str
    phase: int
    ordinal: int  # among the records of that kind and phase, from 1
    pause: bool  # whether the rank then waits, so as not to run on into the next step


@dataclass(frozen=True)
class Plan:
    run: Run
    step: int
    launch: Launch
    last_calls: dict[int, Event]  # for each rank to verify
    targets: dict[int, Target]

    def environment(self, current: Mapping[str, str]) -> dict[str, str]:
        """Ours, since the script may need its credentials, but computing as it did then."""
        kept = {n: value for n, value in current.items() if not variables.affects_computation(n)}
        return kept | self.launch.environment

    def changed_sources(self) -> Iterator[str]:
        files = (f for rank in self.run.ranks.values() for f in rank.file.named_notes(Note.SOURCE))
        for file in dict.fromkeys(files):
            recorded = (self.run.source(file) or {}).get("sha256")
            if recorded and recorded != _digest(file):
                yield self.run.short_path(file)


def make_plan(run: Run, step: int, rank: int | None = None) -> Plan:
    run.require_step(step)
    ranks = list(run.ranks.values()) if rank is None else [run.rank(rank)]
    if rank is not None and step > ranks[0].step_count:
        raise TraceError(
            f"rank {rank} never reached step {step}; its tail is {ranks[0].step_count}"
        )
    launch = _only_launch(run)
    last_calls, targets = {}, {}
    for each in ranks:
        if call := _last_call(run, each, step):
            last_calls[each.number], targets[each.number] = call, _target(each, call, step)
    if not targets:
        raise TraceError(f"{run.path} holds nothing to replay up to step {step}")
    return Plan(run, step, launch, last_calls, targets)


def first_suspect_step(run: Run, findings: Sequence[Finding]) -> int:
    if findings:
        return findings[0].step
    if run.status in (Status.CRASHED, Status.KILLED):
        return failure[1].step if (failure := run.first_exception) else run.step_count
    raise TraceError(f"{run.path} has no finding to replay; choose a step with --step")


def _only_launch(run: Run) -> Launch:
    if not run.launches:
        raise TraceError(f"{run.path} does not say which command made it")
    if not run.launches[0].entropy:
        raise TraceError(f"{run.path} was made from Python, and only `trace record` allows replay")
    hosts = {rank.process.get("host") for rank in run.ranks.values()}
    if len(run.launches) > 1 or len(hosts) > 1:
        raise TraceError(f"{run.path} ran on several nodes, and replay starts one node's command")
    if run.attempt != run.attempts[0]:
        raise TraceError(
            f"attempt {run.attempt} began from what an earlier one left behind, and cannot be "
            f"replayed; --attempt {run.attempts[0]} can"
        )
    if run.status == Status.RUNNING:
        raise TraceError(f"{run.path} is still being recorded")
    launch = run.launches[0]
    if not os.path.isdir(launch.cwd):
        raise TraceError(f"the job ran in {launch.cwd}, which does not exist here")
    return launch


def _last_call(run: Run, rank: Rank, step: int) -> Event | None:
    if step < rank.step_count:
        return rank.steps[step].last
    failure = run.first_exception
    if rank.ended_well or (failure and failure[0] is rank):
        return rank.exception or rank.exit
    # It was killed, or failed because a peer did. How far it got then is a matter of timing.
    done = [call for call in rank.events if call.succeeded and call.kind in _COMPUTING]
    return max(done, key=lambda call: call.last_seq, default=None)


def _target(rank: Rank, call: Event, step: int) -> Target:
    alike = [each for each in rank.of_kind(Kind(call.kind)) if each.end_seq is not None]
    count = sum(each.last_seq <= call.last_seq for each in alike)
    phase = Phase.INSTANT if call.is_instant else Phase.END
    return Target(call.kind, phase, count, pause=step < rank.step_count)


def _digest(file: str) -> str | None:
    try:
        return hashlib.sha256(Path(file).read_bytes()).hexdigest() if os.path.isfile(file) else None
    except OSError:
        return None
