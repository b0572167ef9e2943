"""The tests of a failing or capturing GPU, on a stand-in and in forked processes."""

from types import SimpleNamespace

import pytest

from ranktrace._analyzer.trace.opening import open_run
from tests.commands import PROGRAMS
from tests.gpu import test_device_faults as on_a_gpu


@pytest.fixture
def record(forker, tmp_path):
    def record(scenario, level="step"):
        done = forker.run(PROGRAMS / "device_faults.py", "cpu", scenario, level, cwd=tmp_path)
        recorded = open_run(tmp_path / "run")
        return SimpleNamespace(done=done, run=recorded, rank=recorded.rank(0))

    return record


test_an_assert = on_a_gpu.test_a_device_side_assert_keeps_the_failing_step_and_the_traceback
test_an_abort = on_a_gpu.test_an_abort_keeps_what_arrived_after_the_last_probe
test_a_stuck_stream = on_a_gpu.test_an_abort_keeps_what_arrived_behind_a_stream_that_is_stuck
test_a_capture = on_a_gpu.test_a_probe_on_another_thread_reads_during_a_capture
test_a_collectives_buffer = on_a_gpu.test_a_compiled_collectives_buffer_is_not_kept_alive
