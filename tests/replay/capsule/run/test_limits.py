import multiprocessing
import signal
import time

import pytest

from ranktrace._replay.capsule.run import limits


def many_ops_that_each_earn_hours():
    deadline, end = limits.deadline_for(0), time.process_time() + 0.3
    while time.process_time() < end:
        limits.limit_time(30, 1 << 40, deadline)


@pytest.mark.parametrize(("trust", "ending"), [("0", -signal.SIGPROF), ("1", 0)])
def test_the_total_goes_by_the_files_size(monkeypatch, trust, ending):
    monkeypatch.setenv("RANKTRACE_TRUST", trust)
    monkeypatch.setattr(limits, "_SECONDS_IN_ALL", 0.05)
    child = multiprocessing.get_context("fork").Process(target=many_ops_that_each_earn_hours)
    child.start()
    child.join()
    assert child.exitcode == ending
