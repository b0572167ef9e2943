"""The collectives and the means of gradients whose results the ranks' summaries cannot clear."""

from collections.abc import Iterator, Sequence

import numpy as np

from ranktrace._analyzer.distributed.collectives import CollectiveSequence, MatchedCollective
from ranktrace._analyzer.distributed.replicas.sync_points import SyncPoint
from ranktrace._analyzer.trace.cache import cross_rank_summary
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.index.readings import comparable_readings
from ranktrace._analyzer.trace.index.sums import (
    NOTHING,
    TERM,
    Term,
    is_cleared,
    joint_hash,
    term_of,
    total,
)
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.vocabulary import Kind, Role

_AUDITED = ("broadcast", "all_reduce", "reduce_scatter", "all_gather")
_PLAIN_DDP = {"sync": True, "unknown": [], "frozen": [], "hook": None}


def suspect_collectives(run: Run, series: CollectiveSequence) -> Iterator[MatchedCollective]:
    """Of those that all members came to."""
    if any(number not in series.calls for number in series.members):
        return
    length = min(len(series.calls[number]) for number in series.members)
    known = [_exchanges(run.ranks[number]) for number in series.members]
    places = np.array(
        [
            _places(seqs, series.calls[number]["seq"][:length])
            for number, (seqs, _) in zip(series.members, known, strict=True)
        ]
    )
    for index in np.flatnonzero((places >= 0).any(axis=0)).tolist():
        if (signature := series.signature(index))[0] not in _AUDITED:
            continue
        if (at := places[:, index]).min() < 0:
            yield series[index]
            continue
        terms = _stacked([each[place] for (_, each), place in zip(known, at, strict=True)])
        if not _is_right(signature, terms[:, 0], terms[:, 1]):
            yield series[index]


def is_suspect_mean(run: Run, point: SyncPoint) -> bool:
    """For the applied gradients of all of a set of declared replicas."""
    terms = _stacked([_averagings(run.ranks[rank])[number] for rank, number in point.numbers])
    if not terms["count"].all():
        return False
    is_alike = (terms["names"] == terms["names"][0, 0]).all()
    return not (is_alike and is_cleared(terms[:, 1], terms[:, 0], len(terms)))


def averaging_backward(rank: Rank, update: Event) -> Event | None:
    """The one before an update, if DDP should have left the plain mean of all gradients in it."""
    step = rank.steps[update.step]
    call = step.last_before(update, Kind.DDP_FORWARD)
    return step.last_before(update, Kind.BACKWARD) if call and call.details == _PLAIN_DDP else None


def _is_right(signature: tuple[object, ...], sent: np.ndarray, received: np.ndarray) -> bool:
    name, root, operation, *_ = signature
    got = received[received["count"] > 0]
    if not len(got):
        return True
    if np.isnan(sent["norm"]).any() or np.isnan(got["norm"]).any():
        return False
    if name == "broadcast":
        source = dict[object, int](enumerate(sent["hashes"].tolist())).get(root)
        return set(got["hashes"].tolist()) == {source}
    if name == "all_gather" and not sent["is_placed"].all():
        return bool((got["hashes"] == joint_hash(sent["hashes"])).all())
    divisor = len(sent) if operation == "avg" else 1
    if name == "reduce_scatter":
        is_whole = len(got) == len(sent) and got["is_placed"].all()
        return bool(is_whole and is_cleared(total(got), sent, divisor))
    is_sum = name == "all_gather" or operation in ("sum", "avg")
    return not is_sum or is_cleared(got, sent, divisor)


@cross_rank_summary
def _exchanges(rank: Rank) -> tuple[np.ndarray, np.ndarray]:
    """The calls whose results the trace may hold, and what each sent and received."""
    calls = [
        call
        for call in rank.of_kind(Kind.COLLECTIVE)
        if call.readings_of(Role.RECEIVED) or call.subject == "broadcast"
    ]
    terms = (
        term_of(call.readings_of(role)) for call in calls for role in (Role.SENT, Role.RECEIVED)
    )
    return np.array([call.seq for call in calls], "i8"), np.fromiter(terms, TERM).reshape(-1, 2)


@cross_rank_summary
def _averagings(rank: Rank) -> np.ndarray:
    """For each sighting of applied gradients: the rank's own gradients, and their mean."""

    def terms() -> Iterator[Term]:
        for update, reading in comparable_readings(rank):
            if reading.role == Role.APPLIED_GRADIENT:
                backward = averaging_backward(rank, update)
                for role in (Role.LOCAL_GRADIENT, Role.GRADIENT):
                    yield (
                        term_of(backward.readings_of(role, reading.owner)) if backward else NOTHING
                    )

    return np.fromiter(terms(), TERM).reshape(-1, 2)


def _places(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """-1 for what is not among the known."""
    return np.where(np.isin(wanted, known), np.searchsorted(known, wanted), -1)


def _stacked(pairs: Sequence[np.ndarray]) -> np.ndarray:
    """NumPy is slow to join records."""
    return np.frombuffer(b"".join([pair.tobytes() for pair in pairs]), TERM).reshape(-1, 2)
