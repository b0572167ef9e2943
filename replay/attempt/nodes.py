"""Which commands start the ranks again: each node's, all on this machine, or a given launcher."""

import contextlib
import json
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.startup.process_origin import script_words
from ranktrace._tracer.launch.supervisor.command import resolve

if TYPE_CHECKING:
    from ranktrace._replay.planning.plan import ReplayPlan

_LOOPBACK = "127.0.0.1"
_ADDRESS_OPTION = re.compile(r"--(master.addr|rdzv.endpoint|main.process.ip|local.addr)")
_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


class Node(NamedTuple):
    launch: Launch  # as the replay's own trace will have it
    command: list[str]
    environment: dict[str, str]
    cwd: str


def require_startable(run: Run, launcher: Sequence[str]) -> None:
    for launch in run.launches[:1] if launcher else run.launches:
        if not os.path.isdir(launch.cwd):
            message = f"the job ran in {launch.cwd}, which does not exist here"
            if run.left_out:
                message += f", and {run.path} was packed without its {' and '.join(run.left_out)}"
            raise TraceError(message)
    if launcher:
        resolve(launcher, None)


def _require_own_commands(run: Run, *, network: bool) -> None:
    """Only when they are needed, as one rank may do alone."""
    if _has_remote_ranks(run) and not network:
        raise TraceError(
            f"the command of {run.path} started ranks on other hosts; add --network to let it do "
            "so again, or give a command that starts all ranks here after --"
        )
    if run.attempt != run.attempts[0] and _follows_another_script(run):
        raise TraceError(
            f"the command of {run.path} ran another script before attempt {run.attempt}; give "
            "the command of this attempt alone after --"
        )


def hosts_of(run: Run) -> list[str]:
    return sorted({rank.process.get("host", "") for rank in run.ranks.values()})


@contextlib.contextmanager
def workshop_folder(plans: Sequence["ReplayPlan"]) -> Iterator[Path]:
    """Ranks on other nodes must reach it, as they did the run's folder or the working folder."""
    parent = None
    for plan in plans:
        if plan.options.network and (plan.options.launcher or _has_remote_ranks(plan.run)):
            shared = (plan.run.path.resolve().parent, Path(plan.launch.cwd))
            if not (parent := next((each for each in shared if os.access(each, os.W_OK)), None)):
                raise TraceError(f"ranks on other nodes need to write in {shared[0]}, and cannot")
    with tempfile.TemporaryDirectory(
        prefix=".ranktrace-" if parent else "ranktrace-", dir=parent, ignore_cleanup_errors=True
    ) as folder:
        yield Path(folder)


def nodes_of(
    plan: "ReplayPlan", current: Mapping[str, str], reveal: Callable[[Launch], Launch]
) -> list[Node]:
    if plan.options.launcher:
        return [as_recorded(_through(plan.options.launcher, plan.launch), current, reveal)]
    _require_own_commands(plan.run, network=plan.options.network)
    nodes = [as_recorded(launch, current, reveal) for launch in plan.run.launches]
    return list(map(_on_loopback, nodes)) if len(nodes) > 1 else nodes


def as_recorded(
    launch: Launch, current: Mapping[str, str], reveal: Callable[[Launch], Launch]
) -> Node:
    """In our environment, since the script may need its credentials, but computing as it did."""
    kept = {n: value for n, value in current.items() if not variables.affects_computation(n)}
    started = reveal(launch)  # with its secrets
    return Node(launch, started.command, kept | started.environment, launch.cwd)


def as_one(nodes: Sequence[Node]) -> Node:
    """Through the shell, since a Python in between would change the processes' lineage."""
    if len(nodes) == 1:
        return nodes[0]
    first, lines = nodes[0].environment, []
    common = {n: v for n, v in first.items() if all(o.environment.get(n) == v for o in nodes)}
    for node in nodes:
        own = [f"{n}={value}" for n, value in node.environment.items() if n not in common]
        start = shlex.join(["env", *own, "sh", "-c", 'exec "$@"', "sh", *node.command])
        lines.append(f'(cd {shlex.quote(node.cwd)} && exec {start}) & nodes="$nodes $!"')
    ending = 'for node in $nodes; do wait "$node" || status=$?; done; exit $status'
    script = "\n".join(["nodes= status=0", *lines, ending])
    return Node(nodes[0].launch, ["/bin/sh", "-c", script], common, nodes[0].cwd)


def list_founders(plan: "ReplayPlan", folder: Path) -> str:
    """Write the file from which each rank gets the randomness that it had; return its path."""
    founders = [each for rank in plan.run.ranks.values() if (each := rank.process.get("founder"))]
    listing = folder / "founders.json"
    listing.write_text(json.dumps({"founders": founders, "by_name": bool(plan.options.launcher)}))
    return str(listing)


def _through(launcher: Sequence[str], launch: Launch) -> Launch:
    """It says itself where the ranks run."""
    program = shutil.which(launcher[0]) or launcher[0]
    command = resolve([os.path.abspath(program), *launcher[1:]], None)
    computing = {n: v for n, v in launch.environment.items() if variables.affects_computation(n)}
    return replace(launch, command=command, environment=computing)


def _on_loopback(node: Node) -> Node:
    """The nodes meet here, and not at the address that one of them had."""
    command, environment = list(node.command), dict(node.environment)
    for at, word in enumerate(node.command):
        option, equals, value = word.partition("=")
        if _ADDRESS_OPTION.fullmatch(option) and equals:
            command[at] = f"{option}={_here(value)}"
        elif at and _ADDRESS_OPTION.fullmatch(node.command[at - 1]):
            command[at] = _here(word)
    if "MASTER_ADDR" in environment:
        environment["MASTER_ADDR"] = _LOOPBACK
    return node._replace(
        command=command, environment=environment | dict.fromkeys(_INTERFACES, "lo")
    )


def _here(address: str) -> str:
    port = re.search(r"(?<!:):[0-9]+$", address)
    return _LOOPBACK + (port[0] if port else "")


def _has_remote_ranks(run: Run) -> bool:
    ranks = run.ranks.values()
    return any(r.launch and r.process.get("host", r.launch.host) != r.launch.host for r in ranks)


def _follows_another_script(run: Run) -> bool:
    """As in `pretrain.py && finetune.py`, where the first would be taken for this attempt."""

    def scripts(of: Run) -> set[tuple[str, ...]]:
        began = (r.process.get("founder") or {} for r in of.ranks.values() if r.launch in ours)
        return {tuple(script_words(each["command"])) for each in began if each}

    ours = run.launches
    earlier = (open_run(run.path, number) for number in run.attempts if number < run.attempt)
    return any(scripts(each) - scripts(run) for each in earlier)
