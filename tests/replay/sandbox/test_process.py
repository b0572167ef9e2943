"""The confined command gets its environment and status through, and leaves nothing behind."""

import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from ranktrace._replay.sandbox.confine import confine


def on(*kinds):
    return pytest.mark.parametrize("machine", kinds, indirect=True)


@on("overlay", "landlock")
def test_the_environment_arrives_unchanged_and_does_not_affect_the_launcher(machine):
    for name in ("sitecustomize", "json", "launcher", "replay"):
        (machine.project / f"{name}.py").write_text("import os; os._exit(9)")
    env = {"PYTHONPATH": str(machine.project), "ODD": "a=b\nc", "WANDB_MODE": "online"}

    result = machine.run("env", "-0", env=env)

    received = dict(entry.split("=", 1) for entry in result.stdout.split("\0")[:-1])
    assert received == result.env
    assert received.items() >= (env | {"WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1"}).items()


@on("overlay")
@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill -PIPE $$"], -signal.SIGPIPE),
        (["./missing"], 127),
    ],
)
def test_the_exit_status_is_passed_on(machine, command, status):
    assert machine.run(*command).status == status


@on("nobody", "read-only", "landlock")
def test_devices_proc_and_sys_work(machine):
    script = """
        echo x > /dev/null; head -c1 /dev/urandom > /dev/null; ls /sys/devices > /dev/null
        printf renamed > /proc/$$/comm; cat /proc/$$/comm > /dev/null; cat /proc/$$/comm"""
    assert machine.output("sh", "-ec", script) == "renamed\n"


@on("overlay")
def test_a_killed_command_leaves_no_orphan_mount_or_file(machine, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(machine.temp))
    trace = machine.make_folder("trace")
    script = '(setsid sleep 60 & echo $! > "$0/tmp"); mv "$0/tmp" "$0/orphan"; exec sleep 60'
    command = ["sh", "-c", script, str(trace)]

    with confine(command, cwd=machine.project, env=machine.env, writable=[trace]) as confined:
        process = subprocess.Popen(confined.command, env=confined.env, start_new_session=True)
        while not (trace / "orphan").exists():
            assert process.poll() is None
            time.sleep(0.01)
        orphan = psutil.Process(int((trace / "orphan").read_text()))
        process.kill()
        process.wait()
        assert is_alive(orphan)

    assert not is_alive(orphan)
    assert not list(machine.temp.iterdir())
    assert str(machine.folder) not in Path("/proc/self/mountinfo").read_text()


def is_alive(process):
    try:
        return bool(process.cmdline())
    except psutil.NoSuchProcess:
        return False


@on("neither")
def test_without_any_method_the_reason_is_one_line(machine):
    assert machine.run("true").reason == (
        "no overlay in a private namespace (unshare: Operation not permitted); "
        "no read-only mounts (unshare: Operation not permitted); "
        "no Landlock (landlock_create_ruleset: Operation not permitted)"
    )


def test_a_missing_writable_folder_is_the_callers_mistake(tmp_path):
    sandbox = confine(["true"], cwd=tmp_path, env={}, writable=[tmp_path / "missing"])
    with pytest.raises(ValueError, match="missing is not a folder"), sandbox:
        pass
