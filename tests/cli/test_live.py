"""Checking a job while it runs."""

import subprocess
import time

from ranktrace._analyzer.trace.opening import open_run
from tests.commands import PROGRAMS, TRACE, environment, trace

RECORD = ["record", "-o", "run", "-n", "2"]
TITLE = "error[ddp-wrapper-bypassed] step 0, ranks 0-1"


def test_follow_prints_a_finding_once_while_the_job_runs_and_ends_with_it(tmp_path):
    options = {"cwd": tmp_path, "env": environment(), "text": True}
    with subprocess.Popen([TRACE, *RECORD, PROGRAMS / "doomed.py"], **options) as job:
        try:
            while not list(tmp_path.glob("run/live/*/launch.json")):
                assert job.poll() is None
                time.sleep(0.1)
            command = [TRACE, "check", "--follow", "run"]
            follower = subprocess.Popen(command, stdout=subprocess.PIPE, **options)
            assert follower.stdout.readline() == f"{TITLE}\n"
            assert job.poll() is None
        finally:
            (tmp_path / "enough").touch()
        with follower:
            rest = follower.stdout.read()
    assert follower.returncode == 1
    assert TITLE not in rest
    assert "1 error in run (2 ranks" in rest


def test_stop_on_error_ends_the_job_and_lets_its_handlers_run(tmp_path):
    done = trace(*RECORD, "--stop-on", "error", PROGRAMS / "doomed.py", cwd=tmp_path)
    assert done.returncode == 1
    assert f"trace: stopping the job, as --stop-on asks:\n{TITLE}" in done.stderr
    assert done.stdout.count("saved a checkpoint") == 2
    run = open_run(tmp_path / "run")
    assert (run.status, run.step_count < 3000) == ("killed", True)
