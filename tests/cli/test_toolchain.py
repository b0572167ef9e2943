"""`list`, `show --tensor`, `doctor`, completion, help, colour and pipes."""

import contextlib
import json
import os
import pty
import subprocess
from importlib import metadata

import numpy as np
import pytest

from ranktrace._analyzer.trace import listing
from ranktrace._cli.main import trace as commands
from tests.commands import TRACE, environment, run, trace
from tests.fabricate import bypassed, fabricate, healthy


def rows(result):
    return [line.split() for line in result.out.splitlines()]


def test_list_puts_the_latest_last_and_goes_on_past_a_damaged_run(cli, tmp_path, monkeypatch):
    assert cli("list").out.startswith("There is no run in traces")
    (tmp_path / "traces/broken").mkdir(parents=True)
    (tmp_path / "traces/broken/rank0.h5").touch()
    (tmp_path / "traces/notes.txt").touch()
    os.utime(fabricate(tmp_path, healthy, 2).path.rename("traces/good"), (1, 1))
    _, good, broken = rows(cli("list"))
    assert (good[0], good[3:6], good[-1]) == ("traces/good", ["2", "4", "complete"], "train.py")
    assert broken[:2] == ["traces/broken", "unreadable"]

    monkeypatch.setattr(listing, "_READ_AT_ONCE", 5)
    large, _ = json.loads(cli("list", "--format", "json").out)["runs"]
    assert (large["estimated"], large["status"], large["ranks"]) == (True, "complete", 2)


def test_a_tensors_history_keeps_the_steps_that_matter(cli, tmp_path):
    def program(rank):
        rank.wrap()
        for step in range(200):
            if step == 101 and rank.number:
                rank.weights["first.weight"] = 2 * rank.weights["first.weight"]
            if step == 151:
                rank.weights["first.weight"][:3] = np.nan
            rank.step(step, lr=0.1 * (step != 2))

    fabricate(tmp_path, program, 2)
    by_step = {row[0]: row[1:] for row in rows(cli("show", "run", "--tensor", "first.weight"))}
    assert len(by_step) < 50
    assert (by_step["2"][1:3], by_step["100"][2]) == (["0", "equal"], "equal")
    assert by_step["101"][3] == "apart"
    assert by_step["151"][:3] == ["3", "not", "finite"]
    answer = cli("show", "run", "--tensor", "first.weight", "--rank", 1, "--format", "json")
    updated = [e for e in json.loads(answer.out)["history"] if e["role"] == "updated_weight"]
    assert [(e["rank"], e["step"]) for e in updated] == [(1, step) for step in range(200)]


def test_a_tensor_within_a_step_and_the_loss(cli, tmp_path):
    fabricate(tmp_path, healthy, 2)
    _, _, *readings = rows(cli("show", "run", "--tensor", "second.weight", "--step", 1))
    hashes = {role: {row[5] for row in readings if row[2] == role} for _, _, role, *_ in readings}
    assert (len(hashes["local_gradient"]), len(hashes["gradient"])) == (2, 1)
    assert rows(cli("show", "run", "--tensor", "loss"))[1:3] == [["step", "loss"], ["0", "1"]]


def test_doctor_says_what_works_and_what_does_not(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudart.so is missing')")
    (tmp_path / "trace.toml").write_text("ignore = ['no-such-rule']")
    done = trace("doctor", "torch.py/runs", "--format", "json", cwd=tmp_path, PYTHONPATH=tmp_path)
    checks = {each["name"]: each for each in json.loads(done.stdout)["checks"]}
    assert done.returncode == 0
    assert "libcudart.so is missing" in checks["torch"]["text"]
    assert (checks["disk"]["status"], checks["settings"]["status"]) == ("error", "error")

    (tmp_path / "trace.toml").unlink()
    lines = trace("doctor", cwd=tmp_path).stdout.splitlines()
    checks = {line.split()[1]: line for line in lines if not line.startswith(" ")}
    assert metadata.version("torch").partition("+")[0] in checks["torch"]
    assert all(checks[name].startswith("ok") for name in ("torch", "kernel", "settings"))
    assert "`trace replay`" in "".join(lines)
    assert not (tmp_path / "traces").exists()


def test_bash_completes_commands_options_rules_and_files(tmp_path):
    script = """
        eval "$(trace completion bash)"
        compopt() { COMPREPLY=("$2"); }
        tab() {
            COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); COMPREPLY=()
            _trace_completion trace; echo "${COMPREPLY[*]}"
        }
    """
    lines = ["ex", "show --ten", "export --format pe", "rules ddp-wrapper-b", "record -n 2 tr"]
    done = run(
        "bash", "-c", script + "\n".join(f"tab trace {line}" for line in lines), cwd=tmp_path
    )
    expected = ["export", "--tensor", "perfetto", "ddp-wrapper-bypassed", "default"]
    assert done.stdout.splitlines() == expected, done.stderr


def test_version_and_an_example_in_each_help(cli):
    assert cli("--version").out == f"ranktrace {metadata.version('ranktrace')}\n"
    for name in commands.commands:
        usage, *rest = cli(name, "--help").out.splitlines()
        assert any(line.startswith("  ") and f"trace {name}" in line for line in rest), usage


def on_a_terminal(folder, **variables):
    ours, theirs = pty.openpty()
    settings = {k: v for k, v in environment(TERM="xterm").items() if not k.endswith("_COLOR")}
    with subprocess.Popen(
        [TRACE, "check", "run"], cwd=folder, env=settings | variables, stdout=theirs
    ):
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                output += chunk
    assert b"ddp-wrapper-bypassed" in output
    return output


def test_colour_only_on_a_terminal_and_not_under_no_color(tmp_path):
    fabricate(tmp_path, bypassed, 2)
    assert b"\x1b[1;31m" in on_a_terminal(tmp_path)
    assert b"\x1b" not in on_a_terminal(tmp_path, NO_COLOR="1")
    assert "\x1b" not in trace("check", "run", cwd=tmp_path).stdout


def into(stdout, words, folder, stderr=subprocess.PIPE):
    return subprocess.run(
        [TRACE, *words.split()], cwd=folder, env=environment(), stdout=stdout, stderr=stderr
    )


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


@pytest.mark.parametrize("words", ["show run", "check run --format json", "--help"])
def test_quiet_on_a_closed_pipe(tmp_path, closed_pipe, words):
    fabricate(tmp_path, healthy)
    done = into(closed_pipe, words, tmp_path)
    assert (done.returncode, done.stderr) == (141, b"")


def test_unread_warnings_change_no_answer(tmp_path, closed_pipe):
    (fabricate(tmp_path, healthy, 2).path / "rank1.h5").unlink()
    done = into(subprocess.PIPE, "show run", tmp_path, stderr=closed_pipe)
    assert (done.returncode, done.stdout[:11]) == (0, b"run: 1 rank")


def test_a_full_disk_is_no_finding(tmp_path):
    fabricate(tmp_path, healthy)
    with open("/dev/full", "w") as full:
        done = into(full, "check run --format junit", tmp_path)
    assert (done.returncode, done.stderr) == (2, b"trace: cannot write: No space left on device\n")
