"""Lists the files that the script and its workers open to read, to tell which have changed."""

import builtins
import contextlib
import fcntl
import functools
import glob
import io
import os
import sys
from typing import Any

from ranktrace._replay.mailbox import READS, Mailbox

_MOST_FILES = 20_000
_NO_DATA = (sys.prefix, sys.base_prefix, "/proc/", "/sys/", "/dev/", "/etc/")


class Reads:
    """Stands in for `open`. An audit hook would be called for much else, and slow every step."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._seen: set[str] = set()
        self._listing = str(mailbox.folder / READS)
        self._open = builtins.open
        functools.update_wrapper(self, builtins.open)
        vars(builtins)["open"] = vars(io)["open"] = self

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, str | os.PathLike) and "r" in str(mode) and "+" not in str(mode):
            self._note(file)
        return self._open(file, mode, *args, **kwargs)

    def __reduce__(self) -> str:
        return "open"

    def note_open_files(self) -> None:
        """Those of native code, such as HDF5's."""
        for descriptor in glob.glob("/proc/self/fd/*"):
            with contextlib.suppress(OSError):
                flags = fcntl.fcntl(int(os.path.basename(descriptor)), fcntl.F_GETFL)
                if flags & os.O_ACCMODE == os.O_RDONLY:
                    self._note(os.path.realpath(descriptor))

    def _note(self, file: Any) -> None:
        with contextlib.suppress(OSError):
            path = os.path.abspath(os.fsdecode(file))
            is_new = path not in self._seen and len(self._seen) < _MOST_FILES
            if is_new and not path.startswith(_NO_DATA) and not path.endswith((".py", ".pyc")):
                self._seen.add(path)
                with self._open(self._listing, "ab") as listing:
                    listing.write(os.fsencode(path) + b"\0")
