"""The result of a capsule as JSON and as text."""

from collections.abc import Iterator, Mapping
from functools import partial

from rich.text import Text

from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.report.text.terminal import Lines, paragraph
from ranktrace._analyzer.words import counted, some_of
from ranktrace._replay.capsule.index import Cause
from ranktrace._replay.capsule.render_precision import precision_json, precision_lines
from ranktrace._replay.capsule.render_sites import (
    call_json,
    describe_call,
    listed,
    place_of,
    site_lines,
    source_of,
)
from ranktrace._replay.capsule.result import Call, CapsuleResult, Ending, Results
from ranktrace._replay.fault import Fault, fault_json, fault_lines
from ranktrace._tracer.format.settings import format_size

METHOD = "capsule"

_WHY_DATA = {
    Cause.COLLECTIVE: "for communication with other ranks",
    Cause.NOT_ALLOWED: "that a capsule may not run",
    Cause.NOT_ENCODABLE: "on tensors or objects that a capsule cannot hold",
    Cause.LOOKUP: "for picking a few rows from a large table",
    Cause.RACE: "whose input a collective was still writing",
}


def capsule_json(result: CapsuleResult) -> Json:
    first, ending = result.first, result.ending
    answer: Json = {
        "step": result.step,
        "exact": result.exact,
        "match": result.match,
        "method": METHOD,
        "fault": result.fault and fault_json(Fault(**result.fault), str),
        "ranks": [result.rank],
        "run": result.run,
        "device": result.device,
        "distance": result.distance,
        "tolerance": result.tolerance,
        "first": first and call_json(first.call) | {"distance": first.distance},
        "exception": ending and _ending_json(ending),
        "ops": {"run": result.ops, "as_data": _count_as_data(result)},
        "compared": {"tensors": result.compared, "differing": result.differing},
        "results": {
            each.role: {
                "total": each.total,
                "recomputed": each.recomputed,
                "differing": each.differing,
            }
            for each in result.results
        },
        "as_data": [
            *(
                {"op": each.op, "cause": str(each.cause), "count": each.count}
                for each in result.skipped
            ),
            *({"op": op, "cause": "device", "count": n} for op, n in result.stand_ins.items()),
        ],
        "data_bytes": result.data,
        "compiled_calls": result.compiled_calls,
        "taped_on": result.taped_on,
        "run_on": result.run_on,
        "notes": list(_notes(result)),
    }
    return answer | ({"precision": precision_json(result)} if result.precision else {})


def capsule_lines(result: CapsuleResult) -> Lines:
    step = f"Step {result.step} of rank {result.rank}"
    if result.fault:
        yield from fault_lines(Fault(**result.fault), place_of, partial(source_of, result))
        yield Text()
    if result.ending and not (result.fault and result.fault["kind"] == "exception"):
        yield from _ending_lines(result, result.ending)
        yield Text()
    if result.precision:
        yield from precision_lines(result)
        yield Text()
    if result.exact:
        yield Text(f"{step} replayed exactly from its capsule.", "bold green")
    else:
        yield from _difference_lines(result, step)
    for note in _notes(result):
        yield from paragraph(note)
    yield from paragraph(_method(result), style="dim")


def _difference_lines(result: CapsuleResult, step: str) -> Lines:
    is_close = result.match == "close"
    how = "closely, but not bit for bit" if is_close else "differently"
    yield Text(f"{step} replayed {how}", "bold yellow" if is_close else "bold red")
    if result.distance < float("inf"):
        yield Text(
            f"The distance is {result.distance:.1e}, and the tolerance {result.tolerance:g}."
        )
    if first := result.first:
        by = f", by {first.distance:.1e}" if first.distance < float("inf") else ""
        yield from paragraph(f"The first op to differ is {describe_call(first.call)}{by}.")
        yield from site_lines(result, first.call.site)
    for each in result.results:
        if each.differing and not is_close:
            names = f": {some_of(each.differing)}" if all(each.differing) else ""
            yield from paragraph(f"Not the same: {counted(len(each.differing), each.role)}{names}.")


def _ending_lines(result: CapsuleResult, ending: Ending) -> Lines:
    message = ending.message.partition("\n")[0]
    yield Text(f"The step ended with {ending.type}: {message}", "bold red")
    yield from site_lines(result, ending.site)
    if ending.raised_again is not None:
        yield from paragraph(f"{describe_call(Call(ending.op, ending.site))} raised here too.")
    elif ending.op:
        yield from paragraph(f"It came from {ending.op}, which did not raise it here.")
    else:
        yield from paragraph("No op raised it. The capsule holds the ops that came before.")


def _notes(result: CapsuleResult) -> Iterator[str]:
    if result.stopped:
        yield f"The run stopped where {result.stopped}."
    if not result.exact:
        yield _explain_inexact(result)
    for cause, why in _WHY_DATA.items():
        if calls := {each.op: each.count for each in result.skipped if each.cause == cause}:
            yield _not_run(calls, why)
    if result.stand_ins:
        yield _not_run(result.stand_ins, f"that only {result.taped_on.get('device')} can repeat")
    if result.compiled_calls:
        yield (
            f"Not covered: the kernels that torch.compile generated, in "
            f"{counted(result.compiled_calls, 'call')} of compiled code. Their results are data, "
            "so only the ops between them were run and compared."
        )
    elif size := result.data.get(Cause.UNSEEN):
        yield (
            f"Not covered: {format_size(size)} that were written past torch's dispatcher, as by "
            "NumPy, C++ code or a CUDA graph. Those values are data."
        )


def _not_run(calls: Mapping[str, int], why: str) -> str:
    return f"Taken as data: {counted(sum(calls.values()), 'op')} {why} ({listed(calls)})."


def _explain_inexact(result: CapsuleResult) -> str:
    taped, here = result.taped_on, result.run_on
    changes = [
        f"{name} was {taped.get(name, 'unset')} and is {here.get(name, 'unset')}"
        for name in dict.fromkeys([*taped, *here])
        if taped.get(name) != here.get(name)
    ]
    if changes:
        return f"Since it was taped, this has changed: {'; '.join(changes)}."
    return (
        "It was taped with the same torch on the same kind of machine. So that op is "
        "nondeterministic, depends on the exact processor, or went wrong on one of the two."
    )


def _method(result: CapsuleResult) -> str:
    parts = [_describe_results(each) for each in result.results if each.recomputed]
    origin = f" of {result.run}" if result.run else ""
    return (
        f"Ran {counted(result.ops, 'op')}{origin} on {result.device} in {result.seconds:.1f} s, "
        f"and compared {counted(result.compared, 'tensor')}."
    ) + (f" Among them are {some_of(parts, 3)}." if parts else "")


def _describe_results(results: Results) -> str:
    share = f"{results.recomputed:,} of " if results.recomputed < results.total else ""
    return share + counted(results.total, results.role)


def _count_as_data(result: CapsuleResult) -> int:
    return sum(each.count for each in result.skipped) + sum(result.stand_ins.values())


def _ending_json(ending: Ending) -> Json:
    return call_json(Call(ending.op, ending.site)) | {
        "op": ending.op or None,
        "type": ending.type,
        "message": ending.message,
        "raised_again": ending.raised_again is not None,
    }
