"""Claiming and finishing a run's folder, with kills and rivals at the worst moments."""

import itertools
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.stored import tensor_files_of
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.filesystem.locks import locked
from ranktrace._tracer.format.settings import RecordingSettings
from ranktrace._tracer.format.tensor_files import (
    TensorFileEntry,
    TensorFilePurpose,
    write_tensor_file,
)
from ranktrace._tracer.format.vocabulary import Note
from ranktrace._tracer.launch.supervisor import launch_folder
from ranktrace._tracer.launch.supervisor.job import new_launch
from ranktrace._tracer.launch.supervisor.launch_folder import LaunchFolder
from ranktrace._tracer.launch.supervisor.output_folder import reserve_run
from tests.fabricate import FabricatedRank, healthy

CHANGES = ("os.rename", "os.link", "os.mkdir", "os.remove", "os.rmdir")


def claim(run, **options):
    return LaunchFolder(run, new_launch(["python", "train.py"], {}, RecordingSettings()), **options)


def train(recording, ranks=2):
    for number in range(ranks):
        rank = FabricatedRank(folder := recording.folder / f"node-{number}", number, ranks)
        identity = {"rank": number, "world_size": ranks, "from_process_group": True, "restarts": 0}
        rank.writer.add_note(Note.RANK, identity)
        rank.writer.add_note(Note.PROCESS, {"started": number})
        healthy(rank, steps=2)
        rank.writer.commit()
        rank.writer.close()
        tensors = [(TensorFileEntry("weight", {"shape": [1], "dtype": "uint8"}), bytes([number]))]
        write_tensor_file(folder / "tensors", TensorFilePurpose.SNAPSHOT, 1, {}, tensors)


def contents(path):
    run = open_run(path)
    assert (run.warnings, run.attempts) == ([], [0])
    return [
        (rank.step_count, [bundle.load("weight").item() for bundle in tensor_files_of(rank)])
        for rank in run.ranks.values()
    ]


def survives(work, changes):
    """Whether `work` ends, in a child that is killed after so many changes to files."""
    if (child := os.fork()) == 0:
        count = itertools.count()

        def kill(event, _arguments):
            if event in CHANGES and next(count) == changes:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(kill)
            work(0)
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def test_a_kill_between_any_two_moves_of_finishing_loses_nothing(tmp_path):
    for changes in itertools.count():
        train(recording := claim(tmp_path / str(changes)))
        has_ended = survives(recording.finish, changes)
        assert contents(recording.run) == [(2, [0]), (2, [1])], changes
        if has_ended:
            break
    assert changes > 20
    names = sorted(path.name for path in recording.run.iterdir())
    assert names == ["rank0.h5", "rank0.tensors", "rank1.h5", "rank1.tensors"]


def test_ranks_that_outlive_their_command_keep_their_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(launch_folder, "_LINGERING_SECONDS", 0)
    train(recording := claim(tmp_path / "run"))
    with locked(recording.folder / "node-1"):
        with pytest.raises(TraceError, match="ranks outlive the command"):
            recording.finish(-signal.SIGKILL)
        assert open_run(recording.run).status == "running"
        with pytest.raises(TraceError, match="another job is recording"):
            claim(recording.run, force=True)
    assert open_run(recording.run).status == "killed"
    assert contents(recording.run) == [(2, [0]), (2, [1])]


def test_a_rank_that_has_yet_to_lock_its_folder_keeps_it(tmp_path, monkeypatch):
    recording = claim(tmp_path / "run")
    late_rank = recording.folder / "node-1"

    def begin_after_the_search_for_ranks():
        late_rank.mkdir()
        return False

    monkeypatch.setattr(recording, "_compact_processes", begin_after_the_search_for_ranks)
    recording.finish(-signal.SIGKILL)
    assert late_rank.is_dir()


def test_the_folder_of_a_rank_that_died_before_locking_it_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(launch_folder, "_LOCKING_SECONDS", 0.2)
    train(recording := claim(tmp_path / "run"))
    (recording.folder / "node-7").mkdir()
    recording.finish(-signal.SIGKILL)
    assert not recording.folder.exists()


def test_force_replaces_ranks_that_began_after_their_command_had_ended(tmp_path):
    first = claim(tmp_path / "run")
    shutil.rmtree(first.run)
    train(first)
    with pytest.raises(TraceError, match="holds an earlier run"):
        claim(first.run)
    train(second := claim(first.run, force=True), ranks=1)
    second.finish(0)
    assert contents(second.run) == [(2, [0])]


def all_at_once(work, count=8):
    start = threading.Barrier(count)

    def when_all_are_ready():
        start.wait()
        return work()

    with ThreadPoolExecutor(count) as pool:
        return [pool.submit(when_all_are_ready) for _ in range(count)]


def test_default_names_of_the_same_second_differ(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda _: "noon")
    runs = {each.result() for each in all_at_once(lambda: reserve_run("train"), 3)}
    assert runs == {Path("traces", f"noon-train{end}") for end in ("", "-2", "-3")}


def test_of_jobs_that_begin_together_one_gets_the_folder(tmp_path):
    errors = [each.exception() for each in all_at_once(lambda: claim(tmp_path / "run"))]
    assert errors.count(None) == 1
    assert all("another job is recording" in str(error) for error in errors if error)
