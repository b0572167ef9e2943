"""Writes seem to succeed, and the user's files stay as they were."""

import os
import subprocess
import tempfile
from pathlib import Path

import h5py
import pytest


def on(*kinds):
    return pytest.mark.parametrize("machine", kinds, indirect=True)


@on("overlay", "nobody", "container-root", "read-only", "landlock")
def test_checkpoint_idioms_behave_as_without_the_sandbox_and_change_nothing(machine):
    idioms = [machine.python, machine.programs / "idioms.py"]
    expected = subprocess.check_output(
        [*machine.prefix, *idioms, machine.make_project("unconfined")], env=machine.env, text=True
    )
    before = machine.state(machine.project)

    assert machine.output(*idioms, machine.project, cwd="/") == expected
    assert machine.state(machine.project) == before


@on("overlay", "nobody")
def test_a_shell_script_reads_back_its_writes_through_a_symlinked_cwd(machine):
    link = machine.folder / "link"
    link.symlink_to(machine.project)
    before = machine.state(machine.project)
    script = (
        "rm -r checkpoint-1; mv checkpoint-2 old; echo new >> train.log; cat train.log; ls -d c*"
    )

    assert machine.output("sh", "-ec", script, cwd=link) == "old train.lognew\nconfig.json\n"
    assert machine.state(machine.project) == before


@on("read-only", "landlock")
def test_the_writes_that_are_not_redirected_are_refused(machine):
    before = machine.state(machine.project)
    attempts = [
        "echo new >> train.log",
        "rm -r checkpoint-1",
        "mv last.pt moved",
        "mkdir new",
        'ln last.pt "$TMPDIR/link"',
        f"""{machine.python} -S -c 'import os; os.truncate("last.pt", 0)'""",
    ]
    result = machine.run("sh", "-c", "".join(f"({line}) || echo refused\n" for line in attempts))

    assert result.stdout.split() == ["refused"] * len(attempts)
    assert machine.state(machine.project) == before
    assert any("shell commands" in caveat for caveat in result.caveats)


@on("overlay", "nobody", "read-only", "landlock")
def test_only_writes_inside_a_writable_folder_are_real(machine):
    trace = machine.project / "data"
    (trace / "link").symlink_to(machine.project / "last.pt")
    script = "for name in 'data/rank0', 'data/link': print('new', file=open(name, 'w'), end='')"

    machine.output(machine.python, "-c", script, writable=[trace])

    assert (trace / "rank0").read_text() == "new"
    assert (machine.project / "last.pt").read_text() == "old last.pt"


@on("nobody")
def test_folders_and_files_of_other_owners_can_be_written_where_they_really_can(machine):
    unnamed = machine.make_folder("users/me")  # `users` is root's
    os.chown(machine.project / "train.log", -1, 4242)
    os.chown(machine.project / "data", -1, 4242)
    before = machine.state(machine.project), machine.state(unnamed)
    script = f"""
        echo a >> train.log; echo b > data/new; cd {machine.folder}/users; echo c > me/new
        cat me/new; touch new || echo refused"""

    assert machine.output("sh", "-ec", script) == "c\nrefused\n"
    assert (machine.state(machine.project), machine.state(unnamed)) == before


@on("container-root")
def test_root_keeps_its_access_to_the_files_of_others(machine):
    os.chown(machine.project / "last.pt", 4242, 4242)
    os.chmod(machine.project / "last.pt", 0o600)
    script = "echo ! >> last.pt; cat last.pt; stat -c %u last.pt; id -u"

    assert machine.output("sh", "-ec", script) == "old last.pt!\n4242\n0\n"


@on("overlay", "nobody")
def test_mounts_below_the_cwd_are_covered_too(machine):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    volume = machine.make_project("volume")
    before = machine.state(machine.project), machine.state(volume)
    mounts = 'mount -B "$0" "$1/data"; mount -B "$0/train.log" "$1/last.pt"; shift; exec "$@"'
    wrapper = ["unshare", "--mount", "sh", "-ec", mounts, volume, machine.project]
    script = "for f in data/last.pt last.pt config.json new; do echo ! >> $f; cat $f; done"

    output = machine.output("sh", "-ec", script, wrapper=wrapper)

    assert output == "old last.pt!\nold train.log!\nold config.json!\n!\n"
    assert (machine.state(machine.project), machine.state(volume)) == before


@on("nobody")
def test_a_project_in_an_unlistable_folder_with_mounts_can_be_written(machine):
    project, other = machine.make_project("home/me"), machine.make_folder("home/other")
    project.parent.chmod(0o711)
    before = machine.state(project)
    wrapper = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs none "$0"; exec "$@"', other]

    machine.output("rm", "last.pt", cwd=project, wrapper=wrapper)

    assert machine.state(project) == before


@on("overlay")
def test_a_folder_that_cannot_be_overlaid_is_read_only_and_named(machine):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    # The kernel stacks at most two overlays. This one also cannot hold the scratch layers.
    stack = """
        cd "$0"; mkdir stack; mount -t tmpfs none stack; cd stack; mkdir l u1 w1 m1 u2 w2 m2
        mount -t overlay -o lowerdir=l,upperdir=u1,workdir=w1 none m1
        mount -t overlay -o lowerdir=m1,upperdir=u2,workdir=w2 none m2
        TMPDIR="$PWD/m1" exec "$@" """
    wrapper = ["unshare", "--mount", "sh", "-ec", stack, machine.folder]

    result = machine.run("touch", "new", "../stack/m2/new", wrapper=wrapper)

    assert result.stderr.count("\n") == 1
    assert "Read-only file system" in result.stderr
    assert any("stack/m2" in caveat for caveat in result.caveats)
    assert any("in memory" in caveat for caveat in result.caveats)


@on("overlay", "nobody")
def test_shared_memory_is_readable_but_private(machine):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        data = Path(name, "data")
        data.write_text("old")
        machine.give_to_user(data.parent)

        assert machine.output("sh", "-ec", 'cat "$0"; rm "$0"', data) == "old"
        assert data.exists()


@on("overlay", "landlock")
def test_ranks_with_workers_share_checkpoints(machine):
    pytest.importorskip("safetensors")
    with h5py.File(machine.project / "history.h5", "w") as history:
        history["old"] = 1.0
    before = machine.state(machine.project)
    torchrun = [machine.python, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]

    output = machine.output(*torchrun, *rendezvous, machine.programs / "train.py")

    assert output == "16.0 16.0 16.0 1.0\n"
    assert machine.state(machine.project) == before
