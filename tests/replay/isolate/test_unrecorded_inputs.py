"""Whatever a script takes from outside keeps a difference from being called corruption."""

import os
import socket
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from ranktrace._replay.attempt.process import CommandOutcome
from ranktrace._replay.attempt.runner import ReplayAttempt
from ranktrace._replay.isolate.unrecorded_inputs import unrecorded_inputs
from ranktrace._replay.mailbox import FOLDER_VARIABLE, Mailbox, WatchOptions
from ranktrace._replay.planning.plan import ReplayOptions, make_plan
from ranktrace._replay.planning.starts import estimate_start
from ranktrace._replay.result import ReplayMethod
from ranktrace._tracer.format.vocabulary import Phase
from tests.fabricate import healthy

START = """
import runpy, sys
from ranktrace._replay.agent import inputs
from ranktrace._tracer.launch import variables
inputs.install(variables.allowed)
runpy.run_path(sys.argv[1], run_name="__main__")
"""
IMPORTS = "import datetime, glob, logging, os, pathlib, random, socket, subprocess, sys, time, uuid"


@pytest.fixture
def unrecorded(make_run, tmp_path, monkeypatch):
    """Runs a line as an attempt would, after a made-up recording and then `meanwhile`."""
    project, mail = tmp_path / "project", tmp_path / "attempts/attempt/mail"
    (project / "data").mkdir(parents=True)
    (project / "other").mkdir()
    mail.mkdir(parents=True)
    for name in ("data/a.txt", "other/a.txt", "other/settings.py"):
        (project / name).write_text("1")
    (project / "link").symlink_to("data")
    monkeypatch.setattr(
        "ranktrace._replay.isolate.unrecorded_inputs.hosts_of", lambda _run: [socket.gethostname()]
    )

    def find(line, meanwhile="true", program=healthy, **launched):
        (project / "train.py").write_text(f"{IMPORTS}\n{line}\n")
        started = time.time()
        time.sleep(0.02)  # a file's times come from a coarser clock
        run = make_run(program, cwd=str(project), started=started, **launched)
        subprocess.run(meanwhile, shell=True, cwd=project, check=True)
        command = [sys.executable, "-B", "-c", START, project / "train.py"]
        env = {FOLDER_VARIABLE: str(mail)}
        subprocess.run(command, cwd=project, env=env, stdin=subprocess.DEVNULL, check=True)
        plan = make_plan(run, 1, None, ReplayOptions())
        outcome = CommandOutcome((), None, [], 0)
        attempt = ReplayAttempt(
            plan,
            estimate_start(plan, ReplayMethod.RERUN, {}),
            WatchOptions(),
            outcome,
            run,
            Mailbox(mail),
        )
        find.attempt = attempt
        return [each for each in unrecorded_inputs(attempt) if "<string>" not in each]

    return find


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("os.getenv('SMOOTHING')", "the environment variable SMOOTHING"),
        ("'FAST' in os.environ", "the environment variable FAST"),
        ("[name for name in os.environ]", "the whole environment"),
        ("time.time()", "the clock"),
        ("datetime.date.today()", "the clock"),
        ("os.getpid()", "a process id"),
        ("socket.gethostname()", "the host name"),
        ("os.cpu_count()", "the machine's resources"),
        ("random.SystemRandom().random()", "the system's randomness"),
        ("sys.stdin.read()", "standard input"),
        ("subprocess.run(['/bin/true'])", "another program"),
        ("open('/proc/loadavg').read()", "the file /proc/loadavg"),
        ("try: import local\nexcept ImportError: pass", "a module that is missing now: local"),
    ],
)
def test_an_input_is_named_with_its_line(unrecorded, line, name):
    assert f"{name} (train.py:2)" in unrecorded(line)


@pytest.mark.parametrize(
    ("line", "meanwhile", "file"),
    [
        ("open('data/a.txt')", "cp -p other/a.txt data", "data/a.txt"),
        ("open('data/a.txt')", "mv data old; mv other data", "data/a.txt"),
        ("open('link/a.txt')", "ln -sfn other link", "link/a.txt"),
        ("pathlib.Path('data/a.txt').exists()", "rm data/a.txt", "data/a.txt"),
        ("os.path.isfile('data/stop')", "touch data/stop; rm data/stop", "data/stop"),
        ("glob.glob('data/*')", "touch data/b.txt", "data"),
        (
            "sys.path.append('other'); import settings",
            "echo 2 > other/settings.py",
            "other/settings.py",
        ),
    ],
)
def test_a_file_is_named_however_it_was_changed(unrecorded, line, meanwhile, file):
    assert [each.split(" (")[0] for each in unrecorded(line, meanwhile)] == [f"the file {file}"]


def test_recorded_and_unchanged_inputs_are_no_doubt(unrecorded):
    line = (
        "os.getenv('RANK'); open('link/a.txt').read(); os.path.exists('data/b.txt'); "
        "logging.warning('with a time and a pid'); open('log.txt', 'w').write('out')"
    )
    assert unrecorded(line) == []


def test_a_withheld_secret_and_a_blocked_connection_are_named(unrecorded):
    secret = "a secret that the trace does not hold"
    assert "REDACTED_TOKEN" not in os.environ
    assert unrecorded("", command=["train", "--token", "REDACTED_TOKEN"]) == [secret]
    outcome = replace(unrecorded.attempt.outcome, blocked=["a connection to ::1 port 80"])
    found = unrecorded_inputs(replace(unrecorded.attempt, outcome=outcome))
    assert "the answer to a connection to ::1 port 80" in found


@pytest.mark.parametrize(
    ("outcome", "is_named"), [({"unread": []}, False), ({"unread": ["Graph"]}, True), ({}, True)]
)
def test_a_batch_that_is_not_known_to_be_read_whole_is_named(unrecorded, outcome, is_named):
    def program(rank):
        batch = rank.begin("batch", "loader0")
        rank.event("batch", phase=Phase.END, link=batch.seq, **outcome)
        healthy(rank)

    assert any("did not read" in each for each in unrecorded("", program=program)) == is_named
