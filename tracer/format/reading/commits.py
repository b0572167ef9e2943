"""Which of a segment's rows can be trusted, and whether commits were lost."""

import zlib
from collections.abc import Callable, Mapping

import numpy as np

from ranktrace._tracer.format.hdf5.datasets import Hdf5File
from ranktrace._tracer.format.schema import TABLES
from ranktrace._tracer.format.vocabulary import Kind, Phase

_LARGEST_SEGMENT = 1 << 30  # bytes, which are read at once; ours have a sixteenth of that
# The recorder commits the beginning of these calls before it lets them run.
_COMMITTED_AT_ONCE = (Kind.BATCH, Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP)


def verified_rows(segment: Hdf5File) -> tuple[dict[str, int], bool]:
    """The rows of the last commit whose checksums hold, and whether that is the last commit."""
    if (
        sum(each.dtype.itemsize * each.shape[0] for each in segment.datasets.values())
        > _LARGEST_SEGMENT
    ):
        raise segment.unreadable("it is too large for a segment")
    commits = _commits(segment)
    data = [
        segment.read(name, 0, int(commits["rows"][:, index].max(initial=0)))
        for index, name in enumerate(TABLES)
    ]

    def holds(commit: np.void) -> bool:
        return _is_whole(commit) and all(
            rows <= len(table) and zlib.crc32(table[:rows].tobytes()) == crc
            for table, rows, crc in zip(data, commit["rows"], commit["crcs"], strict=True)
        )

    if len(commits) and not _is_whole(commits[-1]) and _was_being_written(segment, commits):
        commits = commits[:-1]
    good, bad = 0, len(commits)
    if bad and holds(commits[-1]):
        good = bad
    while bad - good > 1:  # checksums are cumulative, so damage fails every later commit too
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(commits[middle - 1]) else (good, middle)
    rows = commits[good - 1]["rows"].tolist() if good else [0] * len(TABLES)
    return dict(zip(TABLES, rows, strict=True)), good == len(commits)


def has_lost_commits(
    segment: Hdf5File, rows: Mapping[str, int], text: Callable[[int], str]
) -> bool:
    """Whether more events follow the committed `rows` than a kill can leave behind.

    A kill leaves the rows of one commit at most. Those never hold both ends of a forward pass.
    """
    events = segment.read("events", rows["events"])
    first = segment.origin[0] + rows["events"]
    ends = events[(events["phase"] == Phase.END) & (events["link"] >= first)]
    if not any(text(kind) in _COMMITTED_AT_ONCE for kind in np.unique(ends["kind"]).tolist()):
        return False
    # A process that still runs has committed them since.
    for commit in _commits(segment)[-2:]:
        if _is_whole(commit) and commit["rows"][0] > rows["events"]:
            return False
    return True


def _commits(segment: Hdf5File) -> np.ndarray:
    commits = segment.read("commits")
    return np.asarray(commits[commits["rows"].any(axis=1)])


def _is_whole(commit: np.void) -> bool:
    return bool(zlib.crc32(commit.tobytes()[:-4]) == commit["crc"])


def _was_being_written(segment: Hdf5File, commits: np.ndarray) -> bool:
    """Of the last commit. A write that a kill has cut lacks its end, and one that goes on ends."""
    last = commits[-1].tobytes()
    return not last[-1] or _commits(segment)[: len(commits)][-1:].tobytes() != last
