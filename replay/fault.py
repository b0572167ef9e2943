"""The op that a replay has singled out, as data, as JSON and as text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rich.text import Text

from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.report.text.terminal import Lines, paragraph, table
from ranktrace._replay.mailbox import Sighting
from ranktrace._tracer.format.reading.reader import Location
from ranktrace._tracer.format.vocabulary import Role

NO_OP = "(no torch op)"
_MOST_TOUCHES = 24
# What a NaN or Inf must not reach, the most telling first.
REACHED = {
    Role.LOSS: "the loss",
    Role.APPLIED_GRADIENT: "the gradient of {}",
    Role.UPDATED_WEIGHT: "{}",
    Role.UPDATED_BUFFER: "{}",
}


@dataclass(frozen=True)
class Fault:
    kind: str  # non-finite, exception, divergence, nondeterminism or touch
    message: str
    rank: int
    seen: Sighting
    touches: Sequence[Sighting] = field(default_factory=list)

    @property
    def op(self) -> str:
        return str(self.seen.get("op") or NO_OP)

    @property
    def stack(self) -> list[Location]:
        return stack_of(self.seen)


def stack_of(seen: Sighting) -> list[Location]:
    return [Location(*frame) for frame in seen.get("stack", ())]


def is_on_purpose(origin: Sighting, role: Role) -> bool:
    """A buffer or an output may hold a mask, or wait for its first minimum."""
    return role in (Role.UPDATED_BUFFER, Role.OUTPUT) and origin["how"] != "computed"


def birth(origin: Sighting, rank: int, phrase: str) -> Fault:
    """From what `Births` says of a tensor. `phrase` is as in REACHED."""
    reached = phrase.format(origin["reached"])
    what = "NaN" if origin.get("output", {}).get("nan") else "Inf"
    op = name_op(origin)
    messages = {
        "computed": f"The first {what} that reached {reached} was born in {op}.",
        "constant": f"An infinite constant from {op} got through to {reached}.",
        "received": f"NaN or Inf came out of {op}, and reached {reached}.",
        "uninitialised": f"Memory from {op} held NaN or Inf that no watched op had written, "
        f"and that reached {reached}.",
        "earlier": f"NaN or Inf came into {op} from outside the step's ops, as with the data or "
        f"the weights, and reached {reached}.",
        "unseen": f"No watched op made the NaN or Inf in {reached}.",
    }
    return Fault("non-finite", messages[origin["how"]], rank, origin)


def raising(seen: Sighting, rank: int, exception: str, message: str) -> Fault:
    text = f"{name_op(seen)} raised {exception}: {message}"
    return Fault("exception", text.splitlines()[0], rank, seen)


def name_op(seen: Sighting) -> str:
    where = f" in {seen['module']}" if seen.get("module") else ""
    during = f", during backward ({seen['node']})" if seen.get("node") else ""
    return f"{seen.get('op') or NO_OP}{where}{during}"


def fault_json(fault: Fault, short_path: Callable[[str], str]) -> Json:
    def op_json(seen: Sighting) -> Json:
        locations = [{"file": short_path(at.file), "line": at.line} for at in stack_of(seen)]
        names = {"op": seen.get("op") or NO_OP, "module": seen.get("module", "")}
        return names | {"backward": seen.get("node") or None, "locations": locations}

    keys = ("tensor", "part", "action")
    return op_json(fault.seen) | {
        "kind": fault.kind,
        "rank": fault.rank,
        "message": fault.message,
        "inputs": fault.seen.get("inputs", []),
        "output": fault.seen.get("output"),
        "touches": [op_json(each) | {key: each[key] for key in keys} for each in fault.touches],
    }


def fault_lines(
    fault: Fault, place: Callable[[Location], str], source: Callable[[Location], str]
) -> Lines:
    title = "Ops on the finding's tensors" if fault.kind == "touch" else f"Fault: {fault.op}"
    yield Text(f"{title}, rank {fault.rank}", "bold" if fault.kind == "touch" else "bold red")
    yield from paragraph(fault.message, "  ")
    label = "   <- the forward line that it differentiates" if fault.seen.get("node") else ""
    for depth, at in enumerate(fault.stack[:3] if fault.kind != "touch" else ()):
        remark = ("" if depth else label, "dim")
        yield Text.assemble("  ", (f"{place(at)} |  ", "cyan"), source(at), remark)
    tensors = [(f"input {at}", each) for at, each in enumerate(fault.seen.get("inputs", ()))]
    tensors += [("output", output)] if (output := fault.seen.get("output")) else []
    yield from table([[name, *_described(each)] for name, each in tensors], indent="    ")
    rows = [
        [
            each["action"],
            each["tensor"] + (".grad" if each["part"] == "gradient" else ""),
            each["op"] or NO_OP,
            *([Text(place(at), "cyan"), source(at)[:60]] if at else ["", ""]),
        ]
        for each in fault.touches[:_MOST_TOUCHES]
        for at in [next(iter(stack_of(each)), None)]
    ]
    yield from table(rows, indent="    ")
    if len(fault.touches) > _MOST_TOUCHES:
        yield Text(f"    and {len(fault.touches) - _MOST_TOUCHES} more")


def _described(tensor: dict[str, Any]) -> list[str]:
    span = "" if tensor["min"] is None else f"{tensor['min']:.4g} to {tensor['max']:.4g}"
    counts = {"NaN": tensor["nan"], "Inf": tensor["inf"], "zero": tensor["zeros"]}
    special = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    return [f"{tensor['dtype']}{tensor['shape']}", span, special]
