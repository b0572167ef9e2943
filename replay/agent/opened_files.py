"""Lists the files that the script and its workers open for reading.

`trace replay` then checks which of them are newer than the recording.
"""

import builtins
import contextlib
import fcntl
import functools
import glob
import io
import os
import sys
from typing import Any

from ranktrace._replay.mailbox import Mailbox

# A dataset of single images would otherwise give a list without end.
_MAX_FILES = 20_000
_SYSTEM_FOLDERS = (sys.prefix, sys.base_prefix, "/proc/", "/sys/", "/dev/", "/etc/")


class OpenedFiles:
    """Replaces the built-in `open` as it is made.

    An audit hook would be called for much else too, and would slow every step.
    """

    def __init__(self, mailbox: Mailbox) -> None:
        self._seen: set[str] = set()
        self._listing = str(mailbox.files_read)
        self._original_open = builtins.open
        functools.update_wrapper(self, builtins.open)
        vars(builtins)["open"] = vars(io)["open"] = self

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_read_only = "r" in str(mode) and "+" not in str(mode)
        if is_read_only and isinstance(file, str | os.PathLike):
            self._note(file)
        return self._original_open(file, mode, *args, **kwargs)

    def __reduce__(self) -> str:
        """Be pickled as the name `open`, as the original is."""
        return "open"

    def note_open_descriptors(self) -> None:
        """List the files that are open now, which finds those of native code such as HDF5."""
        for link in glob.glob("/proc/self/fd/*"):
            with contextlib.suppress(OSError):
                flags = fcntl.fcntl(int(os.path.basename(link)), fcntl.F_GETFL)
                if flags & os.O_ACCMODE == os.O_RDONLY:
                    self._note(os.path.realpath(link))

    def _note(self, file: Any) -> None:
        with contextlib.suppress(OSError):
            path = os.path.abspath(os.fsdecode(file))
            if path in self._seen or len(self._seen) >= _MAX_FILES:
                return
            if path.startswith(_SYSTEM_FOLDERS) or path.endswith((".py", ".pyc")):
                return
            self._seen.add(path)
            with self._original_open(self._listing, "ab") as listing:
                listing.write(os.fsencode(path) + b"\0")
