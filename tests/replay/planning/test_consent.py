"""What a trace would run is asked about, unless this user is known to have recorded it."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

import ranktrace
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._replay.planning import consent
from ranktrace._replay.planning.plan import ReplayOptions, make_plan
from ranktrace._tracer.format.maintenance.compact import compact
from tests.commands import environment
from tests.fabricate import healthy
from tests.replay.test_nodes import refusing


@pytest.fixture
def own_run(make_run, tmp_path, monkeypatch):
    """Its command only prints, and both of its source files have changed since."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr("tests.fabricate.SCRIPT", str(tmp_path / "train.py"))

    def program(rank):
        for name in ("train.py", "config.yaml"):
            (tmp_path / name).write_text("today\n")
            rank.writer.add_note(f"source:{tmp_path / name}", {"text": "then\n", "sha256": "old"})
        healthy(rank)

    run = make_run(program, cwd=str(tmp_path), command=["/bin/sh", "-c", "echo it has run"])
    consent.remember_launch(run.launches[0])
    consent.remember_ranks(run, run.launches[0])
    return run


def with_source(run, file, text):
    notes = {f"source:{file}": {"text": text, "sha256": "old"}}
    compact(run.rank(0).file.tables, run.path / "rank0.h5", notes)
    return open_run(run.path)


def edited(run):
    return replace(make_plan(run, 1, None, ReplayOptions()), is_as_recorded=True)


def test_the_source_that_one_recorded_needs_no_question(own_run):
    plan = edited(own_run)
    assert len(plan.changed_sources) == 2
    assert consent.is_own_recording(plan)


@pytest.mark.parametrize("name", ["train.py", "config.yaml", "added.py"])
def test_other_stored_text_is_shown_and_not_run_unasked(own_run, tmp_path, cli, name):
    run = with_source(own_run, tmp_path / name, "then\nsomething else\n")
    assert consent.unknown_sources(edited(run)) == [str(tmp_path / name)]
    assert consent.is_own_recording(
        make_plan(run, 1, None, ReplayOptions())
    )  # which runs today's files

    done = cli("replay", run.path, "--step", 1, "--edited")

    assert done.status == 2
    assert "2 | something else" in done.err
    assert "add --yes" in done.err
    with pytest.raises(ranktrace.TraceError, match=f"holds a copy of {name}"):
        ranktrace.replay(run.path, step=1, edited=True)


def test_a_run_whose_source_was_never_remembered_asks_only_for_an_edit(own_run, tmp_path):
    for mark in (tmp_path / "state/ranktrace/recorded").iterdir():
        mark.write_text("")
    assert consent.is_own_recording(make_plan(own_run, 1, None, ReplayOptions()))
    assert not consent.is_own_recording(edited(own_run))


@pytest.mark.parametrize(("options", "runs"), [([], False), (["--yes"], True)])
def test_a_sandbox_that_cannot_block_connections_asks_first(own_run, options, runs):
    command = [sys.executable, *refusing("seccomp"), "-m", "ranktrace", "replay", own_run.path]
    done = subprocess.run(
        [*command, "--step", "1", *options],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=environment(XDG_STATE_HOME=os.environ["XDG_STATE_HOME"]),
    )
    assert "On this machine the script can" in done.stderr
    assert ("it has run" in done.stderr) == runs
    assert ("add --yes" in done.stderr) != runs
