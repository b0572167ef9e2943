"""Who can read a run and what is made from it, and what a pack says about random draws."""

import json
import os
import stat
import tarfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._replay.planning import redacted
from ranktrace._replay.planning.plan import ReplayOptions, make_plan
from ranktrace._tracer.format.capsule_file import write_capsule
from ranktrace._tracer.format.filesystem.permissions import EVERYONE, GROUP, OWNER, mode_for_copy
from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.format.maintenance.compact import compact
from ranktrace._tracer.format.maintenance.concatenate import EventRange, concatenate
from ranktrace._tracer.format.maintenance.drop_detail import drop_detail
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.vocabulary import Phase
from ranktrace._tracer.format.writing.writer import Writer
from ranktrace._tracer.runtime.writing.source_copies import SourceCopier
from tests.cli.test_pack import add_snapshot
from tests.commands import trace
from tests.fabricate import healthy
from tests.sharing import all_bytes, unpacked


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "expected"),
    [
        (0o644, 0o755, EVERYONE),
        (0o600, 0o755, OWNER),
        (0o644, 0o700, OWNER),
        (0o640, 0o755, GROUP),
        (0o644, 0o750, GROUP),
    ],
)
def test_a_copy_is_limited_by_the_file_and_its_folders(tmp_path, file_mode, folder_mode, expected):
    (folder := tmp_path / "project").mkdir(folder_mode)
    (file := folder / "train.py").touch(file_mode)
    (tmp_path / "link.py").symlink_to(file)
    assert mode_for_copy(file, tmp_path / "run") == expected
    assert mode_for_copy(tmp_path / "link.py", tmp_path / "run") == expected
    if file_mode == 0o644:  # the folder guards a copy inside it as well
        assert mode_for_copy(file, folder / "run") == EVERYONE


@pytest.mark.parametrize(("source_mode", "expected"), [(0o644, 0o644), (0o600, 0o600)])
def test_a_trace_stays_as_private_as_its_source(tmp_path, source_mode, expected):
    (script := tmp_path / "train.py").touch(source_mode)
    writer = Writer(process := tmp_path / "process", largest_segment=20_000)

    def fill(last_segment):
        while not (process / last_segment).exists():
            writer.add_event("log", Phase.INSTANT, 0)
            writer.commit()

    fill("000001.h5")
    SourceCopier(writer).keep_files_of("log", ((str(script), 1, "<module>"),))
    fill("000003.h5")
    writer.close()
    segments = sorted(process.iterdir())
    drop_detail(TraceFile(process), segments[1])
    compact(Tables(process), finished := tmp_path / "rank0.h5", {})
    concatenate([EventRange(Tables(finished), 0, 5)], joined := tmp_path / "joined.h5", {})
    assert set(map(mode_of, [*segments, finished, joined])) == {expected}


def test_whole_tensors_are_the_owners_alone(cli, make_run, tmp_path):
    run = make_run(healthy).path
    add_snapshot(run)
    write_capsule(tmp_path / "step.h5", b"{}", np.zeros(1, FINGERPRINT), [b"data"])
    for name in ("a.tar", "a.zip"):
        cli("pack", run, "--tensors", "-o", name)
    files = [*(run / "rank0.tensors").iterdir(), "step.h5", "a.tar", "a.zip"]
    assert set(map(mode_of, files)) == {0o600}
    with tarfile.open("a.tar") as tar, zipfile.ZipFile("a.zip") as zipped:
        assert [entry.mode for entry in tar] == [0o644, 0o600]
        assert [entry.external_attr >> 16 & 0o777 for entry in zipped.filelist] == [0o644, 0o600]


@pytest.mark.parametrize("private", [None, "file", "folder", "good run"])
def test_what_is_made_from_a_run_is_as_private_as_the_run(cli, make_run, tmp_path, private):
    run, good = make_run(healthy).path, make_run(healthy).path
    paths = {"file": run / "rank0.h5", "folder": run.parent, "good run": good / "rank0.h5"}
    if private:
        paths[private].chmod(0o700)
    (tmp_path / "out").mkdir()
    for name in ("out/a.html", "out/a.md"):
        assert cli("report", run, "--against", good, "-o", name).status == 0
    if private != "good run":
        assert cli("pack", run, "--source", "-o", "out/a.tar").status == 0
        assert cli("export", run, "-o", "out/a.json").status == 0
    assert set(map(mode_of, (tmp_path / "out").iterdir())) == {0o600 if private else 0o644}


def test_only_a_pack_with_tensors_has_the_entropy_and_large_seeds(cli, make_run, tmp_path):
    entropy, seed = "5f0c" * 8, 8_675_309_123_456

    def program(rank):
        rank.writer.add_note("process", {"started": 1e9, "founder": {"entropy": entropy}})
        rank.event("seed", "torch", 3, seed=seed)
        rank.event("seed", "numpy", 4, seed=42)
        healthy(rank)

    run = make_run(program, 2, entropy=entropy, cwd=str(tmp_path)).path
    cli("pack", run, "-o", "plain.tar", "--source")
    cli("pack", run, "-o", "whole.tar", "--tensors")
    plain, whole = unpacked(tmp_path / "plain.tar"), unpacked(tmp_path / "whole.tar")
    for word in (entropy.encode(), b"%d" % seed):
        assert (word in all_bytes(plain), word in all_bytes(whole)) == (False, True)
    packed = open_run(plain)
    for rank in packed.ranks.values():
        assert [event.details["seed"] for event in rank.of_kind("seed")] == [-1, 42]
    assert json.loads(cli("diff", plain, run, "--format", "json").out)["setup"] == []
    notes = redacted.notes_on_missing_parts(make_plan(packed, 1, None, ReplayOptions()))
    assert any("lacks the seeds" in note for note in notes)


DRAW = """\
import ctypes, os, random, threading
def draw():
    os.write(1, b"%r\\n" % random.Random().random())
def in_child(fork):
    if (pid := fork()) == 0:
        draw()
        os._exit(0)
    os.waitpid(pid, 0)
in_child(ctypes.PyDLL(None).fork)
threads = [threading.Thread(target=in_child, args=[os.fork]) for _ in range(2)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
draw()
"""


def test_no_two_processes_draw_alike_even_after_the_command(tmp_path):
    (tmp_path / "draw.py").write_text(DRAW)
    later = "until [ -e go ]; do sleep 0.1; done; python draw.py; python draw.py; touch done"
    job = f"python draw.py > during; ({later}) > later 2>&1 &"
    trace("record", "-o", "run", "--", "sh", "-c", job, cwd=tmp_path)
    (tmp_path / "go").touch()
    deadline = time.monotonic() + 60
    while not (tmp_path / "done").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    draws = ((tmp_path / "during").read_text() + (tmp_path / "later").read_text()).split()
    assert len(set(map(float, draws))) == 12
    assert not (tmp_path / "run").exists()
