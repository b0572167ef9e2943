"""Every mistake gets one line that names the cause, and exit status 2."""

import h5py
import pytest

from tests.fabricate import fabricate, healthy

READERS = ["show", "check", "replay", "report", "export", "pack"]


@pytest.fixture
def run(tmp_path):
    return fabricate(tmp_path, healthy, 2).path


def assert_refused(result, cause):
    assert (result.status, result.out) == (2, "")
    assert result.err.count("\n") == 1
    assert result.err.startswith("trace: ")
    assert cause in result.err


@pytest.mark.parametrize("command", READERS)
def test_no_such_run(cli, tmp_path, command):
    assert_refused(cli(command), "there is no run in traces/")
    assert_refused(cli(command, "nowhere"), "nowhere does not exist")
    (tmp_path / "photos").mkdir()
    assert_refused(cli(command, "photos"), "photos is not a run")
    (tmp_path / "train.py").touch()
    assert_refused(cli(command, "train.py"), "train.py is a file")


def test_a_near_miss_gets_a_hint(cli, run):
    assert_refused(cli("check", "run/rank0.h5"), "did you mean run?")
    assert_refused(cli("check", "."), "did you mean run?")
    assert_refused(cli("rules", "ddp-wrapper-bypased"), "did you mean ddp-wrapper-bypassed?")


@pytest.mark.parametrize("command", ["show", "replay"])
def test_unknown_step_rank_or_attempt(cli, run, command):
    assert_refused(cli(command, run, "--step", 5), "it has steps 0-3, and a tail numbered 4")
    assert_refused(cli(command, run, "--step", -1), "has no step -1")
    assert_refused(cli(command, run, "--step", "last"), "'last' is not a valid integer")
    assert_refused(cli(command, run, "--step", 0, "--rank", 2), "no rank 2; it has ranks 0-1")
    assert_refused(cli(command, run, "--rank", "zero"), "'zero' is not a rank")
    assert_refused(cli(command, run, "--attempt", 1), "has no attempt 1")


def test_diff(cli, run):
    assert_refused(cli("diff", "rank0", "rank7", "--run", run), "has no rank 7")
    assert_refused(cli("diff", "rank0", "rank0", "--run", run), "both sides are rank 0")
    assert_refused(cli("diff", "run/rank0", "other/rank1"), "other does not exist")
    assert_refused(cli("diff", "run", "other"), "other does not exist")


def test_export(cli, run, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert_refused(cli("export", run, "-o", "notes"), "notes is a file, and the tables need")
    assert_refused(cli("export", run, "-o", "notes/below"), "cannot write to notes/below")
    assert_refused(cli("export", run, "--steps", "9:"), "has no step 9")
    assert_refused(cli("export", run, "--steps", "x"), "'x' is no step or range")
    assert_refused(cli("export", run, "--rank", 2), "has no rank 2")
    assert_refused(cli("export", run, "--format", "perfetto", "-o", "."), "it is a folder")
    assert_refused(
        cli("export", run, "--format", "perfetto", "-o", "run/rank0.h5"), "belongs to a recording"
    )
    assert sorted(path.name for path in tmp_path.glob("[nt]*")) == ["notes"]


def test_list_and_tensors(cli, run):
    assert_refused(cli("list", "nowhere"), "cannot list nowhere: No such file")
    assert_refused(cli("show", run, "--tensor", "frist.weight"), "did you mean first.weight?")
    assert_refused(cli("show", run, "--tensor", ""), "`trace show --parameters` lists")
    assert_refused(cli("completion", "csh"), "'csh' is not one of")


def test_replay_needs_a_step_or_a_finding(cli, run):
    assert_refused(cli("replay", run), "choose a step with --step")
    assert_refused(cli("replay", run, "--step", 1), "/project, which does not exist here")


def test_record(cli, run, tmp_path):
    (tmp_path / "train.py").touch()
    assert_refused(cli("record"), "Name a script")
    assert_refused(cli("record", "missing.py"), "'missing.py' does not exist")
    assert_refused(cli("record", "--", "torchrunn", "train.py"), "'torchrunn' was not found")
    assert_refused(cli("record", "-n", 0, "train.py"), "0 is not in the range")
    assert_refused(cli("record", "-n", 2, "--", "python", "train.py"), "does not end in .py")
    assert_refused(cli("record", "-o", run, "train.py"), "add --force")
    assert_refused(cli("record", "-o", "train.py", "train.py"), "is a file")
    assert_refused(cli("record", "-o", "train.py/below", "train.py"), "cannot write to")
    assert_refused(cli("record", "-o", ".", "--force", "train.py"), "is not a run")
    assert len(list(run.iterdir())) == 2


def test_files_that_are_no_traces(cli, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/rank0.h5").write_bytes(b"")
    assert_refused(cli("check", "run"), "cannot be read as a trace")
    h5py.File(tmp_path / "run/rank0.h5", "w").close()
    assert_refused(cli("check", "run"), "an HDF5 file, but not a trace")


def test_a_newer_format_names_both_versions(cli, run):
    for path in run.iterdir():
        with h5py.File(path, "r+") as file:
            file.attrs["version"] = 99
    assert_refused(cli("show", run), "version 99, and this ranktrace reads up to version 1")
