"""Two ranks of one run. Only what should be equal is compared: their batches are not."""

from tracer.format.errors import TraceError
from tracer.format.vocabulary import Kind, Role

from ..collectives import POINT_TO_POINT
from ..differences import between_readings
from ..drift import drifts
from ..events import Event
from ..rank import Rank
from ..run import Run
from .comparison import Comparison

_SAME_RESULT_FOR_ALL = ("all_reduce", "all_gather", "broadcast")


def diff_ranks(run: Run, a: int, b: int) -> Comparison:
    ours, theirs = run.rank(a), run.rank(b)
    if a == b:
        raise TraceError(f"both sides are rank {a} of {run.path}")
    comparison = Comparison((f"rank {a}", f"rank {b}"))
    _compare_replicas(comparison, run, a, b)
    if not comparison.compared:
        comparison.notes.append("No parameter is known to be held by both ranks.")
    _compare_collectives(comparison, ours, theirs)
    if not comparison.compared and not comparison.divergences:
        raise TraceError(
            f"ranks {a} and {b} have nothing that should be equal: no parameter is known to be "
            "held by both, and they share no collective's result"
        )
    if ours.step_count != theirs.step_count:
        counts = f"Rank {a} finished {ours.step_count} steps and rank {b} {theirs.step_count}."
        comparison.notes.append(counts)
    return comparison


def _compare_replicas(comparison: Comparison, run: Run, a: int, b: int) -> None:
    for drift in drifts(run):
        unexplained, deliberate = set(drift.unexplained), set(drift.deliberate)
        parted = []
        for moment in drift.moments:
            if a not in moment.sightings or b not in moment.sightings:
                continue
            ours, theirs = moment.sightings[a].event, moment.sightings[b].event
            tensors = moment.between(a, b)
            if not tensors or moment in unexplained:
                comparison.add_tensors(a, ours, moment.role, tensors)
            elif moment in deliberate:
                parted.append(moment.step)
            if moment.role == Role.UPDATED_WEIGHT and moment not in deliberate:
                groups = (event.details["groups"] for event in (ours, theirs))
                comparison.add_hyperparameters(a, ours, *groups)
        if parted:
            comparison.notes.append(
                f"{drift.replicas.model} differs at times from step {parted[0]}, and the program "
                "closes the gap with a collective, as local SGD does. That is not counted."
            )


def _compare_collectives(comparison: Comparison, ours: Rank, theirs: Rank) -> None:
    their_calls = _by_group(theirs)
    for group, calls in _by_group(ours).items():
        if not {ours.number, theirs.number} <= set(ours.group_of(calls[0])):
            continue
        for call, other in zip(calls, their_calls.get(group, ()), strict=False):
            if call.subject != other.subject:
                comparison.add_calls(ours.number, call, call.subject, other.subject)
                break
            results = call.read_as(Role.RECEIVED), other.read_as(Role.RECEIVED)
            if call.subject in _SAME_RESULT_FOR_ALL and all(results):
                tensors = between_readings(results[0][0], results[1][0])
                comparison.add_tensors(ours.number, call, Role.RECEIVED, tensors)


def _by_group(rank: Rank) -> dict[str, list[Event]]:
    calls: dict[str, list[Event]] = {}
    for call in rank.of_kind(Kind.COLLECTIVE):
        if call.subject not in POINT_TO_POINT:
            calls.setdefault(call.details["group"], []).append(call)
    return calls
