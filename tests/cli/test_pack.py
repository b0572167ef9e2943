"""`trace pack`: what an archive holds, and what it must not."""

import json
import os
import shutil
import socket
from dataclasses import asdict, replace

import numpy as np
import pytest

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._tracer.format.maintenance.compact import compact
from ranktrace._tracer.format.tensor_files import (
    TensorFileEntry,
    TensorFilePurpose,
    tensor_files_in,
    write_tensor_file,
)
from tests.commands import ROOT
from tests.fabricate import SOURCE, bypassed, healthy
from tests.sharing import all_bytes, unpacked

SECRET, WEIGHTS = "Zq81mVx0Tt4LpW7c", np.arange(100, dtype=np.float32)


def findings_of(cli, run):
    return json.loads(cli("check", run, "--format", "json").out)["findings"]


def add_snapshot(run, **index):
    entry = TensorFileEntry("weights/w", {"shape": [100], "dtype": "float32"})
    index = {"event": 0, "weights": [], "buffers": [], **index}
    write_tensor_file(
        run / "rank0.tensors", TensorFilePurpose.SNAPSHOT, 3, index, [(entry, WEIGHTS.tobytes())]
    )


def unfinished(run, **changes):
    """The fabricated run as it was before it was compacted."""
    live = run.path / "live/launch"
    live.mkdir(parents=True)
    replace(run.launches[0], exit_status=None, **changes).save(live)
    for number in run.ranks:
        (run.path / f"rank{number}.h5").unlink()
        (run.path.parent / f"segments-0-{number}").rename(live / f"node-{number}")
    return run.path


def test_a_pack_of_the_sample_gives_the_same_answers(cli, tmp_path):
    sample = ROOT / "traces/sample-v1"
    assert "the text of 1 source file (add --source)" in cli("pack", sample).out
    run = unpacked(tmp_path / "sample-v1.tar.gz")
    assert b"mse_loss(" in all_bytes(sample)
    assert b"mse_loss(" not in all_bytes(run)
    assert findings_of(cli, run) == findings_of(cli, sample) != []
    assert cli("diff", run, sample).status == 0
    assert findings_of(cli, run)[0]["rule"] in cli("check", run, "--against", sample).out
    for words in (
        ["show"],
        ["show", "--step", 0],
        ["report"],
        ["report", "-o", "r.md"],
        ["export"],
    ):
        assert cli(*words, run).status == 0
    refusal = cli("replay", run, "--yes")
    assert refusal.status == 2
    assert "was packed without its" in refusal.err


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tgz"])
def test_tensors_and_source_go_in_only_on_request(cli, make_run, tmp_path, name):
    run = make_run(healthy).path
    add_snapshot(run)
    (run / "step.h5").write_text("a capsule")
    before = all_bytes(run)
    said = cli("pack", run).out
    assert "1 snapshot (add --tensors)" in said
    assert "other files in the folder: step.h5" in said
    assert os.listdir(unpacked(tmp_path / "run.tar.gz")) == ["rank0.h5"]
    assert "add --" not in cli("pack", run, "--tensors", "--source", "-o", name).out
    whole = unpacked(tmp_path / name)
    assert WEIGHTS.tobytes() in all_bytes(whole)
    assert open_run(whole).source("/project/train.py")["text"] == SOURCE
    assert all_bytes(run) == before


def test_a_comment_still_silences_its_finding(cli, make_run, tmp_path):
    assert findings_of(cli, make_run(bypassed, 2).path)
    source = SOURCE.replace("_10()", "_10()  # trace: ignore  as Kim said")
    cli("pack", make_run(bypassed, 2, source=source).path)
    run = unpacked(tmp_path / "run.tar.gz")
    assert findings_of(cli, run) == []
    assert b"statement_" not in all_bytes(run)
    assert b"Kim" not in all_bytes(run)


@pytest.mark.parametrize("status", ["killed", "running"])
def test_an_unfinished_run_is_packed_as_far_as_it_got(cli, make_run, tmp_path, status):
    def program(rank):
        bypassed(rank)
        rank.exits = False

    here = {"host": socket.gethostname(), "pid": os.getpid()}
    run = unfinished(make_run(program, 2), command=["train", "--token", SECRET], **here)
    if status == "killed":
        os.utime(run / "live/launch/launch.json", (0, 0))
    assert open_run(run).status == status
    cli("pack", run)
    packed = open_run(unpacked(tmp_path / "run.tar.gz"))
    assert (packed.status, packed.step_count) == ("killed", 4)
    assert findings_of(cli, packed.path) == findings_of(cli, run) != []
    assert packed.warnings == ["the job was still running when it was packed"] * (
        status != "killed"
    )
    assert SECRET.encode() not in all_bytes(packed.path)


def test_a_pack_hides_the_secrets_that_the_recorder_missed(cli, make_run, tmp_path, monkeypatch):
    def program(rank):
        healthy(rank)
        rank.writer.add_note("process", {"argv": ["train.py", SECRET], "started": 1e9})
        rank.event("exception", "OSError", 12, message=f"{SECRET} was refused")
        rank.event("optimizer_step", "SGD", 12, groups=[{"lr": 0.1, "tags": [SECRET]}])
        rank.event("warning", "UserWarning", 12, message="so was other1Secret")

    made, shared = make_run(program), tmp_path / "shared"
    run, launch = made.path, replace(made.launches[0], command=["train.py", f"--token={SECRET}"])
    compact(made.rank(0).file.tables, run / "rank0.h5", {"launch": asdict(launch)})
    add_snapshot(run, schedulers={"StepLR": SECRET})
    shared.mkdir()
    monkeypatch.chdir(shared)
    monkeypatch.setenv("MY_PASSWORD", "other1Secret")
    assert cli("pack", "--tensors", "--source", run).status == 0
    packed = unpacked(shared / "run.tar.gz")
    assert "REDACTED_TOKEN was refused" in cli("show", packed).out
    assert SECRET.encode() not in all_bytes(shared)
    assert b"other1Secret" not in all_bytes(packed)
    assert (
        tensor_files_in(packed / "rank0.tensors")[0].load("weights/w").tolist() == WEIGHTS.tolist()
    )


def test_links_out_of_the_run_are_not_followed(cli, make_run, tmp_path):
    run, other = make_run(healthy, 2).path, make_run(healthy, 2).path
    add_snapshot(other)
    (run / "rank0.tensors").symlink_to(other / "rank0.tensors")
    (run / "rank1.h5").unlink()
    (run / "rank1.h5").symlink_to(other / "rank1.h5")
    (tmp_path / "latest").symlink_to(run)
    assert cli("pack", "latest", "--tensors").err.count("leads out of the run") == 2
    assert os.listdir(unpacked(tmp_path / "run.tar.gz")) == ["rank0.h5"]


def test_a_damaged_run_does_not_come_out_whole(cli, make_run, tmp_path):
    run = make_run(healthy, 2).path
    os.truncate(run / "rank1.h5", 1000)
    assert "rank1.h5" in cli("pack", run).err
    checked = cli("check", unpacked(tmp_path / "run.tar.gz"))
    assert (checked.status, "rank1.h5" in checked.err) == (2, True)


def test_nothing_is_overwritten_unasked(cli, make_run, tmp_path, monkeypatch):
    run = make_run(healthy).path
    (tmp_path / "run.tar.gz").write_text("mine")
    for output, cause in {
        "run.tar.gz": "add --force",
        "run.rar": "does not end in",
        "no/run.zip": "there is no folder",
        run / "run.zip": "inside the run",
        ".": "is a folder",
    }.items():
        refusal = cli("pack", run, "-o", output)
        assert (refusal.status, cause in refusal.err) == (2, True), refusal.err
    assert (tmp_path / "run.tar.gz").read_text() == "mine"
    assert cli("pack", run, "--force").status == 0
    assert sorted(os.listdir(tmp_path)) == ["made0", "run.tar.gz"]
    monkeypatch.chdir(run)
    cli("pack")
    shutil.rmtree(run)
    assert open_run(unpacked(run.parent / "run.tar.gz")).step_count == 4
