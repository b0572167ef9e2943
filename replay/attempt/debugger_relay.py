"""Connects the user's terminal to `--pdb` in a rank, whose own standard streams go to a log.

`agent/debugger.py` is the other end of the two pipes.
"""

import os
import select
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ranktrace._replay.mailbox import Mailbox, MailTopic

_POLL_SECONDS = 0.1
_CHUNK_BYTES = 65536


@contextmanager
def debugger_relay(
    mailbox: Mailbox, rank: int | None, on_stop: Callable[[], None]
) -> Iterator[None]:
    """Relay on a thread while the block runs. `on_stop` is called when pdb first prints."""
    if rank is None:
        yield
        return
    from_debugger = _open_pipe(mailbox.path(MailTopic.TO_USER, rank))
    to_debugger = _open_pipe(mailbox.path(MailTopic.TO_DEBUGGER, rank))
    done = threading.Event()
    thread = threading.Thread(target=_relay, args=(from_debugger, to_debugger, done, on_stop))
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        os.close(from_debugger)
        os.close(to_debugger)


def _open_pipe(path: Path) -> int:
    os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR)  # for both, so that neither side waits for the other to open


def _relay(
    from_debugger: int, to_debugger: int, done: threading.Event, on_stop: Callable[[], None]
) -> None:
    """Copy pdb's output to stderr and, once it has stopped, standard input to pdb."""
    sources = [from_debugger]
    has_stopped = False
    while True:
        ready, _, _ = select.select(sources, [], [], _POLL_SECONDS)
        if from_debugger in ready:
            if not has_stopped:
                has_stopped = True
                on_stop()
                sources.append(sys.stdin.fileno())
            sys.stderr.buffer.write(os.read(from_debugger, _CHUNK_BYTES))
            sys.stderr.buffer.flush()
        elif done.is_set():
            return
        elif ready:
            typed = os.read(ready[0], _CHUNK_BYTES)
            if typed:
                os.write(to_debugger, typed)
            else:  # the end of the input
                os.write(to_debugger, b"\nquit\n")
                sources = [from_debugger]
