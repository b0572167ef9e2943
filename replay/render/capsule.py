"""The run of a capsule as text and as JSON."""

import math
from collections.abc import Iterator, Mapping

from rich.text import Text

from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.report.text.terminal import Lines, paragraph
from ranktrace._analyzer.words import counted, some_of
from ranktrace._replay.capsule.index import DataCause
from ranktrace._replay.capsule.run.details import CapsuleDetails, StepException, StepResults
from ranktrace._replay.fault import FaultKind
from ranktrace._replay.render.common import (
    capsule_place,
    capsule_stack_lines,
    fault_json,
    fault_lines,
    most_called_ops,
    op_json,
    outcome_json,
    verdict_line,
)
from ranktrace._replay.render.precision import precision_json, precision_lines
from ranktrace._replay.result import ReplayMatch, ReplayResult
from ranktrace._tracer.format.settings import format_size

# Each follows "3 ops" in a note.
_WHY_NOT_RUN = {
    DataCause.COLLECTIVE: "for communication with other ranks",
    DataCause.NOT_ALLOWED: "that a capsule may not run",
    DataCause.NOT_ENCODABLE: "on tensors or objects that a capsule cannot hold",
    DataCause.LOOKUP: "for picking a few rows from a large table",
    DataCause.RACE: "whose input a collective was still writing",
}


def capsule_json(result: ReplayResult[CapsuleDetails]) -> Json:
    """Return the answer of `trace replay CAPSULE --format json`."""
    details = result.details
    first = details.first
    as_data = _ops_not_run_json(details)
    answer = outcome_json(result) | {
        "fault": fault_json(result.fault) if result.fault else None,
        "ranks": result.ranks,
        "run": details.run,
        "device": details.device,
        "distance": result.distance,
        "tolerance": details.tolerance,
        "first": op_json(first.op) | {"distance": first.distance} if first else None,
        "exception": _exception_json(details.exception) if details.exception else None,
        "ops": {"run": details.ops, "as_data": sum(each["count"] for each in as_data)},
        "compared": {"tensors": details.compared, "differing": details.differing},
        "results": {each.role: _results_json(each) for each in details.results},
        "as_data": as_data,
        "data_bytes": details.data,
        "compiled_calls": details.compiled_calls,
        "taped_on": details.taped_on,
        "run_on": details.run_on,
        "notes": list(_notes(result)),
    }
    if details.precision:
        answer["precision"] = precision_json(details)
    return answer


def capsule_lines(result: ReplayResult[CapsuleDetails]) -> Lines:
    """Show the fault or the exception, the verdict, and what was and was not run."""
    details = result.details
    if result.fault:
        yield from fault_lines(result.fault, capsule_place, details.source_line)
    is_exception_shown = result.fault and result.fault.kind == FaultKind.EXCEPTION
    if details.exception and not is_exception_shown:
        yield from _exception_lines(details, details.exception)
    if details.precision:
        yield from precision_lines(result)
    subject = f"Step {result.step} of rank {result.ranks[0]}"
    yield verdict_line(result, subject, "from its capsule")
    if not result.is_exact:
        yield from _difference_lines(result)
    for note in _notes(result):
        yield from paragraph(note)
    yield from paragraph(_describe_work(result), style="dim")


def _ops_not_run_json(details: CapsuleDetails) -> list[Json]:
    rows: list[Json] = []
    for skipped in details.skipped:
        rows.append({"op": skipped.op, "cause": str(skipped.cause), "count": skipped.count})
    for name, count in details.stand_ins.items():
        rows.append({"op": name, "cause": "device", "count": count})
    return rows


def _results_json(results: StepResults) -> Json:
    return {
        "total": results.total,
        "recomputed": results.recomputed,
        "differing": results.differing,
    }


def _exception_json(exception: StepException) -> Json:
    return op_json(exception.op) | {
        "op": exception.op.op or None,
        "type": exception.type,
        "message": exception.message,
        "raised_again": exception.raised_again is not None,
    }


def _exception_lines(details: CapsuleDetails, exception: StepException) -> Lines:
    first_line = exception.message.partition("\n")[0]
    yield Text(f"The step ended with {exception.type}: {first_line}", "bold red")
    yield from capsule_stack_lines(details, exception.op)
    if exception.raised_again is not None:
        yield from paragraph(f"{exception.op.title} raised here too.")
    elif exception.op.op:
        yield from paragraph(f"It came from {exception.op.op}, which did not raise it here.")
    else:
        yield from paragraph("No op raised it. The capsule holds the ops that came before.")
    yield Text()


def _difference_lines(result: ReplayResult[CapsuleDetails]) -> Lines:
    details = result.details
    if math.isfinite(result.distance):
        tolerance = details.tolerance
        yield Text(f"The distance is {result.distance:.1e}, and the tolerance {tolerance:g}.")
    if first := details.first:
        by = f", by {first.distance:.1e}" if math.isfinite(first.distance) else ""
        yield from paragraph(f"The first op to differ is {first.op.title}{by}.")
        yield from capsule_stack_lines(details, first.op)
    if result.match == ReplayMatch.CLOSE:
        return
    for each in details.results:
        if each.differing:
            has_names = all(each.differing)  # losses do not
            names = f": {some_of(each.differing)}" if has_names else ""
            yield from paragraph(f"Not the same: {counted(len(each.differing), each.role)}{names}.")


def _notes(result: ReplayResult[CapsuleDetails]) -> Iterator[str]:
    details = result.details
    if details.stopped:
        yield f"The run stopped where {details.stopped}."
    if not result.is_exact:
        yield _explain_inexact(details.taped_on, details.run_on)
    for cause, why in _WHY_NOT_RUN.items():
        if calls := {each.op: each.count for each in details.skipped if each.cause == cause}:
            yield _describe_not_run(calls, why)
    if details.stand_ins:
        why = f"that only {details.taped_on.get('device')} can repeat"
        yield _describe_not_run(details.stand_ins, why)
    if details.compiled_calls:
        yield (
            f"Not covered: the kernels that torch.compile generated, in "
            f"{counted(details.compiled_calls, 'call')} of compiled code. Their results are data, "
            "so only the ops between them were run and compared."
        )
    elif size := details.data.get(DataCause.UNSEEN):
        yield (
            f"Not covered: {format_size(size)} that were written past torch's dispatcher, as by "
            "NumPy, C++ code or a CUDA graph. Those values are data."
        )


def _describe_not_run(calls: Mapping[str, int], why: str) -> str:
    total = counted(sum(calls.values()), "op")
    return f"Taken as data: {total} {why} ({most_called_ops(calls)})."


def _explain_inexact(taped_on: dict[str, str], run_on: dict[str, str]) -> str:
    changes = []
    for name in taped_on | run_on:
        if taped_on.get(name) != run_on.get(name):
            then = taped_on.get(name, "unset")
            changes.append(f"{name} was {then} and is {run_on.get(name, 'unset')}")
    if changes:
        return f"Since it was taped, this has changed: {'; '.join(changes)}."
    return (
        "It was taped with the same torch on the same kind of machine. So that op is "
        "nondeterministic, depends on the exact processor, or went wrong on one of the two."
    )


def _describe_work(result: ReplayResult[CapsuleDetails]) -> str:
    details = result.details
    origin = f" of {details.run}" if details.run else ""
    text = (
        f"Ran {counted(details.ops, 'op')}{origin} on {details.device} in {result.seconds:.1f} s, "
        f"and compared {counted(details.compared, 'tensor')}."
    )
    if recomputed := [_describe_recomputed(each) for each in details.results if each.recomputed]:
        text += f" Among them are {some_of(recomputed, 3)}."
    return text


def _describe_recomputed(results: StepResults) -> str:
    total = counted(results.total, results.role)
    return f"{results.recomputed:,} of {total}" if results.recomputed < results.total else total
