"""What the tests give to workers, which import it by name."""

import os
import time

from ranktrace._tracer.format.errors import TraceError


def pid_after(seconds):
    time.sleep(seconds)
    return seconds, os.getpid()


def refuse_two(number):
    if number == 2:
        raise TraceError("two is damaged")
    return number


def compute_for(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        sum(range(10_000))


def sign_in_and_wait(folder):
    (folder / str(os.getpid())).touch()
    time.sleep(600)
