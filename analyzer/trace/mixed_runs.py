"""Notices files in a run's folder that belong to another run, or to another rank."""

import shlex
import time
from collections.abc import Iterator, Sequence

from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.words import span_of_ranks
from ranktrace._tracer.format.run_folder import last_notes
from ranktrace._tracer.format.vocabulary import Note

_CLOCKS_AGREE_WITHIN = 600  # seconds, between hosts
_MOST_NAMED = 4


def mixed_run_warnings(ranks: Sequence[Rank]) -> Iterator[str]:
    """A warning for each kind of them."""
    for rank in ranks:
        if (own := (rank.file.note(Note.RANK) or {}).get("rank", rank.number)) != rank.number:
            yield f"{rank.file.path} holds the trace of rank {own}"
    by_launch: dict[str, list[Rank]] = {}
    for rank in ranks:
        if rank.launch:
            by_launch.setdefault(rank.launch.id, []).append(rank)
    jobs: list[list[Rank]] = []
    for node in by_launch.values():
        if job := next((job for job in jobs if _ran_together(job[0], node[0])), None):
            job += node
        else:
            jobs.append(node)
    if len(jobs) > 1:
        named = "; ".join(map(_described, jobs[:_MOST_NAMED]))
        more = f"; and {len(jobs) - _MOST_NAMED} more" if len(jobs) > _MOST_NAMED else ""
        yield f"the files in this folder come from different runs: {named}{more}"


def _ran_together(a: Rank, b: Rank) -> bool:
    """A job's id may be a guess, which the next run of the same command makes again."""
    assert a.launch is not None
    assert b.launch is not None
    if a.launch.job != b.launch.job:
        return False
    if not (a.is_grouped and b.is_grouped):
        return True
    slack = 1 if a.launch.host == b.launch.host else _CLOCKS_AGREE_WITHIN
    has_met = max(a.launch.started, b.launch.started) < min(_end(a), _end(b)) + slack
    return has_met and a.world_size == b.world_size


def _end(rank: Rank) -> float:
    """Without reading all its events."""
    tables = rank.file.tables
    if rank.is_running or tables.damage or not (count := tables.length("events")):
        return float("inf")
    last_event = float(tables.rows("events", count - 1, count)["time_ns"][0] / 1e9)
    return max(last_event, last_notes(rank.file)[Note.ALIVE] or 0)


def _described(job: list[Rank]) -> str:
    launch = job[0].launch
    assert launch is not None
    began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(launch.started))
    return (
        f"{span_of_ranks(rank.number for rank in job)} of `{shlex.join(launch.command)}` at {began}"
    )
