"""A trace may be damaged or crafted. Commands say so, read no other file, and stay alive."""

import json
import os
import shutil
import signal
import zlib

import h5py
import numpy as np
import psutil
import pytest

import ranktrace
from ranktrace._analyzer.trace import opening, resource_limits
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._tracer.format.hdf5 import metadata_process
from ranktrace._tracer.format.schema import TABLES
from ranktrace._tracer.format.vocabulary import Note
from tests.commands import ROOT, trace
from tests.fabricate import fabricate, healthy, noise, unfinished
from tests.stress.spoiling import rewrite, set_text
from tests.stress.traces import Fuzzer


@pytest.fixture
def run(tmp_path):
    return fabricate(tmp_path, healthy).path


def assert_refused(result, cause):
    assert (result.status, result.out) == (2, "")
    assert result.err.count("\n") == 1
    assert cause in result.err


def external_link(file, other):
    file["heap"] = h5py.ExternalLink(str(other), "heap")


def soft_link(file, other):
    file["elsewhere"] = h5py.ExternalLink(str(other), "/")
    file["heap"] = h5py.SoftLink("/elsewhere/heap")


def external_storage(file, other):
    file.create_dataset("heap", (100,), "u1", external=[(str(other), 0, 100)])


def virtual(file, other):
    layout = h5py.VirtualLayout((100,), "u1")
    layout[:] = h5py.VirtualSource(str(other), "heap", (100,))
    file.create_virtual_dataset("heap", layout)


def plugin(file, other):
    file.create_dataset("heap", (8,), "u1", compression=32001, allow_unknown_filter=True)
    file["heap"].id.write_direct_chunk((0,), bytes(8))


def huge(file, other):
    file.create_dataset("heap", (1 << 43,), "u1")


def huge_in_chunks(file, other):
    file.create_dataset("heap", (1 << 43,), "u1", chunks=(1 << 20,), compression="gzip")


def huge_chunk(file, other):
    file.create_dataset("heap", (1 << 30,), "u1", chunks=(1 << 30,), compression="gzip")
    file["heap"].id.write_direct_chunk((0,), zlib.compress(bytes(8)))


def short_chunk(file, other):
    file.create_dataset("heap", (4096,), "u1", chunks=(4096,), compression="gzip")
    file["heap"].id.write_direct_chunk((0,), zlib.compress(bytes(8)))


def variable_length(file, other):
    file["heap"] = ["some", "words"]


def absent(file, other):
    pass


@pytest.mark.parametrize(
    ("craft", "cause"),
    [
        (external_link, "'heap' leads out of the file"),
        (soft_link, "'heap' leads out of the file"),
        (external_storage, "'heap' is not a dataset of this file"),
        (virtual, "'heap' is not a dataset of this file"),
        (plugin, "'heap' has a filter other than shuffle and gzip"),
        (huge, "'heap' declares more bytes than the file holds"),
        (huge_in_chunks, "'heap' declares more bytes than the file holds"),
        (huge_chunk, "'heap' has chunks of a shape that the format does not allow"),
        (short_chunk, "a chunk has the wrong size"),
        (variable_length, "'heap' is not the dataset that the format prescribes"),
        (absent, "it has no 'heap'"),
    ],
)
def test_crafted_storage_is_refused(cli, run, tmp_path, craft, cause):
    os.mkfifo(other := tmp_path / "other.h5")  # whoever opened it would wait for ever
    with h5py.File(run / "rank0.h5", "r+") as file:
        del file["heap"]
        craft(file, other)
    assert_refused(cli("check", "run"), f"run/rank0.h5 cannot be read as a trace: {cause}")


def test_links_and_pipes_in_a_run_are_not_followed(cli, run, tmp_path, monkeypatch):
    (run / "rank0.h5").rename(tmp_path / "private.h5")
    os.mkfifo(run / "rank0.h5")
    assert_refused(cli("show", "run"), "run/rank0.h5 is neither a file nor a folder")
    (run / "rank0.h5").unlink()
    (run / "rank0.h5").symlink_to("../private.h5")
    assert_refused(cli("show", "run"), "run/rank0.h5 is a symbolic link, which may lead out")
    monkeypatch.setenv("RANKTRACE_TRUST", "1")
    assert cli("show", "run").out.startswith("run: 1 rank, 4 steps, complete")


def test_nor_are_they_looked_at_ahead(cli, tmp_path, monkeypatch):
    run = fabricate(tmp_path, healthy, 3).path
    (run / "rank1.h5").rename(tmp_path / "private.h5")
    (run / "rank1.h5").symlink_to("../private.h5")
    sent, send = [], metadata_process._MetadataProcess.send
    monkeypatch.setattr(
        metadata_process._MetadataProcess, "send", lambda *both: sent.append(both[1]) or send(*both)
    )
    assert list(open_run(run).ranks) == [0, 2]
    assert [json.loads(each)[0] for each in sent] == [str(run / f"rank{n}.h5") for n in (0, 2)]


def test_a_file_that_was_looked_at_ahead_answers_for_no_other(tmp_path):
    paths = sorted(fabricate(tmp_path, healthy, 3).path.glob("*.h5"))
    paths[2].write_bytes(b"")
    with metadata_process.prefetching(paths, []):
        assert "refusal" not in metadata_process.locate(paths[0], [])
        assert "refusal" in metadata_process.locate(paths[2], [])
        assert "refusal" not in metadata_process.locate(paths[0], [])
    paths[1].write_bytes(b"")
    assert "refusal" in metadata_process.locate(paths[1], [])


@pytest.mark.parametrize("part", ["live", "live/launch", "live/launch/node-0"])
def test_nor_are_linked_folders(cli, run, tmp_path, part):
    (unfinished(tmp_path) / part).rename(tmp_path / "private")
    (run / part).symlink_to(tmp_path / "private")
    assert_refused(cli("show", "run"), f"run/{part} is a symbolic link")


def test_pipes_beside_segments_are_passed_over(cli, run, tmp_path):
    for name in ("launch.json", "node-0/dropped.jsonl"):
        os.mkfifo(unfinished(tmp_path) / "live/launch" / name)
    assert cli("show", "run").out.startswith("run: 1 rank, 4 steps")


def with_text(path, find_row, text):
    rewrite(path, lambda tables: set_text(tables, find_row(tables), text))


def rank_note(tables):
    return tables["notes"]["value"][0]


@pytest.mark.parametrize(
    ("find_row", "text", "cause"),
    [
        (rank_note, json.dumps({"rank": 0, "world_size": 10**12}), f"not a note '{Note.RANK}'"),
        (lambda tables: tables["events"]["details"][0], "[]", "not an event's details"),
        (lambda tables: tables["events"]["details"][0], "[" * 10**5, "not JSON"),
        (lambda tables: tables["events"]["stack"][1], '[["a.py"]]', "not a stack"),
        (lambda tables: tables["tensors"]["layout"][0], '{"shape": [-1]}', "not a layout"),
        (lambda tables: tables["events"]["details"][0], "{}", "KeyError: 'born' (in rank.py:"),
    ],
    ids=["ranks", "details", "nesting", "stack", "layout", "a missing key"],
)
def test_crafted_json_gets_one_line(cli, run, find_row, text, cause):
    with_text(run / "rank0.h5", find_row, text)
    assert_refused(cli("report", "run"), cause)


@pytest.mark.parametrize(
    ("sent", "cause"), [(signal.SIGSEGV, "crashed on it"), (signal.SIGPROF, "took over 10 s")]
)
def test_libhdf5_dies_alone(cli, tmp_path, monkeypatch, sent, cause):
    fabricate(tmp_path, healthy, 2)
    ask = metadata_process._MetadataProcess.ask

    def ask_in_vain(self, request):
        if "rank1.h5" in request:
            psutil.Process(self._process.pid).send_signal(sent)
            self.is_new = False
            self._process.wait()
            self._process.stdout.read()
        return ask(self, request)

    monkeypatch.setattr(metadata_process._MetadataProcess, "ask", ask_in_vain)
    shown = cli("show", "run")
    assert shown.out.startswith("run: 1 rank, 4 steps")
    assert f"run/rank1.h5 cannot be read as a trace: libhdf5 {cause}" in " ".join(shown.err.split())


def bomb(path, events):
    """A few kilobytes, whose rows are all different and all lawful."""

    def repeat(tables):
        tables["events"] = np.repeat(tables["events"][-1:], events)
        tables["events"]["seq"] = np.arange(events)

    rewrite(path, repeat, chunks=(1 << 14,), shuffle=True, compression=9, maxshape=(None,))


@pytest.mark.parametrize("jobs", [1, 2])
def test_time_is_capped(cli, tmp_path, monkeypatch, jobs):
    bomb(fabricate(tmp_path, healthy, 2).path / "rank1.h5", 500_000)
    monkeypatch.setattr(resource_limits, "_FOR_A_RUN", resource_limits.ResourceBudget(0.6, 1e9))
    monkeypatch.setattr(resource_limits, "_FOR_A_MEGABYTE", resource_limits.ResourceBudget())
    assert_refused(cli("check", "run", "-j", jobs), "reading took over 1 s of CPU time")


@pytest.mark.matrix
def test_memory_is_capped(run):
    bomb(run / "rank0.h5", 8_000_000)
    done = trace("check", run, cwd=run)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "GB of memory, far more than a trace of that size needs" in done.stderr


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """Its fingerprints take several chunks."""

    def program(rank):
        rank.weights = {f"weight{number}": noise(number) for number in range(100)}
        healthy(rank, 25)

    return fabricate(tmp_path_factory.mktemp("long"), program, 2).path


@pytest.mark.parametrize("verified_at_once", [0, 1 << 30], ids=["large", "small"])
def test_damage_costs_only_the_steps_after_it(
    cli, long_run, tmp_path, monkeypatch, verified_at_once
):
    monkeypatch.setattr(opening, "_VERIFIED_AT_ONCE", verified_at_once)
    with h5py.File(shutil.copytree(long_run, tmp_path / "run") / "rank1.h5") as file:
        offset = file["fingerprints"].id.get_chunk_info(1).byte_offset
    with (tmp_path / "run/rank1.h5").open("r+b") as file:
        file.seek(offset + 100)
        file.write(bytes(512))
    checked = cli("check", "run", "--format", "json")
    answer = json.loads(checked.out)
    assert (checked.status, answer["findings"]) == (2, [])
    assert answer["warnings"][0].startswith("rank 1 is cut short: run/rank1.h5 cannot be read")
    assert checked.err.endswith("run is damaged, so this answer covers only a part of it\n")
    assert 'errors="1"' in cli("check", "run", "--format", "junit").out
    with opening.verifying_all_rows():
        assert cli("diff", "run").status == 2
        ranks = open_run(tmp_path / "run").ranks
    # A step has 300 new fingerprints, and a chunk 6,553.
    assert [rank.step_count for rank in ranks.values()] == [25, 21]


def test_a_damaged_run_is_not_ok_in_python(make_run):
    whole, damaged = make_run(healthy, 2).path, make_run(healthy, 2).path
    (damaged / "rank1.h5").write_bytes(b"")
    verdict = ranktrace.check(damaged)
    assert (verdict.ok, verdict.findings) == (False, [])
    assert not ranktrace.check(whole, against=damaged).ok
    for sides in ([damaged], [whole, damaged], [damaged / "rank0", damaged / "rank1"]):
        with pytest.raises(ranktrace.TraceError, match=r"rank1\.h5 cannot be read"):
            ranktrace.diff(*sides)


def test_a_damaged_file_of_tensors_costs_only_those(tmp_path):
    shutil.copytree(ROOT / "traces/sample-v1", tmp_path / "b")
    kept = tmp_path / "b/rank0.tensors/kept-000001.h5"
    kept.write_bytes(kept.read_bytes()[:2000])
    run = ranktrace.open_run(tmp_path / "b")
    assert run.tensor("0.weight", step=1, rank=1).shape == (32, 4)
    with pytest.raises(ranktrace.TraceError, match=r"kept-000001\.h5 cannot be read as a trace"):
        run.tensor("0.weight", step=1, rank=0)
    assert "truncated file" in run.warnings[0]


def test_the_tables_are_all_that_is_read(cli, run, tmp_path):
    with h5py.File(run / "rank0.h5", "r+") as file:
        file["later"] = h5py.ExternalLink("other.h5", "anything")
        assert len(file) == len(TABLES) + 1
    assert cli("check", "run").status == 0


def test_some_fuzzing(tmp_path):
    fuzzer = Fuzzer(tmp_path)
    assert "reported" in {fuzzer.case(seed) for seed in range(30)}
