"""Training goes on, and the trace stays right, whatever the disk and the program do."""

import hashlib
import json
import sys

import pytest

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.stored import tensor_files_of
from ranktrace._tracer.runtime.process.stacks import read_source
from tests.commands import TRACE, run, trace
from tests.stress.aftermath import state_of

TRAINING = """
import os, sys, torch
torch.manual_seed(0)
def train(before_step):
    model = torch.nn.Linear(4, 1)
    torch.nn.init.ones_(model.weight), torch.nn.init.zeros_(model.bias)
    for step in range(200):
        before_step(step)
        model.zero_grad()
        model(torch.ones(4)).square().sum().backward()
        for weight in model.parameters():
            weight.data -= weight.grad / 1000
    return model.weight.tolist()
def fill_disk(step):
    if step == 20:
        os.system("cat /dev/zero > disk/filler 2> /dev/null")
weights = train(fill_disk)
print(weights == train(id))
"""


@pytest.fixture
def facts(ran):
    return json.loads(ran("hardships").stdout)


@pytest.fixture
def opened(ran):
    return lambda name: open_run(ran("hardships").folder / name)


@pytest.fixture
def with_own_mounts(tmp_path):
    """Runs a shell script that may mount file systems, which no other process sees."""
    (tmp_path / "disk").mkdir()

    def shell(script):
        return run("unshare", "--map-root-user", "--mount", "sh", "-ec", script, cwd=tmp_path)

    if shell("mount -t tmpfs none disk").returncode:
        pytest.skip("this machine allows no private mounts")
    return shell


def test_a_file_size_limit_costs_one_warning_and_the_trace_says_where_it_ends(facts, opened):
    (warning,) = facts["file_size_limit"]["said"]
    assert warning.startswith("trace: recording has stopped, and training goes on")
    assert facts["file_size_limit"]["weights"] == facts["plain"]
    assert opened("file_size_limit").warnings == [
        "rank 0 was recorded only up to step 4: File too large"
    ]


def test_a_deleted_folder_costs_one_warning_and_stays_deleted(facts, ran):
    (warning,) = facts["deleted"]["said"]
    folder = ran("hardships").folder / "deleted"
    assert warning.endswith(f"and training goes on: {folder} was deleted or moved")
    assert (facts["deleted"]["weights"], folder.exists()) == (facts["plain"], False)


@pytest.mark.parametrize("name", ["forked", "threads"])
def test_workers_and_threads_disturb_nothing(facts, opened, name):
    assert facts[name] == {"weights": facts["plain"], "said": []}
    recording = opened(name)
    assert (recording.step_count, recording.status, recording.warnings) == (12, "complete", [])


def test_every_threads_calls_are_recorded(facts, opened):
    calls = opened("threads").rank(0).of_kind("forward")
    assert (len(calls), all(call.succeeded for call in calls)) == (3 * 100 + 12, True)


def test_a_child_of_multiprocessing_that_raises_has_crashed(opened):
    recording = opened("crashed_child")
    error = recording.rank(0).exception
    assert (recording.status, error.subject, error.step) == ("crashed", "ZeroDivisionError", 4)


def test_a_large_snapshot_is_of_its_moment_although_training_goes_on(facts, opened):
    assert (facts["waited"], len(set(facts["large"]))) == (True, 5)
    digests = {
        bundle.step: hashlib.sha256(bundle.load("weights/Linear/weight").tobytes()).hexdigest()
        for bundle in tensor_files_of(opened("large_snapshot").rank(0))
    }
    assert digests == {2: facts["large"][2], 4: facts["large"][4]}


def test_a_full_disk_leaves_a_run_that_reads_unchanged_and_read_only(with_own_mounts, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    done = with_own_mounts(f"""
        mount -t tmpfs -o size=2m none disk
        {TRACE} record -o disk/run --max-size 1GB train.py
        cp -r disk/run copy
        mount -o remount,ro disk
        {TRACE} show disk/run --format json > shown 2> /dev/null
        {TRACE} record -o disk/other -- {sys.executable} -c 'print("began")' || echo status $?
    """)
    assert done.stdout == "True\nstatus 2\n", done.stderr
    said = done.stderr.splitlines()
    assert said[0].startswith("trace: recording has stopped, and training goes on: [Errno 28]")
    assert said[1].startswith("trace: cannot compact disk/run: No space left on device. What")
    assert said[-1] == "trace: cannot write to disk/other: Read-only file system"
    shown = json.loads((tmp_path / "shown").read_text())
    warning = f"rank 0 was recorded only up to step {shown['steps']}: No space left on device"
    assert (shown["status"], shown["warnings"]) == ("complete", [warning])
    assert 19 <= shown["steps"] < 200
    before = state_of(tmp_path / "copy")
    assert open_run(tmp_path / "copy").step_count == shown["steps"]
    assert state_of(tmp_path / "copy") == before


def test_the_exit_status_is_the_commands_although_our_words_cannot_be_written(tmp_path):
    done = run("sh", "-c", "trace record -- sh -c 'exit 7' 2> /dev/full", cwd=tmp_path)
    assert done.returncode == 7


@pytest.mark.parametrize(
    ("start", "encoding", "newline"),
    [
        ("", "utf-8", "\r\n"),
        ("", "utf-8-sig", "\n"),
        ("# coding: latin-1", "latin-1", "\n"),
        ("", "latin-1", "\r\n"),
    ],
)
def test_source_is_kept_as_python_reads_it(tmp_path, start, encoding, newline):
    text = f"{start}\n\f\nx = 1  # größe\n"
    (tmp_path / "train.py").write_text(text, encoding, newline=newline)
    assert read_source(str(tmp_path / "train.py"))["text"] == text


def test_a_finding_shows_its_line_under_any_name_after_the_script_is_gone(tmp_path, cli):
    (folder := tmp_path / "мои опыты [1]").mkdir()
    lines = ["# coding: latin-1", "import torch", "torch.nn.Linear(2, 1)(torch.ones(3))  # größe"]
    (script := folder / "训练 a.py").write_text("\n".join(lines), "latin-1", newline="\r\n")
    assert trace("record", script.name, cwd=folder).returncode == 1
    script.unlink()
    (recording,) = folder.glob("traces/*-训练_a")
    assert f"训练 a.py:3 |  {lines[2]}" in cli("check", recording).out
