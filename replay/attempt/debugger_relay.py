"""Connects the user's terminal to the debugger in a rank, whose own streams go to a log."""

import os
import select
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ranktrace._replay.mailbox import TO_DEBUGGER, TO_USER, Mailbox

_POLL_SECONDS = 0.1


@contextmanager
def debugger_relayed(
    mailbox: Mailbox, rank: int | None, on_stop: Callable[[], None]
) -> Iterator[None]:
    if rank is None:
        yield
        return
    pipes = [mailbox.path(name, rank) for name in (TO_USER, TO_DEBUGGER)]
    for pipe in pipes:
        os.mkfifo(pipe, 0o600)
    # Opened for both, so that neither side waits for the other.
    answers, commands = (os.open(pipe, os.O_RDWR) for pipe in pipes)
    done = threading.Event()
    relay = threading.Thread(target=_relay, args=(answers, commands, done, on_stop))
    relay.start()
    try:
        yield
    finally:
        done.set()
        relay.join()
        os.close(answers)
        os.close(commands)


def _relay(answers: int, commands: int, done: threading.Event, on_stop: Callable[[], None]) -> None:
    sources, has_stopped = [answers], False
    while (ready := select.select(sources, [], [], _POLL_SECONDS)[0]) or not done.is_set():
        if answers in ready:
            if not has_stopped:
                has_stopped = True
                on_stop()
                sources.append(sys.stdin.fileno())
            sys.stderr.buffer.write(os.read(answers, 65536))
            sys.stderr.buffer.flush()
        elif ready and done.is_set():
            return
        elif ready:
            typed = os.read(ready[0], 65536)
            os.write(commands, typed or b"\nquit\n")
            sources = sources if typed else [answers]
