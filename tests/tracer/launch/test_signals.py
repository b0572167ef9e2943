"""However a signal is sent, the script gets it once, and no process is left behind."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.commands import TRACE, environment

# Python's handlers merge signals that come close together. The wake-up pipe counts them.
COUNTING = """
import os, signal, time
reading, writing = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(writing)
stop = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: (os.write(1, b"got it\\n"), stop.append(number)))
os.write(1, b"ready\\n")
while not {signal.SIGINT, signal.SIGTERM} & set(stop):
    time.sleep(0.01)
time.sleep(0.7)
os.write(1, f"{list(os.read(reading, 100))}\\n".encode())
"""


def to_process(record, number):
    record.send_signal(number)


def to_group(record, number):
    os.killpg(record.pid, number)


def to_each(record, number):
    """As Slurm and systemd do."""
    for process in [record, *psutil.Process(record.pid).children()]:
        process.send_signal(number)


@contextlib.contextmanager
def counting(folder, ranks=1):
    (folder / "train.py").write_text(COUNTING)
    command = [TRACE, "record", *(["-n", str(ranks)] if ranks > 1 else []), "train.py"]
    options = {"cwd": folder, "env": environment(), "text": True, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **options) as record:
        assert [record.stdout.readline() for _ in range(ranks)] == ["ready\n"] * ranks
        family = psutil.Process(record.pid).children(recursive=True)
        try:
            yield record
            record.wait(60)
            assert [each for each in family if each.is_running()] == []
        finally:
            for each in [record, *family]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (to_group, signal.SIGINT),
        (to_process, signal.SIGINT),
        (to_group, signal.SIGTERM),
        (to_each, signal.SIGTERM),
    ],
)
def test_a_warning_and_then_a_stop_arrive_once_each(tmp_path, send, number):
    with counting(tmp_path) as record:
        to_process(record, signal.SIGUSR1)
        assert record.stdout.readline() == "got it\n"
        send(record, number)
        assert record.stdout.read() == f"got it\n{[int(signal.SIGUSR1), int(number)]}\n"
    assert record.returncode == 0


@pytest.mark.parametrize(
    ("send", "number"),
    [(to_group, signal.SIGINT), pytest.param(to_process, signal.SIGTERM, marks=pytest.mark.matrix)],
)
def test_each_rank_under_torchrun_gets_it_once(tmp_path, send, number):
    with counting(tmp_path, ranks=2) as record:
        send(record, number)
        assert sorted(record.stdout.read().splitlines()) == [f"[{number:d}]"] * 2 + ["got it"] * 2


def test_a_command_that_cannot_start_leaves_no_run(cli, tmp_path):
    (tmp_path / "job").write_text(f"{sys.executable} train.py\n")
    (tmp_path / "job").chmod(0o755)
    done = cli("record", "-o", "run", "--", "./job")
    assert (done.status, done.err) == (2, "trace: cannot start './job': Exec format error\n")
    assert not (tmp_path / "run").exists()
