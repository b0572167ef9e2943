"""Which of a segment's rows can be trusted."""

import zlib

import numpy as np

from .datasets import File
from .schema import TABLES

_LARGEST_SEGMENT = 1 << 30  # bytes, which are read at once; ours have a sixteenth of that


def verified_rows(segment: File) -> tuple[dict[str, int], bool]:
    """The rows of the last commit whose checksums hold, and whether that is the last commit."""
    if (
        sum(each.dtype.itemsize * each.shape[0] for each in segment.datasets.values())
        > _LARGEST_SEGMENT
    ):
        raise segment.unreadable("it is too large for a segment")
    commits = segment.read("commits")
    commits = commits[commits["rows"].any(axis=1)]
    data = [
        segment.read(name, 0, int(commits["rows"][:, index].max(initial=0)))
        for index, name in enumerate(TABLES)
    ]

    def is_whole(commit: np.void) -> bool:
        return bool(zlib.crc32(commit.tobytes()[:-4]) == commit["crc"])

    def holds(commit: np.void) -> bool:
        return is_whole(commit) and all(
            rows <= len(table) and zlib.crc32(table[:rows].tobytes()) == crc
            for table, rows, crc in zip(data, commit["rows"], commit["crcs"], strict=True)
        )

    if len(commits) and not is_whole(commits[-1]):
        commits = commits[:-1]  # caught while it was being written
    good, bad = 0, len(commits)
    if bad and holds(commits[-1]):
        good = bad
    while bad - good > 1:  # checksums are cumulative, so damage fails every later commit too
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(commits[middle - 1]) else (good, middle)
    rows = commits[good - 1]["rows"].tolist() if good else [0] * len(TABLES)
    return dict(zip(TABLES, rows, strict=True)), good == len(commits)
