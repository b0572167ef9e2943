"""A damaged trace gives what it still holds, and never passes for a whole one."""

import json
import os
import shutil

import h5py
import numpy as np
import pytest

import ranktrace
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._tracer.format.errors import TraceError, Unreadable
from ranktrace._tracer.format.reading import tables
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.tensor_files import (
    TensorFileEntry,
    TensorFilePurpose,
    tensor_files_in,
    write_tensor_file,
)
from ranktrace._tracer.format.writing.writer import Writer
from tests.commands import ROOT
from tests.fabricate import MODEL, FabricatedRank, fabricate, healthy, noise, unfinished
from tests.tracer.launch.test_concurrent_nodes import RANKS, node

SAMPLE = ROOT / "traces/sample-v1"


def committing(steps):
    """As the recorder does: after every event."""

    def program(rank):
        add = rank.event

        def event(*arguments, **details):
            call = add(*arguments, **details)
            rank.writer.commit()
            return call

        rank.event, rank.exits = event, False
        healthy(rank, steps)

    return program


@pytest.fixture
def segment(tmp_path):
    fabricate(tmp_path, committing(10))
    return unfinished(tmp_path) / "live/launch/node-0/000000.h5"


def overwrite_commits(segment, first, data=None):
    """From the `first` of those that were written, with zeros unless there is `data`."""
    with h5py.File(segment) as file:
        table = file["commits"]
        used = int(table["rows"].any(axis=1).sum())
        offset, size = table.id.get_offset(), table.dtype.itemsize
    with segment.open("r+b") as stream:
        stream.seek(offset + first % used * size)
        stream.write(data or bytes(size * (used - first % used)))


def cut(path, count):
    os.truncate(path, path.stat().st_size - count)


def flip_a_bit(path, values):
    data = bytearray(path.read_bytes())
    data[data.index(values.tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("first", [1, 30, -3])
def test_lost_commits_are_damage(cli, segment, first):
    overwrite_commits(segment, first)
    checked = cli("check", "run", "--format", "json")
    assert checked.status == 2
    assert "the last commits of" in json.loads(checked.out)["warnings"][0]
    assert not cli("check", "run").out.startswith("No findings from")


def test_so_is_a_snapshot_from_beyond_the_end(cli, segment):
    write_tensor_file(segment.parent / "tensors", TensorFilePurpose.SNAPSHOT, 16, {}, [])
    checked = cli("check", "run")
    assert checked.status == 2
    assert "has lost its end, since it has tensors of step 16" in checked.err


def test_a_kill_before_a_commit_is_none(cli, segment):
    overwrite_commits(segment, -1)
    assert (cli("check", "run").status, Tables(segment.parent).damage) == (0, None)


def test_a_spoilt_last_commit_is_damage(segment):
    overwrite_commits(segment, -1, b"\xff" * 68)
    assert "fails its checksum" in Tables(segment.parent).damage


def test_a_lost_last_segment_is_damage(tmp_path):
    rank = FabricatedRank(tmp_path / "unused", 0, 1)
    rank.writer = Writer(folder := tmp_path / "segments", largest_segment=50_000)
    committing(30)(rank)
    assert Tables(folder).damage is None
    max(folder.iterdir()).unlink()
    assert "the segment after" in Tables(folder).damage


def test_a_segment_that_lacks_its_end_gives_its_rows(segment, tmp_path):
    cut(segment, 100)
    run = open_run(tmp_path / "run")
    assert run.step_count == 10
    assert run.damage == [f"rank 0 is cut short: {segment} lacks its end"]


@pytest.mark.parametrize("share", [0.0001, 0.01, 0.2])
def test_a_file_that_lacks_its_end_gives_every_step(cli, tmp_path, share):
    path = fabricate(tmp_path, lambda rank: healthy(rank, 12), 2).path
    whole = ranktrace.open_run(path).fingerprints()[["name", "hash", "norm"]]
    cut(path / "rank1.h5", int(share * (path / "rank1.h5").stat().st_size) + 1)
    assert ranktrace.open_run(path).fingerprints()[["name", "hash", "norm"]].equals(whole)
    shown, checked = cli("show", "run"), cli("check", "run", "--format", "json")
    assert (shown.status, shown.out.splitlines()[0]) == (0, "run: 2 ranks, 12 steps, complete")
    assert "run/rank1.h5 lacks its end" in shown.err
    assert (checked.status, json.loads(checked.out)["findings"]) == (2, [])


def test_a_large_one_gives_its_first_steps(tmp_path, monkeypatch):
    monkeypatch.setitem(tables._BLOCK_ROWS, "fingerprints", 52)
    path = fabricate(tmp_path, lambda rank: healthy(rank, 25)).path / "rank0.h5"
    with h5py.File(path) as file:
        offset = file["fingerprints"].id.get_chunk_info(1).byte_offset
    os.truncate(path, offset + 10)
    assert open_run(path.parent).step_count == 9  # each has 5 new fingerprints


def test_a_file_of_the_first_release_gives_what_it_holds(cli, tmp_path):
    cut(shutil.copytree(SAMPLE, tmp_path / "run") / "rank0.h5", 100)
    assert cli("show", "run").out.startswith("run: 2 ranks, 24 steps, complete")
    assert "error[ddp-wrapper-bypassed]" in cli("check", "run").out


def test_no_cut_gives_a_wrong_event(tmp_path):
    for number, whole in enumerate([SAMPLE, fabricate(tmp_path, healthy).path]):
        data, records = (
            (whole / "rank0.h5").read_bytes(),
            [*TraceFile(whole / "rank0.h5").records()],
        )
        (folder := tmp_path / f"cut{number}").mkdir()
        counts = set()
        for size in np.geomspace(1, len(data), 25).astype(int):
            (folder / "rank0.h5").write_bytes(data[:-size])
            try:
                run = open_run(folder)
            except TraceError as error:
                assert "rank0.h5" in str(error)  # noqa: PT017
                continue
            left = [*run.rank(0).file.records()]
            assert run.damage
            assert left == records[: len(left)]
            counts.add(len(left))
        assert max(counts) == len(records)


def test_a_kept_tensor_of_the_first_release_is_held_against_its_hash(tmp_path):
    good = ranktrace.open_run(SAMPLE).tensor("0.weight", step=1, rank=0)
    flip_a_bit(shutil.copytree(SAMPLE, tmp_path / "run") / "rank0.tensors/kept-000001.h5", good)
    run = ranktrace.open_run(tmp_path / "run")
    with pytest.raises(ranktrace.TraceError, match="does not match its hash"):
        run.tensor("0.weight", step=1, rank=0)
    assert "kept-000001.h5" in run.warnings[0]


def keep_weight(process, tensors):
    """As `--keep weights` would have, in the first forward pass."""
    reading = next(each for each in TraceFile(process).readings() if each.role == "weight")
    values, layout = noise("first.weight"), {"dtype": "float32", "shape": [64]}
    entry = {"name": "first.weight", "owner": MODEL, "layout": layout, "dataset": "weight"}
    index = {"tensors": [entry | {"event": reading.event, "role": "weight"}]}
    write_tensor_file(
        tensors,
        TensorFilePurpose.KEPT,
        0,
        index,
        [(TensorFileEntry("weight", layout), values.tobytes())],
    )
    return values


def test_diff_takes_no_figures_from_a_damaged_tensor(cli, tmp_path):
    def changed(rank):
        rank.weights["first.weight"] = rank.weights["first.weight"] + 1
        healthy(rank)

    paths = [
        fabricate(tmp_path / name, each).path for name, each in (("a", healthy), ("b", changed))
    ]
    for path in paths:  # the second gets the first one's values
        keep_weight(path / "rank0.h5", path / "rank0.tensors")
    answer = json.loads(cli("diff", *paths, "--format", "json").out)
    assert (answer["first"]["estimated"], answer["first"]["elements"]) == (True, None)
    assert "does not match its hash" in answer["warnings"][0]


@pytest.mark.parametrize("damaged", ["tensor", "index"])
def test_all_of_a_snapshot_has_checksums(tmp_path, damaged):
    moment, index = noise("moment"), {"event": 1234567, "weights": [], "buffers": []}
    entry = TensorFileEntry("optimizers/moment", {"dtype": "float32", "shape": [64]})
    write_tensor_file(tmp_path, TensorFilePurpose.SNAPSHOT, 4, index, [(entry, moment.tobytes())])
    (bundle,) = tensor_files_in(tmp_path)
    bundle.verify()
    flip_a_bit(bundle.path, moment if damaged == "tensor" else np.bytes_("234567"))
    with pytest.raises(Unreadable, match="fails its checksum"):
        bundle.verify()
    with pytest.raises(Unreadable, match="fails its checksum"):
        bundle.copy_to(tmp_path / "copy", 0)


@pytest.mark.parametrize("was_read", [False, True])
def test_an_open_run_survives_compaction(tmp_path, was_read):
    nodes = [node(tmp_path / "run", number) for number in range(RANKS)]
    values = keep_weight(nodes[1].folder / "process", nodes[1].folder / "process/tensors")
    before = ranktrace.open_run(tmp_path / "run").fingerprints()
    run = ranktrace.open_run(tmp_path / "run")
    if was_read:
        run.tensor("first.weight", step=0, rank=1)
    for recording in nodes:
        recording.finish(0)
    assert not (tmp_path / "run/live").exists()
    assert run.fingerprints().equals(before)
    assert run.tensor("first.weight", step=0, rank=1).tolist() == values.tolist()
    assert ranktrace.diff(run).equal
