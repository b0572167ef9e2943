"""Notices files in a run's folder that belong to another run, or to another rank.

That happens when users copy or rename files. Comparing such ranks would give false findings, so
every command warns of it.
"""

import math
import shlex
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ranktrace._analyzer.trace.attempts import last_sign_of_life
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.words import span_of_ranks
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.vocabulary import Note

# By how many seconds two launches' times may miss each other, although they ran together.
_SLACK_ON_ONE_HOST = 1
_SLACK_BETWEEN_HOSTS = 600  # whose clocks may disagree
_MOST_RUNS_NAMED = 4  # in one warning


class _LaunchedRanks(NamedTuple):
    """The ranks of one launch, and later of all launches that ran together with that one."""

    launch: Launch
    ranks: list[Rank]


def mixed_run_warnings(ranks: Sequence[Rank]) -> Iterator[str]:
    """Yield a warning for each file under another rank's name, and one if runs are mixed."""
    for rank in ranks:
        recorded_number = (rank.file.note(Note.RANK) or {}).get("rank", rank.number)
        if recorded_number != rank.number:
            yield f"{rank.file.path} holds the trace of rank {recorded_number}"
    jobs = _group_into_jobs(ranks)
    if len(jobs) > 1:
        described = [_describe(job) for job in jobs[:_MOST_RUNS_NAMED]]
        if len(jobs) > _MOST_RUNS_NAMED:
            described.append(f"and {len(jobs) - _MOST_RUNS_NAMED} more")
        yield f"the files in this folder come from different runs: {'; '.join(described)}"


def _group_into_jobs(ranks: Sequence[Rank]) -> list[_LaunchedRanks]:
    nodes: dict[str, _LaunchedRanks] = {}
    for rank in ranks:
        if rank.launch:
            nodes.setdefault(rank.launch.id, _LaunchedRanks(rank.launch, [])).ranks.append(rank)
    jobs: list[_LaunchedRanks] = []
    for node in nodes.values():
        for job in jobs:
            if _ran_together(job, node):
                job.ranks.extend(node.ranks)
                break
        else:
            jobs.append(node)
    return jobs


def _ran_together(one: _LaunchedRanks, other: _LaunchedRanks) -> bool:
    if one.launch.job != other.launch.job:
        return False
    rank = one.ranks[0]
    other_rank = other.ranks[0]
    if not (rank.is_grouped and other_rank.is_grouped):
        return True
    # A job's id may be a guess, which the next run of the same command makes again.
    slack = _SLACK_ON_ONE_HOST if one.launch.host == other.launch.host else _SLACK_BETWEEN_HOSTS
    last_start = max(one.launch.started, other.launch.started)
    first_end = min(_end_time(rank), _end_time(other_rank))
    return last_start < first_end + slack and rank.world_size == other_rank.world_size


def _end_time(rank: Rank) -> float:
    """Return when a rank ended, or infinity if its trace does not show that."""
    tables = rank.file.tables
    if rank.is_running or tables.damage or not tables.length("events"):
        return math.inf
    return last_sign_of_life(rank.file)


def _describe(job: _LaunchedRanks) -> str:
    ranks = span_of_ranks(rank.number for rank in job.ranks)
    began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(job.launch.started))
    return f"{ranks} of `{shlex.join(job.launch.command)}` at {began}"
