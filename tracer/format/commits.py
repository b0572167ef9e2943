"""Which of a segment's rows can be trusted."""

import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from .schema import TABLES

if TYPE_CHECKING:
    import h5py


def verified_rows(table_named: Callable[[str], "h5py.Dataset"]) -> tuple[dict[str, int], bool]:
    """The rows of the last commit whose checksums hold, and whether that is the last commit."""
    commits = table_named("commits")[:]
    commits = commits[commits["rows"].any(axis=1)]
    data = [
        table_named(name)[: commits["rows"][:, index].max(initial=0)]
        for index, name in enumerate(TABLES)
    ]

    def is_whole(commit: np.void) -> bool:
        return bool(zlib.crc32(commit.tobytes()[:-4]) == commit["crc"])

    def holds(commit: np.void) -> bool:
        return is_whole(commit) and all(
            zlib.crc32(table[:rows].tobytes()) == crc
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
