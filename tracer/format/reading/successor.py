"""Finds the finished file that a folder of segments has become. Its rows keep their numbers."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from ranktrace._tracer.format.errors import Unreadable
from ranktrace._tracer.format.filesystem.globbing import sorted_glob
from ranktrace._tracer.format.hdf5.datasets import Hdf5File
from ranktrace._tracer.format.schema import TABLES

# The heap begins with the note that has the process's host, pid and time.
IDENTIFYING_BYTES = 4096


class Successor(NamedTuple):
    """How to recognise that file."""

    run: Path
    names: str  # a glob
    heap_start: bytes

    def find(self) -> Hdf5File | None:
        for path in sorted_glob(self.run, self.names):
            with contextlib.suppress(Unreadable):
                file = Hdf5File(path, TABLES)
                if file.read("heap", 0, len(self.heap_start)).tobytes() == self.heap_start:
                    return file
        return None
