"""Adapts the recorded commands to the allocation in which the replay runs.

What decides the computation is set as it was recorded. The GPUs, the scheduler's job, the master's
address and the network's names come from the present environment. docs/cluster.md has the table.
"""

import os
import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ranktrace._analyzer.trace.run import Run
from ranktrace._replay.attempt.rendezvous import LOOPBACK, meeting_at, with_process_count
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.variables import VariableKind

_DEVICES = "CUDA_VISIBLE_DEVICES"
_NO_DEVICES = ("", "-1", "NoDevFiles")  # the last is Slurm's
_JOB_ID = "SLURM_JOB_ID"
# srun takes the number of tasks from these, unless its options give one.
_TASK_COUNTS = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE")
_FIRST_NODE = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_NODE_RANGE = re.compile(r"\[([0-9]+)[^\]]*\]")


def on_this_machine(run: Run, launches: Sequence[Launch], today: Mapping[str, str]) -> list[Launch]:
    """Adapt commands that start their ranks locally, so that they all run and meet here."""
    adapted = []
    for launch in _with_todays_devices(launches, today):
        environment = _environment(launch, today, is_placed_anew=False)
        moved = with_process_count(replace(launch, environment=environment), run)
        adapted.append(meeting_at(moved, LOOPBACK))
    return adapted


def across_nodes(run: Run, launch: Launch, today: Mapping[str, str]) -> Launch:
    """Adapt a recorded command that starts its ranks through srun, ssh or the like."""
    (launch,) = _with_todays_devices([launch], today)
    environment = _environment(launch, today, is_placed_anew=True)
    tasks = launch.environment.get("SLURM_NTASKS")
    if tasks and tasks != today.get("SLURM_NTASKS"):
        for name in _TASK_COUNTS:
            environment.pop(name, None)
            if name in launch.environment:
                environment[name] = launch.environment[name]
    launch = with_process_count(replace(launch, environment=environment), run)
    master = _todays_master(today)
    return meeting_at(launch, master) if master else launch


def for_given_launcher(launch: Launch, today: Mapping[str, str]) -> Launch:
    """Adapt the environment for a command of the user's, which places the ranks itself."""
    environment = _environment(launch, today, is_placed_anew=True)
    if _DEVICES in today and _uses_devices(launch):
        environment[_DEVICES] = today[_DEVICES]
    elif _uses_devices(launch) and not _is_same_place(launch, today):
        environment.pop(_DEVICES, None)
    if "MASTER_ADDR" in environment:  # for ranks that no torchrun stands in front of
        environment["MASTER_ADDR"] = _todays_master(today) or LOOPBACK
    for name in launch.environment:
        if name.startswith("PET_") and name not in today:
            environment.pop(name, None)
    return replace(launch, environment=environment)


def starts_ranks_elsewhere(run: Run) -> bool:
    """Whether a recorded command started ranks on another host, or had Slurm start them."""
    for rank in run.ranks.values():
        launch = rank.launch
        if launch is None:
            continue
        if rank.process.get("host", launch.host) != launch.host:
            return True
        step = rank.process.get("environment", {}).get("SLURM_STEP_ID")
        if step is not None and step != launch.environment.get("SLURM_STEP_ID"):
            return True
    return False


def _environment(launch: Launch, today: Mapping[str, str], is_placed_anew: bool) -> dict[str, str]:
    """Return the variables that a trace may hold, each from the recording or from today.

    With `is_placed_anew` the command is a launcher, which tells each rank its place.
    """
    recorded = launch.environment
    environment = {}
    for name in sorted({*recorded, *variables.allowed(today)}):
        sources = _sources(name, launch, today, is_placed_anew)
        for source in sources:
            if name in source:
                environment[name] = source[name]
                break
    return environment


def _sources(
    name: str, launch: Launch, today: Mapping[str, str], is_placed_anew: bool
) -> list[Mapping[str, str]]:
    """Return the environments from which a variable may be taken, in order of preference."""
    recorded = launch.environment
    kind = variables.kind_of(name)
    if not variables.was_listed(name, launch.variables_version):
        return [recorded, today]  # the recording does not say that it was unset
    if name == _DEVICES or kind in (VariableKind.COMPUTATION, None):
        return [recorded]
    if kind == VariableKind.CACHE:
        is_still_there = name in recorded and os.path.isdir(Path(launch.cwd, recorded[name]))
        return [recorded] if is_still_there else [today]
    if kind == VariableKind.DEVICE:
        return [today, recorded] if _is_same_place(launch, today) else [today]
    if kind == VariableKind.NETWORK:
        # The nodes of a cluster name their interfaces alike. Ranks on one machine need none.
        is_needed = is_placed_anew or launch.host == socket.gethostname()
        return [today, recorded] if is_needed else [today]
    if kind == VariableKind.RENDEZVOUS:
        return [today, recorded] if is_placed_anew else [recorded]
    if kind == VariableKind.JOB:
        # A script may need to find a job id, but srun must not ask for a job that has ended.
        return [today] if is_placed_anew else [today, recorded]
    return [today] if is_placed_anew else [recorded]


def _is_same_place(launch: Launch, today: Mapping[str, str]) -> bool:
    """Whether the recorded GPUs are still the user's: the same host, and the same job if any."""
    is_same_job = launch.environment.get(_JOB_ID) == today.get(_JOB_ID)
    return is_same_job and launch.host == socket.gethostname()


def _uses_devices(launch: Launch) -> bool:
    """A job that was kept from the GPUs must be kept from them again."""
    return launch.environment.get(_DEVICES) not in _NO_DEVICES


def _with_todays_devices(launches: Sequence[Launch], today: Mapping[str, str]) -> list[Launch]:
    """Give each recorded GPU of each host one of today's, so that every launch sees as many.

    Where there are too few, launches share them.
    """
    if _DEVICES not in today and all(_is_same_place(launch, today) for launch in launches):
        return list(launches)
    by_launch = [_recorded_devices(launch) for launch in launches]
    available = [str(index) for index in range(max(map(len, by_launch)))]
    if _DEVICES in today:
        available = today[_DEVICES].split(",")

    assigned: dict[tuple[str, str], str] = {}
    adapted = []
    for launch, recorded in zip(launches, by_launch, strict=True):
        own = []
        for device in recorded:
            next_free = available[len(assigned) % len(available)]
            own.append(assigned.setdefault((launch.host, device), next_free))
        environment = dict(launch.environment)
        if own:
            environment[_DEVICES] = ",".join(dict.fromkeys(own))
        elif _DEVICES in today and _uses_devices(launch):
            environment[_DEVICES] = today[_DEVICES]
        adapted.append(replace(launch, environment=environment))
    return adapted


def _recorded_devices(launch: Launch) -> list[str]:
    if _DEVICES not in launch.environment or not _uses_devices(launch):
        return []
    return launch.environment[_DEVICES].split(",")


def _todays_master(today: Mapping[str, str]) -> str | None:
    """Return MASTER_ADDR, or else the allocation's first node: `gpu07` of `gpu[07-09,12]`."""
    if today.get("MASTER_ADDR"):
        return today["MASTER_ADDR"]
    first = _FIRST_NODE.match(today.get("SLURM_JOB_NODELIST", ""))
    return _NODE_RANGE.sub(r"\1", first[0]) if first else None
