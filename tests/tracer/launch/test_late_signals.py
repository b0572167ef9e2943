"""`trace record` keeps the command's exit status, whatever happens while it finishes."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.vocabulary import Note
from ranktrace._tracer.launch.background import in_background
from ranktrace._tracer.launch.supervisor import launch_folder
from tests.commands import TRACE, environment
from tests.fabricate import FabricatedRank
from tests.tracer.launch.test_finishing import claim

# Its child looks like a rank that lingers, and so holds up the finishing until stdin is closed.
LINGERING = """
import fcntl, os, sys
os.mkdir(folder := os.environ["PYTHON_RANKTRACE_FOLDER"] + "/rank")
fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
if os.fork() == 0:
    sys.stdin.read()
os._exit(7)
"""


def has_ended(run):
    launches = [Launch.load(folder) for folder in run.glob("live/*")]
    return any(launch and launch.exit_status is not None for launch in launches)


@pytest.mark.parametrize(
    "signals", [[signal.SIGUSR1], [signal.SIGTERM], [signal.SIGINT, signal.SIGHUP]], ids=str
)
def test_a_signal_while_finishing(tmp_path, signals):
    command = [TRACE, "record", "-o", "run", "--", sys.executable, "-c", LINGERING]
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment(), stdin=subprocess.PIPE
    ) as record:
        while not has_ended(tmp_path / "run"):
            assert record.poll() is None
            time.sleep(0.01)
        for number in signals:
            record.send_signal(number)
    assert record.returncode == 7


def test_finishing_gives_up_on_a_stalled_folder_and_later_marks_who_ended_in_it(
    tmp_path, monkeypatch
):
    recording = claim(tmp_path / "run")
    rank = FabricatedRank(recording.folder / "node-0", 0, 1)
    identity = {"rank": 0, "world_size": 1, "from_process_group": True, "restarts": 0}
    rank.writer.add_note(Note.RANK, identity)
    rank.writer.add_note(Note.PROCESS, {"started": 0})
    rank.forward(0)
    rank.writer.commit()
    rank.writer.close()
    answers = threading.Event()
    monkeypatch.setattr(os, "utime", lambda *_: answers.wait())
    monkeypatch.setattr(launch_folder, "_STALL_SECONDS", 0.01)
    finishing = in_background(lambda: recording.finish(0))
    assert not recording.wait_for(finishing, patience=0.5)
    answers.set()
    finishing.result()
    assert open_run(recording.run).rank(0).why_recording_stopped == "the run's folder stalled"
