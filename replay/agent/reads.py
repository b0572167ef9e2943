"""Lists the files that the script and its workers open to read, to tell which have changed."""

import contextlib
import os
import sys
from typing import Any

from ..orders import READS, Mailbox

_MOST_FILES = 20_000
_NO_DATA = (sys.prefix, sys.base_prefix, "/proc/", "/sys/", "/dev/", "/etc/")


def list_reads(mailbox: Mailbox) -> None:
    seen: set[str] = set()
    listing = os.open(mailbox.folder / READS, os.O_WRONLY | os.O_APPEND)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or len(seen) >= _MOST_FILES:
            return
        file, _, flags = arguments
        if isinstance(file, str | os.PathLike) and not flags & (os.O_WRONLY | os.O_CREAT):
            with contextlib.suppress(OSError):
                path = os.path.abspath(os.fsdecode(file))
                if path not in seen and not path.startswith(_NO_DATA) and ".py" not in path[-4:]:
                    seen.add(path)
                    os.write(listing, os.fsencode(path) + b"\0")

    sys.addaudithook(audit)
