"""Each node of a job finishes by itself, at any moment of what the others and readers do."""

import itertools
import os
import time
from dataclasses import asdict

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._tracer.format.hdf5.datasets import Hdf5File
from ranktrace._tracer.format.settings import RecordingSettings
from ranktrace._tracer.format.vocabulary import Note
from ranktrace._tracer.launch.supervisor.job import new_launch
from ranktrace._tracer.launch.supervisor.launch_folder import LaunchFolder
from tests.fabricate import FabricatedRank, healthy

RANKS = 3


def claim(run):
    return LaunchFolder(run, new_launch(["python", "train.py"], {}, RecordingSettings(), "job"))


def node(run, number):
    recording = claim(run)
    rank = FabricatedRank(recording.folder / "process", number, RANKS)
    identity = {"rank": number, "world_size": RANKS, "from_process_group": True, "restarts": 0}
    rank.writer.add_note(Note.RANK, identity)
    rank.writer.add_note(Note.PROCESS, {"started": number})
    rank.writer.add_note(Note.LAUNCH, asdict(recording.launch))
    rank.writer.add_note(Note.GROUP + "0", {"ranks": rank.world, "backend": "gloo"})
    healthy(rank, steps=2)
    rank.writer.commit()
    rank.writer.close()
    (heartbeat := recording.folder / "process/heartbeat").touch()
    os.utime(heartbeat, (time.time() + 60,) * 2)  # so that the nodes are seen to have met
    return recording


def interrupted(work, finishing):
    """`finishing` has the node that finishes just before each such listing or read of `work`."""
    moments, is_finishing = itertools.count(), False

    def preceded(call):
        def after_finishing(*arguments):
            nonlocal is_finishing
            if not is_finishing and (recording := finishing.pop(next(moments), None)):
                is_finishing = True
                recording.finish(0)
                is_finishing = False
            return call(*arguments)

        return after_finishing

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "scandir", preceded(os.scandir))
        patch.setattr(Hdf5File, "read", preceded(Hdf5File.read))
        return work()


def at_each_moment(folder, work, *, every=1):
    """Yields the run and the result of `work` on the last node, during which the first finished."""
    for moment in itertools.count(step=every):
        run = folder / str(moment)
        nodes = [node(run, number) for number in range(RANKS)]
        finishing = {moment: nodes[0]}
        result = interrupted(lambda: work(nodes[-1]), finishing)  # noqa: B023
        if moment in finishing:
            assert moment > 5
            return
        yield run, result


def test_while_another_finishes(tmp_path):
    for run, _ in at_each_moment(tmp_path, lambda last: last.finish(0)):
        assert sorted(path.name for path in run.iterdir()) == ["live", "rank0.h5", "rank2.h5"]


def test_while_another_begins(tmp_path):
    for run, late in at_each_moment(tmp_path, lambda last: claim(last.run)):
        assert late.folder.is_dir()
        assert (run / "rank0.h5").exists()


def test_while_the_run_is_opened(tmp_path):
    for _, run in at_each_moment(tmp_path, lambda last: open_run(last.run), every=2):
        assert (list(run.ranks), run.attempts, run.damage) == ([0, 1, 2], [0], [])


def test_one_after_another_while_a_command_reads(tmp_path, cli, monkeypatch):
    nodes = [node(tmp_path / "run", number) for number in range(RANKS)]

    def then_one_finishes(*arguments):
        run = open_run(*arguments)
        if nodes:
            nodes.pop().finish(0)
        return run

    monkeypatch.setattr("ranktrace._analyzer.trace.opening.open_run", then_one_finishes)
    done = cli("show", "run")
    assert (done.status, done.err, nodes) == (0, "", [])
    assert done.out.startswith("run: 3 ranks, 2 steps, complete")


def test_a_job_that_ends_after_it_was_opened_does_not_look_killed(tmp_path):
    nodes = [node(tmp_path / "run", number) for number in range(RANKS)]
    run = open_run(tmp_path / "run")
    run.hang_after = 1e10
    assert check(run).findings == []  # which leaves its rows in memory
    for recording in nodes:
        recording.finish(0)
    assert (run.status, check(run).findings) == ("running", [])
    assert open_run(run.path).status == "complete"
