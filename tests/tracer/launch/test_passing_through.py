"""`trace record` stands between the shell and the command, and neither should notice."""

import signal
import subprocess
import sys

import pytest

from tests.commands import TRACE, environment, trace


def script(folder, text):
    (folder / "train.py").write_text(text)
    return "train.py"


def test_arguments_output_and_exit_status(tmp_path):
    name = script(tmp_path, "import sys; print(sys.argv[1:], __name__); sys.exit(7)")
    done = trace("record", name, "-o", "x", "--force", "--help", "a b", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (
        7,
        "['-o', 'x', '--force', '--help', 'a b'] __main__\n",
    )


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["true"], "the command started no Python"),
        ([sys.executable, "-I", "-c", "pass"], "python -I"),
        ([sys.executable, "-c", "pass"], "it never imported torch"),
        ([sys.executable, "-c", "import torch; torch.manual_seed(0)"], "no model, optimizer"),
    ],
)
def test_it_says_why_nothing_was_recorded_and_leaves_no_run(tmp_path, command, reason):
    done = trace("record", "-o", "run", "--", *command, cwd=tmp_path)
    assert done.returncode == 0
    assert done.stderr.startswith("trace: nothing was recorded: ")
    assert reason in done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_script_and_its_death_is_ours(tmp_path, number):
    name = script(tmp_path, "import time; print('ready', flush=True); time.sleep(300)")
    options = {"cwd": tmp_path, "env": environment(), "stdout": subprocess.PIPE}
    with subprocess.Popen([TRACE, "record", name], **options) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(number)
        assert process.wait(60) == -number


def test_unseeded_processes_still_differ_from_each_other(tmp_path):
    name = script(tmp_path, "import random; print(random.random(), hash('a'))")
    done = trace("record", "--", "sh", "-c", f"python {name}; python {name}", cwd=tmp_path)
    first, second = (line.split() for line in done.stdout.splitlines())
    assert first[0] != second[0]
    assert first[1] != second[1]


def test_secrets_stay_out_of_the_environment_that_is_kept():
    from ranktrace._tracer.launch.variables import allowed

    given = {"HF_TOKEN": "a", "NCCL_DEBUG": "INFO", "CUDA_API_KEY": "b", "HOME": "/", "RANK": "1"}
    assert allowed(given) == {"NCCL_DEBUG": "INFO", "RANK": "1"}
