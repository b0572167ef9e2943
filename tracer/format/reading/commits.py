"""Decides which rows of a segment can be trusted, by the checksums in its table `commits`.

writing/segment.py is the other side. The process may still be writing while this reads.
"""

import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ranktrace._tracer.format.hdf5.datasets import Hdf5File
from ranktrace._tracer.format.schema import TABLES
from ranktrace._tracer.format.vocabulary import Kind, Phase

_LARGEST_SEGMENT = 1 << 30  # bytes, which are read at once; ours have a sixteenth of that
# The recorder commits the beginning of these calls before it lets them run.
_COMMITTED_AT_ONCE = (Kind.BATCH, Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP)
_CRC_BYTES = 4


class CommittedRows(NamedTuple):
    """The rows that a segment's last good commit covers."""

    counts: dict[str, int]  # by table
    are_all: bool  # False if later commits fail their checksums


def verified_rows(segment: Hdf5File) -> CommittedRows:
    """Find the last commit whose checksums hold."""
    size = sum(dataset.dtype.itemsize * dataset.shape[0] for dataset in segment.datasets.values())
    if size > _LARGEST_SEGMENT:
        raise segment.unreadable("it is too large for a segment")
    commits = _read_commits(segment)
    tables = []
    for number, name in enumerate(TABLES):
        most_rows = int(commits["rows"][:, number].max(initial=0))
        tables.append(segment.read(name, 0, most_rows))

    if len(commits) and not _is_intact(commits[-1]) and _was_being_written(segment, commits):
        commits = commits[:-1]
    good = _count_good_commits(commits, tables)
    counts = commits[good - 1]["rows"].tolist() if good else [0] * len(TABLES)
    return CommittedRows(dict(zip(TABLES, counts, strict=True)), are_all=good == len(commits))


def has_lost_commits(
    segment: Hdf5File, rows: Mapping[str, int], text: Callable[[int], str]
) -> bool:
    """Return whether more events follow the committed `rows` than a kill can leave behind.

    A kill leaves the rows of one commit at most. Those never hold both ends of a forward pass.
    `text` looks up a row of the table `texts`.
    """
    uncommitted = segment.read("events", rows["events"])
    first_seq = segment.origin[0] + rows["events"]
    ends = uncommitted[(uncommitted["phase"] == Phase.END) & (uncommitted["link"] >= first_seq)]
    if not any(text(kind) in _COMMITTED_AT_ONCE for kind in np.unique(ends["kind"]).tolist()):
        return False
    # A process that still runs may have committed them since. Its last commit may be half written.
    for commit in _read_commits(segment)[-2:]:
        if _is_intact(commit) and commit["rows"][0] > rows["events"]:
            return False
    return True


def _read_commits(segment: Hdf5File) -> np.ndarray:
    """Return the rows of `commits` that have been written. The others are zeros."""
    commits = segment.read("commits")
    return np.asarray(commits[commits["rows"].any(axis=1)])


def _count_good_commits(commits: np.ndarray, tables: list[np.ndarray]) -> int:
    """Search by halves: checksums are cumulative, so damage fails every later commit too."""
    if not len(commits) or _checksums_hold(commits[-1], tables):
        return len(commits)
    good = 0
    bad = len(commits)
    while bad - good > 1:
        middle = (good + bad) // 2
        if _checksums_hold(commits[middle - 1], tables):
            good = middle
        else:
            bad = middle
    return good


def _checksums_hold(commit: np.void, tables: list[np.ndarray]) -> bool:
    if not _is_intact(commit):
        return False
    for table, rows, crc in zip(tables, commit["rows"], commit["crcs"], strict=True):
        if rows > len(table) or zlib.crc32(table[:rows].tobytes()) != crc:
            return False
    return True


def _is_intact(commit: np.void) -> bool:
    """Return whether the commit's own row matches its checksum."""
    return bool(zlib.crc32(commit.tobytes()[:-_CRC_BYTES]) == commit["crc"])


def _was_being_written(segment: Hdf5File, commits: np.ndarray) -> bool:
    """Return whether the last commit is incomplete, and not damaged."""
    last = commits[-1].tobytes()
    if not last[-1]:  # a write that a kill has cut lacks its end
        return True
    read_again = _read_commits(segment)[: len(commits)][-1:]
    return bool(read_again.tobytes() != last)  # a write that was under way has gone on
