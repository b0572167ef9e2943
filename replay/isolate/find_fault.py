"""Picks the fault out of what the agents saw in the replayed step."""

from collections.abc import Sequence
from itertools import zip_longest

from ranktrace._analyzer.check.finding import Category, Finding
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.words import some_of
from ranktrace._replay.attempt.runner import Attempt
from ranktrace._replay.fault import REACHED, Fault, birth, is_on_purpose, name_op, raising
from ranktrace._replay.mailbox import Sighting
from ranktrace._tracer.format.vocabulary import Kind, Role

_MOST_TENSORS = 3
# A scaler expects overflows, and outputs may be masked, so these count only with a finding.
_REACHED_IF_FOUND = {Role.GRADIENT: "the gradient of {}", Role.OUTPUT: "the model's output"}
_DIRECTNESS = ("computed", "constant", "earlier", "uninitialised", "received", "unseen")


def tensors_to_track(findings: Sequence[Finding]) -> list[str]:
    names = (name for f in findings for each in (f, *f.effects) for name in each.tensors)
    return list(dict.fromkeys(names))[:_MOST_TENSORS]


def isolate(attempt: Attempt, findings: Sequence[Finding]) -> Fault | None:
    return (
        _non_finite(attempt, findings)
        or _exception(attempt)
        or _between_replicas(attempt, findings)
        or _touches(attempt, findings)
    )


def is_hidden_by_compilation(attempt: Attempt, fault: Fault | None) -> bool:
    if fault is None or fault.kind != "non-finite":
        return False
    return fault.seen["how"] != "computed" and bool(attempt.reports[fault.rank].get("compiled"))


def first_differing_op(ours: Rank, theirs: Rank) -> tuple[Sighting, bool] | None:
    """Of two watched steps, with whether its inputs were equal."""
    for a, b in zip(_watched_ops(ours), _watched_ops(theirs), strict=False):
        seen = {"op": a.subject, "stack": a.stack, "event": a.seq, **a.details}
        if a.subject != b.subject:
            return seen | {"instead": b.subject}, False
        if _outputs(a) != _outputs(b):
            seen["random"] = a.rollups(Role.RNG_BEFORE) != b.rollups(Role.RNG_BEFORE)
            return seen, _inputs(a) == _inputs(b)
    return None


def _watched_ops(rank: Rank) -> list[Event]:
    """Not those of a level that the recording itself had."""
    opening = rank.of_kind(Kind.WATCH)
    return [op for op in rank.of_kind(Kind.OP) if opening and op.seq > opening[0].seq]


def _outputs(op: Event) -> list[int]:
    """But for workspaces and attention's unused seeds, which are partly uninitialised."""
    tensors = op.tensors(Role.INNER_OUTPUT).values()
    scratch = ("uint8", "int64", "uint64") if "attention" in op.subject else ("uint8",)
    return [t.hash for t in tensors if len(tensors) == 1 or t.layout.get("dtype") not in scratch]


def _inputs(op: Event) -> object:
    return op.rollups(Role.INNER_INPUT), op.details.get("numbers")


def _non_finite(attempt: Attempt, findings: Sequence[Finding]) -> Fault | None:
    every = [each for finding in findings for each in (finding, *finding.effects)]
    is_found = any(each.category in (Category.NUMERICS, Category.PRECISION) for each in every)
    for role, phrase in (REACHED | (_REACHED_IF_FOUND if is_found else {})).items():
        origins = [
            (origin, rank)
            for rank, report in attempt.reports.items()
            if (origin := report.get("origins", {}).get(role)) and not is_on_purpose(origin, role)
        ]
        if origins:
            origin, rank = min(
                origins, key=lambda o: (_DIRECTNESS.index(o[0]["how"]), o[0].get("number", 0))
            )
            return birth(origin, rank, phrase)
    return None


def _exception(attempt: Attempt) -> Fault | None:
    if not (failure := attempt.plan.run.first_exception) or failure[1].step != attempt.plan.step:
        return None
    rank = failure[0]
    seen = attempt.reports.get(rank.number, {}).get("unfinished")
    again = attempt.require_trace().ranks.get(rank.number)
    if not seen or not seen.get("raised") or not again or not again.exception:
        return None
    return raising(seen, rank.number, again.exception.subject, again.exception.details["message"])


def _between_replicas(attempt: Attempt, findings: Sequence[Finding]) -> Fault | None:
    for finding in (each for found in findings for each in (found, *found.effects)):
        ranks = [rank for rank in finding.ranks if rank in attempt.reports]
        suspects = [rank for rank in finding.blame if rank in attempt.reports] or ranks[1:]
        others = [rank for rank in ranks or attempt.reports if rank not in suspects]
        others = others or [rank for rank in attempt.reports if rank not in suspects]
        for name in finding.tensors if finding.category == Category.REPLICA else ():
            if suspects and others and (fault := _parting(attempt, name, suspects[0], others[0])):
                return fault
    return None


def _parting(attempt: Attempt, name: str, suspect: int, other: int) -> Fault | None:
    touches = {rank: _touches_of(attempt, rank, [name]) for rank in (suspect, other)}
    writes = [
        [each for each in touches[rank] if each["part"] == "value" and each["action"] != "read"]
        for rank in (suspect, other)
    ]
    if not all(writes) or writes[0][0]["hash"] != writes[1][0]["hash"]:
        return None
    for a, b in zip_longest(*writes):
        if a and b and a["hash"] == b["hash"]:
            continue
        rank, seen = (suspect, a) if len(writes[0]) >= len(writes[1]) else (other, b)
        peer = suspect + other - rank
        if a and b and (a["op"], a["stack"]) == (b["op"], b["stack"]) and a["op"]:
            rank, seen, message = suspect, a, _same_op(attempt, name, (suspect, a), (other, b))
        elif seen["op"]:
            message = f"{name_op(seen)} wrote {name} on rank {rank}, and not on rank {peer}."
        else:
            message = (
                f"{name} changed on rank {rank}, and not on rank {peer}, just before this line. "
                "No torch op wrote it: NumPy, native code or the hardware did."
            )
        return Fault("divergence", message, rank, seen, _without_finds(touches[rank]))
    return None


def _same_op(attempt: Attempt, name: str, *sides: tuple[int, Sighting]) -> str:
    ranks = attempt.require_trace().ranks
    inputs = [
        [_inputs(op) for op in ranks[rank].of_kind(Kind.OP) if op.seq == s["event"]]
        for rank, s in sides
    ]
    how = "although its inputs were equal" if inputs[0] == inputs[1] else "as its inputs differed"
    pair = " and ".join(str(rank) for rank in sorted(rank for rank, _ in sides))
    return f"{name} was equal on ranks {pair} until {name_op(sides[0][1])} wrote it, {how}."


def _touches(attempt: Attempt, findings: Sequence[Finding]) -> Fault | None:
    names = tensors_to_track(findings)
    ranks = [rank for each in findings for rank in (*each.blame, *each.ranks)]
    for rank in filter(attempt.reports.__contains__, ranks):
        if touches := _without_finds(_touches_of(attempt, rank, names)):
            written = [each for each in touches if each["action"] == "write"]
            updated = {each["tensor"] for each in written if each["part"] == "value"}
            message = f"These ops read or wrote {some_of(names, _MOST_TENSORS)}."
            if idle := [name for name in names if name not in updated]:
                message += f" None changed {some_of(idle, _MOST_TENSORS)}."
            return Fault("touch", message, rank, (written or touches)[0], touches)
    return None


def _touches_of(attempt: Attempt, rank: int, names: Sequence[str]) -> list[Sighting]:
    return [each for each in attempt.reports[rank].get("touches", ()) if each["tensor"] in names]


def _without_finds(touches: list[Sighting]) -> list[Sighting]:
    return [each for each in touches if each["action"] != "found"]
