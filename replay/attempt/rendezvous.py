"""Rewrites where a recorded command's ranks meet, and how many of them torchrun starts."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.launch import Launch

LOOPBACK = "127.0.0.1"

# The options of torchrun, accelerate and DeepSpeed that name the host on which the nodes meet.
_MASTER_OPTION = r"master.addr|rdzv.endpoint|main.process.ip"
_MASTER_VARIABLES = ("MASTER_ADDR", "PET_MASTER_ADDR", "PET_RDZV_ENDPOINT", "NCCL_COMM_ID")
# These name a node's own address, or the nodes from whose first a script finds the master.
_OWN_ADDRESS_OPTION = r"local.addr"
_NODE_VARIABLES = ("PET_LOCAL_ADDR", "SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURM_STEP_NODELIST")
_PROCESS_COUNT_OPTION = r"nproc.per.node"
_PROCESS_COUNT_VARIABLE = "PET_NPROC_PER_NODE"
_COUNTS_BY_MACHINE = ("auto", "cpu", "gpu", "xpu")


def meeting_at(launch: Launch, host: str) -> Launch:
    """Make the ranks meet on `host`, at the recorded ports."""
    option = _MASTER_OPTION
    names: tuple[str, ...] = _MASTER_VARIABLES
    if host == LOOPBACK:
        option += f"|{_OWN_ADDRESS_OPTION}"
        names += _NODE_VARIABLES
    return _rewritten(launch, option, names, lambda address: _with_host(address, host))


def with_process_count(launch: Launch, run: Run) -> Launch:
    """Replace `--nproc-per-node auto` and the like by what it came to on the recording's nodes."""
    counts = set()
    for rank in run.ranks.values():
        if rank.launch and rank.launch.id == launch.id:
            counts.add(rank.process.get("environment", {}).get("LOCAL_WORLD_SIZE"))
    if len(counts) != 1 or None in counts:
        return launch
    (count,) = counts

    def fixed(value: str) -> str:
        return str(count) if value in _COUNTS_BY_MACHINE else value

    return _rewritten(launch, _PROCESS_COUNT_OPTION, [_PROCESS_COUNT_VARIABLE], fixed)


def _rewritten(
    launch: Launch, option: str, names: Sequence[str], change: Callable[[str], str]
) -> Launch:
    """Change the values of the options that match a pattern, and of the variables `names`."""
    # A word may be a whole command line for a shell. A value with a `$` is left to that shell.
    inside_a_word = re.compile(rf"((?:^|\s)--(?:{option})(?:=|\s+))([\w.:\[\]-]+)(?=$|[\s;])")
    command = []
    for previous, word in zip(["", *launch.command], launch.command, strict=False):
        if re.fullmatch(f"--(?:{option})", previous):
            command.append(change(word))
        else:
            command.append(inside_a_word.sub(lambda match: match[1] + change(match[2]), word))
    environment = dict(launch.environment)
    for name in names:
        if name in environment:
            environment[name] = change(environment[name])
    return replace(launch, command=command, environment=environment)


def _with_host(address: str, host: str) -> str:
    """Replace the host in `host` or `host:port`. An empty address, or a file's path, stays."""
    if not address or "/" in address:
        return address
    port = re.search(r"(?<!:):[0-9]+$", address)
    return host + port[0] if port else host
