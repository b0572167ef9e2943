"""Replays from snapshots that have shared files, or an environment and a replay buffer."""

import shutil

import pytest

from ranktrace._tracer.format.tensor_files import tensor_files_in
from tests.commands import PROGRAMS, ask, trace

pytestmark = pytest.mark.matrix


@pytest.fixture
def adapters(recorded):
    return recorded(PROGRAMS / "adapters.py", 40, 14, ranks=2, options=("--snapshot-every", 2))


def test_all_snapshots_of_a_frozen_base_take_its_size_once_and_replay(adapters, tmp_path):
    assert len(list(adapters.run.glob("rank*.tensors/snapshot-*.h5"))) == 6
    assert 40e6 < sum(path.stat().st_size for path in adapters.run.rglob("*.h5")) < 48e6
    result = ask("replay", "run", "--step", 13, "-o", tmp_path / "saved", cwd=adapters.folder)
    assert (result["exact"], result["from_step"], result["fallbacks"]) == (True, 12, [])
    (snapshot,) = tensor_files_in(tmp_path / "saved" / "rank1.tensors")
    snapshot.verify()
    assert snapshot.shared_files()[0].parent == tmp_path / "saved" / "shared"


def test_a_replay_names_a_missing_shared_file_once_and_reruns(adapters, tmp_path):
    shutil.copytree(adapters.run, tmp_path / "run", ignore=shutil.ignore_patterns("shared"))
    done = trace("replay", tmp_path / "run", "--step", 13, cwd=adapters.folder)
    assert done.returncode == 0, done.stderr
    assert " ".join(done.stdout.split()).count("needs its folder 'shared' too") == 1


def test_a_job_without_snapshots_is_told_so_again_when_the_command_ends(recorded):
    options = ("--snapshot-every", 2, "--max-size", "30MB")
    done = recorded(PROGRAMS / "adapters.py", 40, 4, ranks=2, options=options)
    said = " ".join(done.stderr.split())
    reason = "one needs 40.5 MB, and --max-size leaves room for 26.2 MB"
    assert f"no snapshots are taken: {reason}" in said
    assert f"snapshots were not taken, so a replay may have to rerun the job: {reason}" in said


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_reinforcement_learning_replays_from_a_snapshot(recorded, algorithm):
    script = PROGRAMS / "libraries" / "sb3_cartpole.py"
    recording = recorded(script, algorithm, options=("--snapshot-every", 18))
    result = ask("replay", "run", "--step", 46, cwd=recording.folder)
    assert (result["exact"], result["from_step"], result["fallbacks"]) == (True, 36, []), result
