import math
from collections.abc import Iterator

import numpy as np

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.compare.sketches import sketch_of, sum_tolerance
from ranktrace._analyzer.distributed.collectives import (
    MatchedCollective,
    describe_collective,
    match_collectives,
)
from ranktrace._analyzer.distributed.replicas.sync_points import SyncPoint, sync_points
from ranktrace._analyzer.distributed.suspect_results import is_suspect_mean, suspect_collectives
from ranktrace._analyzer.trace.index.sums import averaging_backward
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.words import span_of_ranks
from ranktrace._tracer.format.reading.reader import RecordedTensor
from ranktrace._tracer.format.vocabulary import Role


@rule(
    "collective-wrong-result",
    Category.COLLECTIVE,
    Severity.ERROR,
    needs=[needs.two_ranks, needs.collectives],
    silence_needs=[needs.collective_values],
    explained_by=["collective-mismatch", "async-collective-not-awaited"],
)
def check(run: Run) -> Iterator[Fault]:
    """A collective returns something other than its inputs imply.

    Sketches are linear, so the trace can audit every sum without the tensors: all-reduce,
    reduce-scatter, broadcast, all-gather, and the mean that DDP makes of the local gradients.

    **Why it matters.** Either the buffer was written while the collective was under way, or the
    hardware or the library corrupted it.

    **Fix.** Leave the buffer alone until `wait()` has returned. If it is, test the named rank's
    memory and links.

    **Not reported.** Rounding, integers and non-finite values in sums, communication hooks, and
    collectives whose result the trace does not hold. A mean that is off alike on all ranks is
    `info`, since a gradient hook may have changed it.
    """
    audited = (
        (collective, _wrong_ranks(collective))
        for series in match_collectives(run)
        for collective in suspect_collectives(run, series)
    )
    for collective, wrong in sorted(
        ((m, w) for m, w in audited if w), key=lambda pair: pair[0].first.step
    )[:1]:
        call = collective.calls[wrong[0]]
        yield Fault(
            step=call.step,
            ranks=list(collective.calls),
            blame=wrong if len(wrong) < len(collective.calls) else [],
            message=f"What {span_of_ranks(wrong)} received from this "
            f"{describe_collective(call)} is not "
            "what the ranks' inputs imply.",
            sites=site(call),
            remedy="Leave the buffer alone until the collective is done. If it is, suspect the "
            "hardware.",
        )
    yield from _wrong_means(run)


def _wrong_ranks(collective: MatchedCollective) -> list[int]:
    name = collective.first.subject
    if collective.absent or collective.is_mismatched or name not in _AUDITS:
        return []
    sent = {r: list(collective.calls[r].tensors(Role.SENT).values()) for r in collective.members}
    received = {
        r: got
        for r in collective.members
        if (got := list(collective.calls[r].tensors(Role.RECEIVED).values()))
    }
    wrong = _AUDITS[name](collective, sent, received) if received else []
    # NCCL may hold a call back to send several at once, and then every rank's result is read early.
    return wrong if collective.backend == "gloo" or len(wrong) < len(received) else []


Tensors = dict[int, list[RecordedTensor]]


def _broadcast(collective: MatchedCollective, sent: Tensors, received: Tensors) -> list[int]:
    source = [tensor.hash for tensor in sent[collective.members[collective.first.details["root"]]]]
    return [rank for rank, got in received.items() if source and [t.hash for t in got] != source]


def _all_reduce(collective: MatchedCollective, sent: Tensors, received: Tensors) -> list[int]:
    divisor = {"sum": 1, "avg": len(sent)}.get(collective.first.details.get("op", ""))
    terms = list(sent.values())
    return [rank for rank, got in received.items() if divisor and _is_off([got], terms, divisor)]


def _reduce_scatter(collective: MatchedCollective, sent: Tensors, received: Tensors) -> list[int]:
    divisor = {"sum": 1, "avg": len(sent)}.get(collective.first.details.get("op", ""))
    if not divisor or not all(sent.values()):
        return []
    if not all(_is_placed(got) for got in received.values()):  # each rank sent a list of shares
        if any(len(each) != len(sent) for each in sent.values()):
            return []
        shares = {
            rank: [each[index : index + 1] for each in sent.values()]
            for index, rank in enumerate(collective.members)
        }
        return [rank for rank, got in received.items() if _is_off([got], shares[rank], divisor)]
    is_whole = len(received) == len(sent)
    return (
        list(received)
        if is_whole and _is_off(list(received.values()), list(sent.values()), divisor)
        else []
    )


def _all_gather(_meeting: MatchedCollective, sent: Tensors, received: Tensors) -> list[int]:
    if all(map(_is_placed, sent.values())):
        return [rank for rank, got in received.items() if _is_off([got], list(sent.values()), 1)]
    shares = [tensor.hash for each in sent.values() for tensor in each]
    is_plain = all(len(each) == 1 for each in sent.values())
    return [
        r
        for r, got in received.items()
        if is_plain and len(got) == len(shares) and [t.hash for t in got] != shares
    ]


_AUDITS = {
    "broadcast": _broadcast,
    "all_reduce": _all_reduce,
    "reduce_scatter": _reduce_scatter,
    "all_gather": _all_gather,
}


def _is_placed(tensors: list[RecordedTensor]) -> bool:
    return bool(tensors) and all("start" in tensor.layout for tensor in tensors)


def _is_off(
    results: list[list[RecordedTensor]], terms: list[list[RecordedTensor]], divisor: int
) -> bool:
    """Whether the sum of the results differs from that of the terms over `divisor`."""
    tolerance = sum_tolerance(tensor for each in results + terms for tensor in each)
    if tolerance is None or len({len(each) for each in results + terms}) > 1:
        return False
    error = (
        np.sum([sketch_of(each) for each in results], axis=0)
        - np.sum([sketch_of(each) for each in terms], axis=0) / divisor
    )
    scale = sum(math.hypot(*(tensor.norm for tensor in each)) for each in terms) / divisor
    # Uninitialised padding can be too large or too small for a sketch.
    return bool(
        1e-6 < scale < 1e30 and np.linalg.norm(error) > tolerance * math.sqrt(len(terms)) * scale
    )


def _wrong_means(run: Run) -> Iterator[Fault]:
    """DDP waits for its all-reduces in C++, so their results show only in the gradients."""
    for replicas, history in sync_points(run).items():
        for point in history:
            if point.role != Role.APPLIED_GRADIENT or replicas.inferred is not None:
                continue
            is_whole = len(point.ranks) == len(replicas.ranks)
            if is_whole and is_suspect_mean(run, point) and (fault := _wrong_mean(point)):
                yield fault
                break


def _wrong_mean(point: SyncPoint) -> Fault | None:
    local, reduced = {}, {}
    for number, (rank, update, reading) in point.by_rank.items():
        if not (backward := averaging_backward(rank, update)):
            return None
        local[number], reduced[number] = (
            backward.tensors(role, reading.owner) for role in (Role.LOCAL_GRADIENT, Role.GRADIENT)
        )
    everything = [*local.values(), *reduced.values()]
    keys = [key for key in everything[0] if all(key in each for each in everything)]
    terms = [[each[key] for key in keys] for each in local.values()]
    wrong = [
        r
        for r, each in reduced.items()
        if keys and _is_off([[each[key] for key in keys]], terms, len(terms))
    ]
    is_unreduced = any(
        reduced[r][key].hash == local[r][key].hash
        for r in wrong
        for key in keys
        if local[r][key].norm
    )
    if not wrong or is_unreduced or backward is None:
        return None
    return Fault(
        step=point.step,
        ranks=list(point.by_rank),
        blame=wrong if len(wrong) < len(reduced) else [],
        message=f"After DDP's all-reduce, the gradients on {span_of_ranks(wrong)} are not the "
        "mean of the ranks' own.",
        sites=site(backward),
        remedy="Look for a hook that changes gradients during backward. If there is none, "
        "suspect the hardware.",
        severity=None if len(wrong) < len(reduced) else Severity.INFO,
    )
