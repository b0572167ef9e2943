"""Builds the commands that start the ranks again.

By default each node's recorded command runs on this machine, and they meet on the loopback address.
A launcher that the user gives replaces them all, and a single rank is started without any.
`allocation.py` decides which variables are the recorded ones, and which are today's.
"""

import contextlib
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.run import Run
from ranktrace._replay.attempt import allocation
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.redacted import launch_with_secrets
from ranktrace._replay.planning.single_rank import single_rank_launch
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.startup.process_origin import script_words
from ranktrace._tracer.launch.supervisor.command import resolve

_LOOPBACK_INTERFACES = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class NodeCommand(NamedTuple):
    """A command that is ready to start. Only `launch` is free of secrets."""

    launch: Launch  # as the replay's own trace will have it
    command: list[str]
    environment: dict[str, str]
    cwd: str


def node_commands(plan: ReplayPlan) -> list[NodeCommand]:
    """Return the commands that together start all ranks."""
    if plan.options.launcher:
        return [_node_command(plan, _with_launcher(plan.launch, plan.options.launcher))]
    _require_recorded_commands_work(plan.run, network=plan.options.network)
    run = plan.run
    if allocation.starts_ranks_elsewhere(run):
        launches = [allocation.across_nodes(run, launch, os.environ) for launch in run.launches]
        return [_node_command(plan, launch) for launch in launches]
    launches = allocation.on_this_machine(run, run.launches, os.environ)
    nodes = [_node_command(plan, launch) for launch in launches]
    if len(nodes) == 1:
        return nodes
    return [node._replace(environment=node.environment | _LOOPBACK_INTERFACES) for node in nodes]


def single_rank_command(plan: ReplayPlan) -> NodeCommand:
    """Return the command that starts the plan's one rank, as its launcher did."""
    rank = plan.first_rank
    launch = single_rank_launch(rank)
    assert launch is not None
    (launch,) = allocation.on_this_machine(plan.run, [launch], os.environ)
    return _node_command(plan, launch)._replace(launch=rank.launch or launch)


def combine_commands(nodes: Sequence[NodeCommand]) -> NodeCommand:
    """Return one command that runs all of these side by side.

    It uses the shell. A Python process in between would change the keys from which each process
    gets its recorded seeds.
    """
    first = nodes[0]
    if len(nodes) == 1:
        return first
    common = {}
    for name, value in first.environment.items():
        if all(node.environment.get(name) == value for node in nodes):
            common[name] = value
    lines = ["nodes= status=0"]
    for node in nodes:
        own = [f"{name}={value}" for name, value in node.environment.items() if name not in common]
        start = shlex.join(["env", *own, "sh", "-c", 'exec "$@"', "sh", *node.command])
        lines.append(f'(cd {shlex.quote(node.cwd)} && exec {start}) & nodes="$nodes $!"')
    lines.append('for node in $nodes; do wait "$node" || status=$?; done; exit $status')
    return NodeCommand(first.launch, ["/bin/sh", "-c", "\n".join(lines)], common, first.cwd)


def hosts_of(run: Run) -> list[str]:
    """Return the names of the hosts that a run's ranks ran on."""
    return sorted({rank.process.get("host", "") for rank in run.ranks.values()})


@contextlib.contextmanager
def attempts_folder(plans: Sequence[ReplayPlan]) -> Iterator[Path]:
    """Make a temporary folder for the attempts' files, which all ranks can reach."""
    parent = None
    for plan in plans:
        if plan.options.network and (
            plan.options.launcher or allocation.starts_ranks_elsewhere(plan.run)
        ):
            parent = _shared_folder(plan)
    prefix = ".ranktrace-" if parent else "ranktrace-"
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as name:
        yield Path(name)


def _shared_folder(plan: ReplayPlan) -> Path:
    """Return a writable folder that ranks on other nodes reached during the recording."""
    beside_run = plan.run.path.resolve().parent
    for folder in (beside_run, Path(plan.launch.cwd)):
        if os.access(folder, os.W_OK):
            return folder
    raise TraceError(f"ranks on other nodes need to write in {beside_run}, and cannot")


def _node_command(plan: ReplayPlan, launch: Launch) -> NodeCommand:
    """Add the rest of today's environment, for its credentials, to an adapted launch's."""
    rest = {name: value for name, value in os.environ.items() if not variables.kind_of(name)}
    revealed = launch_with_secrets(plan, launch)
    return NodeCommand(launch, revealed.command, rest | revealed.environment, launch.cwd)


def _with_launcher(launch: Launch, launcher: Sequence[str]) -> Launch:
    program = shutil.which(launcher[0]) or launcher[0]
    command = resolve([os.path.abspath(program), *launcher[1:]], None)
    return replace(allocation.for_given_launcher(launch, os.environ), command=command)


def _require_recorded_commands_work(run: Run, *, network: bool) -> None:
    """This is not checked with the plan, since a single rank may do without these commands."""
    if allocation.starts_ranks_elsewhere(run) and not network:
        raise TraceError(
            f"the command of {run.path} started ranks on other hosts or through Slurm; add "
            "--network to let it do so again, or give a command that starts all ranks here after --"
        )
    if run.attempt != run.attempts[0] and _follows_another_script(run):
        raise TraceError(
            f"the command of {run.path} ran another script before attempt {run.attempt}; give "
            "the command of this attempt alone after --"
        )


def _follows_another_script(run: Run) -> bool:
    """Whether the command was like `pretrain.py && finetune.py`, and this attempt is the second.

    A replay would take the first script for this attempt.
    """
    own_scripts = _scripts_of(run, run.launches)
    earlier = (open_run(run.path, number) for number in run.attempts if number < run.attempt)
    return any(_scripts_of(attempt, run.launches) - own_scripts for attempt in earlier)


def _scripts_of(run: Run, launches: Sequence[Launch]) -> set[tuple[str, ...]]:
    """Return the scripts, with their arguments, that these launches started as ranks of a run."""
    scripts = set()
    for rank in run.ranks.values():
        origin = rank.process.get("founder")
        if origin and rank.launch in launches:
            scripts.add(tuple(script_words(origin["command"])))
    return scripts
