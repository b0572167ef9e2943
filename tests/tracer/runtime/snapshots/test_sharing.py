"""Large tensors are stored and copied once, and every snapshot still holds its own rank's state."""

import shutil
import tarfile

import pytest

import ranktrace
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.stored import stored_steps
from ranktrace._tracer.format.errors import Unreadable
from ranktrace._tracer.format.tensor_files import tensor_files_in
from tests.snapshots import BASE_BYTES, TRAINED_BYTES, LargeStateRun

ON_TWO_RANKS = {
    "host": ("replicas", "diverged", "without_links"),
    "stand-in": ("replicas", "diverged", "clamped", "changed_once", "graphed"),
}
ON_ONE_RANK = {
    "host": ("memory_runs_out", "room_for_one", "little_memory"),
    "stand-in": ("little_memory", "ahead", "prefetched"),
}
on_both = pytest.mark.parametrize(
    "device", ["host", pytest.param("stand-in", marks=pytest.mark.matrix)]
)


@pytest.fixture
def situation(ran):
    def run(name, device="host"):
        if name in ON_TWO_RANKS[device]:
            return LargeStateRun(ran("large_state", device, *ON_TWO_RANKS[device], ranks=2), name)
        return LargeStateRun(ran("large_state", device, *ON_ONE_RANK[device]), name)

    return run


@on_both
def test_replicas_and_frozen_tensors_are_stored_and_copied_once(situation, device):
    run = situation("replicas", device)
    run.assert_true_snapshots([8, 12])  # that of step 4 was thinned out
    assert run.shared_bytes == BASE_BYTES + 2 * TRAINED_BYTES
    assert run.copied_bytes == BASE_BYTES + 3 * TRAINED_BYTES
    assert sorted(path.name for path in run.path.iterdir() if path.is_dir()) == [
        "rank0.tensors",
        "rank1.tensors",
        "shared",
    ]
    for rank in open_run(run.path).ranks.values():
        assert [event.details.get("step") for event in rank.of_kind("snapshot")] == [4, 8, 12]


@on_both
def test_a_replica_that_differs_in_one_bit_is_stored_as_it_is(situation, device):
    run = situation("diverged", device)
    run.assert_true_snapshots([4, 8])
    ours, theirs = (facts["digests"]["8"] for facts in run.facts)
    assert ours["weights/Sequential/base.2.weight"] != theirs["weights/Sequential/base.2.weight"]


def test_without_hard_links_each_rank_copies_its_own_and_the_finished_run_has_them_once(situation):
    run = situation("without_links")
    run.assert_true_snapshots([4, 8])
    assert run.shared_bytes == run.copied_bytes / 2 == BASE_BYTES + 2 * TRAINED_BYTES


@pytest.mark.matrix
def test_a_tensor_that_changes_after_each_update_is_copied_at_the_boundary(situation):
    situation("clamped", "stand-in").assert_true_snapshots([4, 8])


@pytest.mark.matrix
def test_a_late_copy_of_a_changed_tensor_is_never_stored_and_is_made_up_for(situation):
    run = situation("changed_once", "stand-in")
    assert [stored_steps(rank).snapshots for rank in open_run(run.path).ranks.values()] == [
        [16, 20]
    ] * 2
    run.assert_true_snapshots([16, 20], but_for=[10])
    reasons = []
    for rank in open_run(run.path).ranks.values():
        reasons += [event.details.get("reason") for event in rank.of_kind("snapshot")]
    assert reasons.count("weights/Sequential/head.weight changed before it was copied") == 1


@pytest.mark.matrix
def test_replicas_are_copied_before_a_graph_that_holds_the_update_and_not_in_its_capture(situation):
    situation("graphed", "stand-in").assert_true_snapshots([4, 8])


def test_a_tensor_that_is_being_written_does_not_cost_the_snapshot(situation):
    run = situation("prefetched", "stand-in")
    run.assert_true_snapshots([4, 8])
    assert run.snapshots()[8].load("variables/prefetched/next_batch").min() > 0


def test_a_host_that_is_far_ahead_does_not_wait_and_does_not_copy_the_frozen_base_again(situation):
    run = situation("ahead", "stand-in")
    run.assert_true_snapshots([4, 8])
    assert run.copied_bytes == BASE_BYTES + 2 * TRAINED_BYTES


@on_both
def test_a_frozen_base_that_is_larger_than_the_memory_is_copied_in_turns(situation, device):
    run = situation("little_memory", device)
    run.assert_true_snapshots([4, 8])
    assert max(run.facts[0]["copied"]) <= 10e6
    assert run.facts[0]["pinned"] < 11e6 < BASE_BYTES


def test_memory_is_asked_for_before_each_snapshot_and_a_lack_is_told_again_at_the_end(situation):
    run = situation("memory_runs_out")
    run.assert_true_snapshots([4, 12])
    skipped, at_the_end = (line for line in run.messages if "can spare 500 kB" in line)
    assert skipped.startswith("trace: a snapshot is skipped: a rank needs 2.1 MB more host memory")
    assert at_the_end.startswith("trace: snapshots were not taken")
    events = open_run(run.path).rank(0).of_kind("snapshot")
    assert [event.step for event in events if event.details.get("fits") is False] == [8, 16]


def test_one_snapshot_is_kept_where_two_do_not_fit(situation):
    run = situation("room_for_one")
    run.assert_true_snapshots([12])
    assert sum(path.stat().st_size for path in run.path.rglob("*.h5")) < 28e6
    assert stored_steps(open_run(run.path).rank(0)).dropped_detail == []


def test_shared_tensors_can_be_read_by_name_and_by_their_owner_alone(situation):
    run = situation("diverged")
    stored = run.snapshots(1)[8].load("weights/Sequential/head.weight")
    read = ranktrace.open_run(run.path).tensor("head.weight", step=8, role="weight", rank=1)
    assert (read == stored).all()
    assert {path.stat().st_mode & 0o777 for path in (run.path / "shared").iterdir()} == {0o600}


def test_a_pack_has_each_shared_file_once_and_only_with_tensors(situation, cli, tmp_path):
    run = situation("replicas")
    for options, expected in [((), 0), (("--tensors",), run.shared_bytes)]:
        done = cli("pack", run.path, "-o", "pack.tar", "--force", *options)
        assert (done.status, done.err) == (0, "")
        with tarfile.open("pack.tar") as archive:
            shared = [each for each in archive if "/shared/" in each.name]
            archive.extractall(tmp_path / "unpacked", filter="data")
        assert sum(each.size for each in shared) >> 20 << 20 == expected
    assert {each.mode for each in shared} == {0o600}
    run.path = tmp_path / "unpacked" / "replicas"
    run.assert_true_snapshots([8, 12])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing, .* needs its folder 'shared' too"),
        (lambda path: path.write_bytes(b""), "is not whole; the rank that was to write it"),
    ],
)
def test_a_lost_shared_file_gives_one_message_for_all_snapshots(
    situation, cli, tmp_path, damage, message
):
    copy = shutil.copytree(situation("replicas").path, tmp_path / "copy")
    damage(max((copy / "shared").iterdir(), key=lambda path: path.stat().st_size))
    messages = set()
    for file in tensor_files_in(copy / "rank0.tensors") + tensor_files_in(copy / "rank1.tensors"):
        with pytest.raises(Unreadable, match=message) as error:
            file.verify()
        messages.add(str(error.value))
    assert len(messages) == 1
    assert stored_steps(open_run(copy).rank(0)).snapshots == []
    assert cli("pack", copy, "-o", "pack.tar", "--tensors").err.count("left out") == 1


def test_damage_inside_a_shared_file_is_found(situation, tmp_path):
    copy = shutil.copytree(situation("replicas").path, tmp_path / "copy")
    snapshot = tensor_files_in(copy / "rank0.tensors")[0]
    snapshot.verify()
    with snapshot.shared_files()[0].open("r+b") as file:
        file.seek(500_000)
        file.write(b"damage")
    with pytest.raises(Unreadable, match="fails its checksum"):
        snapshot.verify()
