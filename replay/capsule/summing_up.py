"""Runs a capsule within its limits, and gathers the result."""

import time
from collections import Counter
from collections.abc import Callable

import torch

from ranktrace._replay.capsule.index import Index, Load, Op, Skip
from ranktrace._replay.capsule.result import CapsuleResult, Ending, Skipped
from ranktrace._replay.capsule.run import limits
from ranktrace._replay.capsule.run.devices import Devices
from ranktrace._replay.capsule.run.interpreter import Execution
from ranktrace._replay.capsule.run.memory import Lifetimes
from ranktrace._replay.capsule.settings import describe_machine
from ranktrace._tracer.format.capsule_file import CapsuleFile
from ranktrace._tracer.format.errors import TraceError

_WITH_SHADOW = 3  # float32, and float64 beside it


def execute(
    file: CapsuleFile,
    index: Index,
    device: str | None,
    precision: bool,
    announce: Callable[[int], None],
) -> CapsuleResult:
    devices, lifetimes, started = Devices(index, device), Lifetimes(index), time.monotonic()
    if precision and devices.target.type == "mps":
        raise TraceError("--precision needs float64, which mps lacks; add --device cpu")
    torch.zeros(1, device=devices.target)  # starts it
    peak = lifetimes.peak * (_WITH_SHADOW if precision else 1)
    limits.limit_memory_for_running(peak, on_cpu=devices.target.type == "cpu")
    execution = Execution(file, index, devices, precision)
    execution.run(lifetimes, announce)

    comparison = execution.comparison
    if not comparison.compared and not execution.raised and not execution.stopped:
        raise TraceError(f"{file.path} holds no result that could be compared")
    match, distance = comparison.verdict()
    fault = execution.isolation.fault()
    skips = Counter((each.name, each.cause) for each in index.entries if isinstance(each, Skip))
    data: Counter[str] = Counter()
    for load in (each for each in index.entries if isinstance(each, Load)):
        data[load.cause] += load.blob.size
    return CapsuleResult(
        step=index.step,
        rank=index.rank,
        run=index.run,
        command=index.command,
        match=match,
        distance=distance,
        tolerance=comparison.tolerance,
        device=str(devices.target),
        seconds=time.monotonic() - started,
        taped_on=index.machine,
        run_on=describe_machine(devices.target),
        ops=execution.ops,
        compared=comparison.compared,
        differing=comparison.differing,
        results=comparison.results(),
        skipped=[Skipped(name, cause, count) for (name, cause), count in skips.most_common()],
        data=dict(data),
        compiled_calls=index.compiled_calls,
        sources=index.sources,
        stand_ins=dict(execution.stand_ins),
        first=comparison.first,
        stopped=execution.stopped,
        ending=_ending(index, execution.raised),
        fault=vars(fault) if fault else None,
        precision=execution.shadow.summary() if execution.shadow else None,
    )


def _ending(index: Index, raised: dict[int, str]) -> Ending | None:
    if (uncaught := index.exception) is None:
        return None
    ending = Ending(uncaught.type, uncaught.message, index.sites[uncaught.site])
    if uncaught.by is not None and isinstance(call := index.entries[uncaught.by], Op | Skip):
        ending.op, ending.site = call.name, index.sites[call.site]
        ending.raised_again = raised.get(uncaught.by)
    return ending
