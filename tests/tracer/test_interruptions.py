"""Signals, a folder that stalls, a size limit, and crashes before and after training."""

import json

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.stored import stored_steps
from tests.commands import trace

SET_UP = """
import torch
optimizer = torch.optim.SGD(torch.nn.Linear(4, 1).parameters())
raise ValueError("no such dataset")
"""
SHUTDOWN = """
import warnings, torch
class Video:
    def __del__(self):
        warnings.warn("the last video was not saved")
def main():
    video = Video()
    torch.nn.Linear(4, 1)(torch.ones(4))
    raise RuntimeError("evaluation failed")
main()
"""
EXITING = """
import signal, sys, torch, ranktrace
recording = ranktrace.record("run")
recording.__enter__()
torch.nn.Linear(4, 1)(torch.ones(4))
recorder = sys.modules["ranktrace._tracer.runtime.attach"].the_recorder()
recorder.hooks.on_exit.append(lambda: (signal.raise_signal(signal.SIGTERM), print("signalled")))
"""
LIMITED = """
import pathlib, time, torch, ranktrace
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
with ranktrace.record("run", max_size="1MB"):
    while not list(pathlib.Path("run").glob("live/*/*/stopped-*")):
        for _ in range(10):
            ranktrace.log(torch.rand(400).numpy().tobytes().hex(), 0)  # a name that stays
            optimizer.step()
        time.sleep(0.05)
"""
IDLE = """
import torch, ranktrace
model = torch.nn.Sequential(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for name, options in {"a": {"steps": "100:110"}, "b": {"match": "0,encoder"}}.items():
    with ranktrace.record(name, level="module", **options):
        for _ in range(2):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
"""


@pytest.fixture
def forked(forker, tmp_path):
    def run(text):
        (tmp_path / "train.py").write_text(text)
        return forker.run(tmp_path / "train.py", cwd=tmp_path)

    return run


def test_a_handlers_exception_reaches_the_script_from_anywhere_in_the_recorder(ran):
    done = ran("interruptions")
    kinds = ("RuntimeError", "TimeoutError", "ValueError", "AttributeError", "KeyError")
    assert json.loads(done.stdout) == {"sees its own": True, "arrived": dict.fromkeys(kinds, 12)}
    assert "trace:" not in done.stderr
    assert open_run(done.folder / "run").rank(0).of_kind("gap") == []


def test_a_signal_while_a_rank_writes_its_end_does_not_change_its_status(forked):
    done = forked(EXITING)
    assert (done.returncode, done.stdout) == (0, "signalled\n")


def stalled(ran, case):
    done = ran("stalls", case)
    assert json.loads(done.stdout) == {"trained during the stall": True}
    return open_run(done.folder / "run"), done.stderr


def test_a_stall_that_passes_loses_nothing(ran):
    run, said = stalled(ran, "passes")
    assert (run.step_count, run.status, run.warnings) == (20, "complete", [])
    assert set(range(20)) <= set(stored_steps(run.rank(0)).kept)
    assert said.count("the run's folder stalled") == 1


def test_an_end_during_a_stall_is_stated(ran):
    run, _ = stalled(ran, "killed")
    assert "rank 0 was recorded only up to step 5: the run's folder stalled" in run.warnings


def test_a_stall_that_would_fill_the_memory_ends_the_trace(ran):
    run, _ = stalled(ran, "overflows")
    assert 5 <= run.step_count < 20
    assert run.rank(0).why_recording_stopped == "the run's folder stalled for too long"


def test_whole_tensors_that_a_stall_cost_are_gaps(ran):
    run, _ = stalled(ran, "tensors")
    lost = set(range(20)) - set(stored_steps(run.rank(0)).kept)
    causes = {gap.details["cause"] for gap in run.rank(0).of_kind("gap")}
    assert (run.step_count, bool(lost)) == (20, True)
    for step in lost:
        assert (
            f"the run's folder stalled, so whole tensors of step {step} were not stored" in causes
        )


def test_recording_stops_at_a_size_limit_that_the_calls_alone_pass(forked, tmp_path):
    done = forked(LIMITED)
    assert done.returncode == 0, done.stderr
    rank = open_run(tmp_path / "run").rank(0)
    assert rank.why_recording_stopped == "the run has reached --max-size"
    assert "recording has stopped, and training goes on" in done.stderr
    assert sum(path.stat().st_size for path in (tmp_path / "run").rglob("*.h5")) < 10**6


def test_steps_and_patterns_that_choose_nothing_are_named(forked):
    said = forked(IDLE).stderr.splitlines()
    assert [line for line in said if line.startswith("trace:")] == [
        "trace: --steps chose nothing: the run ended after 2 steps",
        "trace: --match 'encoder' fits no module that rank 0 called in those steps "
        "(some that it did: 0)",
    ]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.matrix)])
def test_a_crash_during_set_up_leaves_its_exception_and_line(tmp_path, ranks):
    (tmp_path / "train.py").write_text(SET_UP)
    launcher = ["-n", ranks] if ranks > 1 else []
    assert trace("record", "-o", "run", *launcher, "train.py", cwd=tmp_path).returncode == 1
    run = open_run(tmp_path / "run")
    (finding,) = check(run).findings
    assert (run.status, run.attempts, finding.rule) == ("crashed", [0], "rank-crashed")
    assert "ValueError: no such dataset" in finding.message
    assert finding.sites[0][0].line == 4


@pytest.mark.matrix
def test_a_warning_while_python_shuts_down_leaves_the_trace_whole(tmp_path):
    (tmp_path / "train.py").write_text(SHUTDOWN)
    done = trace("record", "-o", "run", "train.py", cwd=tmp_path)
    assert "UserWarning: the last video was not saved" in done.stderr
    assert "recording has stopped" not in done.stderr
    assert open_run(tmp_path / "run").warnings == []
