"""`ranktrace.record()` and the annotations that a training script can make."""

import json
import sys

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run
from tests.commands import run, trace


@pytest.fixture
def done(ran):
    return ran("annotated", ranks=2, by_torchrun=True)


def test_outside_a_recording_the_calls_do_nothing(done, tmp_path):
    assert json.loads(done.stdout)["idle"]
    program = "import ranktrace, sys; ranktrace.log('x', 1); print('torch' in sys.modules)"
    assert run(sys.executable, "-c", program, cwd=tmp_path).stdout == "False\n"


def test_a_pause_keeps_the_calls_and_reads_no_tensor(done):
    recording = open_run(done.folder / "paused")
    assert (recording.step_count, recording.warnings, check(recording).alarms) == (3, [], [])
    read = [any(event.readings for event in step.events) for step in recording.rank(0).steps[:3]]
    assert read == [True, False, True]


def test_a_recording_inside_another_is_that_one(done):
    assert json.loads(done.stdout)["inner"] == "paused"
    assert not (done.folder / "inner").exists()


def test_marks_decide_the_steps_and_logged_values_are_kept(done):
    rank = open_run(done.folder / "marked").rank(1)
    assert [len(step.updates) for step in rank.steps] == [2, 2, 0]
    logged = [
        t.value for event in rank.steps[0].of_kind("log") for t in event.tensors("logged").values()
    ]
    assert (len(logged), logged[-1]) == (3, 0.25)


def test_objects_older_than_the_recording_are_known(done):
    rules = [finding.rule for finding in check(open_run(done.folder / "bypassed")).alarms]
    assert rules == ["ddp-wrapper-bypassed"]


def test_declared_replicas_are_held_to_it(done):
    (finding,) = check(open_run(done.folder / "declared")).alarms
    assert (finding.rule, finding.tensors) == ("replicas-diverged", ["bias"])


def test_mistakes_are_value_errors(done):
    unnamed, unknown = json.loads(done.stdout)["errors"]
    assert "name the output folder" in unnamed
    assert "cannot keep 'everything'" in unknown


def test_replay_refuses_what_it_could_not_repeat(done):
    refused = trace("replay", "marked", "--step", 0, cwd=done.folder)
    assert refused.returncode == 2
    assert "only `trace record` allows replay" in refused.stderr


def test_a_folder_is_trusted_only_while_it_is_recorded_into(tmp_path):
    """Files that this process has not written are opened with every guard against crafted ones."""
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/notes.txt").touch()
    program = """
import contextlib, ranktrace, torch
from ranktrace._tracer.format.hdf5.metadata_process import is_own_file
with contextlib.suppress(ValueError), ranktrace.record("shared"):
    print("it was not refused")
with ranktrace.record("run"):
    torch.nn.Linear(1, 1)(torch.ones(1))
    print(is_own_file("run/rank0.h5"))
print(is_own_file("run/rank0.h5"), is_own_file("shared/rank0.h5"))
"""
    done = run(sys.executable, "-c", program, cwd=tmp_path)
    assert done.stdout == "True\nFalse False\n", done.stderr
