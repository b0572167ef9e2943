"""NCCL between two ranks that share the GPU, and autograd's real thread."""

import json
import sys

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run
from tests.commands import PROGRAMS, ROOT, despite_gloo_exit_race, python_on, run

# pytest collects these here too, with this folder's `device_type`.
from tests.replay.test_debugger_timeout import TestDebugger  # noqa: F401
from tests.tracer.test_device_thread import TestDeviceThread  # noqa: F401
from tests.tracer.test_nccl import TestLayouts, TestSums  # noqa: F401


@pytest.mark.parametrize(
    ("stuck", "words"),
    [("host", "was last seen"), ("device", "has queued it, but its device is stuck")],
)
def test_a_hang_names_the_call_and_the_absent_rank(forker, tmp_path, device_type, stuck, words):
    if stuck == "device" and device_type != "cuda":
        pytest.skip("gloo does not queue its calls")
    program = PROGRAMS / "nccl_hang.py"
    done = forker.run(program, device_type, stuck, cwd=tmp_path, ranks=2, record_into="run")
    assert done.returncode != 0
    (finding,) = check(open_run(tmp_path / "run")).findings
    assert (finding.rule, finding.step, finding.blame) == ("collective-hang", 3, [1]), done.stderr
    assert "waited in all_reduce" in finding.message
    assert words in finding.message
    line = finding.sites[0].location.line
    assert program.read_text().splitlines()[line - 1].endswith("# hangs")


@pytest.mark.parametrize("layout", ["fsdp2", "zero3", "ddp", "tensor_parallel"])
def test_a_step_replays_exactly_from_a_snapshot(tmp_path, device_type, layout):
    def trace(*words):
        command = [sys.executable, "-P", "-m", "ranktrace", *words]
        return run(*command, cwd=tmp_path, PYTHONPATH=str(ROOT))

    job = [*python_on(2), PROGRAMS / "nccl_jobs.py", device_type, layout]
    options = ["-o", "run", "--force", "--snapshot-every", 4]
    done = despite_gloo_exit_race(lambda: trace("record", *options, "--", *job))
    assert done.returncode == 0, done.stderr
    done = trace("replay", "run", "--step", 5, "--unprotected", "--format", "json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["exact"], result["from_step"], result["fallbacks"]) == (True, 4, []), result
