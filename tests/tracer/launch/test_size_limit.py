"""Which data is dropped to keep a launch within --max-size, or by default within the free space."""

import os
import shutil
import time
from types import SimpleNamespace

import pytest

from ranktrace._tracer.format import shared_files
from ranktrace._tracer.format.hdf5.file_image import SIGNATURE
from ranktrace._tracer.format.settings import RecordingSettings
from ranktrace._tracer.format.tensor_files import (
    TensorFilePurpose,
    tensor_files_in,
    write_tensor_file,
)
from ranktrace._tracer.launch.stop_markers import why_no_snapshots
from ranktrace._tracer.launch.supervisor.job import new_launch
from ranktrace._tracer.launch.supervisor.output_folder import make_room
from ranktrace._tracer.launch.supervisor.size_limit import SizeLimiter
from ranktrace._tracer.launch.supervisor.thinning import exponentially_spaced
from ranktrace._tracer.runtime.process.launch_ranks import LaunchRanks
from ranktrace._tracer.runtime.snapshots.claims import Claim, SharedFileClaims

BLOCK = 4096


@pytest.fixture
def launch(tmp_path):
    return tmp_path / "run" / "live" / "launch"


def make(folder, process, *names):
    (tensors := folder / process / "tensors").mkdir(parents=True, exist_ok=True)
    (folder / process / "000000.h5").touch()
    for name in names:
        (tensors / f"{name}.h5").write_bytes(b"x" * BLOCK)


def left(folder, process):
    return [file.path.stem for file in tensor_files_in(folder / process / "tensors")]


def snapshots(*steps):
    return [f"snapshot-{step:06}" for step in steps]


def limiter(launch, blocks, **settings):
    """With room for so many blocks, besides what is left free for writes between two checks."""
    return SizeLimiter(launch, RecordingSettings(max_size=int(blocks * BLOCK * 8 / 7), **settings))


def shared(letter, blocks):
    return shared_files.shared_name(letter * 32, blocks * BLOCK)


def claims_of(launch, process):
    make(launch, process)
    claims = SharedFileClaims(launch.parent.parent, launch / process / "tensors", lambda: None)
    claims._began = 0  # as if all ranks had begun before any claim
    return claims


def take(launch, process, step, *names, finish=True):
    """Take a snapshot as a rank does. Its own file has one block."""
    claims = claims_of(launch, process)
    claims.announce(step, list(names))
    for name in names:
        if claims.claim(name, can_write=True) == Claim.THIS_RANK and finish:
            content = SIGNATURE.ljust(shared_files.size_in_name(name), b"x")
            (claims.folder / name).write_bytes(content)
    if finish:
        make(launch, process, *snapshots(step))


def shared_left(folder):
    return {path.name for path in folder.rglob("shared-*")}


def with_disk_of(blocks, launch, monkeypatch):
    def usage(_):
        files = {
            path.stat().st_ino: path.stat().st_size for path in launch.parents[1].rglob("*.h5")
        }
        return SimpleNamespace(free=blocks * BLOCK - sum(files.values()))

    monkeypatch.setattr(shutil, "disk_usage", usage)


def test_spacing_grows_with_age_however_often_it_is_thinned():
    kept = set()
    for step in range(1, 1001):
        kept = exponentially_spaced([*kept, step])
    assert {512, 768, 896, 960, 992, 1000} <= kept
    assert len(kept) == 10


def test_with_little_room_only_the_newest_two_that_every_rank_has_stay(launch):
    make(launch, "a", *snapshots(4, 8, 12, 16, 20))
    make(launch, "b", *snapshots(4, 8, 12, 16))
    limiter(launch, 5.5).keep_limit()
    assert left(launch, "a") == snapshots(12, 16, 20)
    assert left(launch, "b") == snapshots(12, 16)


def test_one_ranks_black_box_pins_the_snapshot_of_all(launch):
    make(launch, "a", *snapshots(4, 8, 12, 16, 20), "blackbox-000009")
    make(launch, "b", *snapshots(4, 8, 12, 16, 20))
    limiter(launch, 7.5).keep_limit()
    assert left(launch, "b") == snapshots(8, 16, 20)


def test_the_oldest_kept_tensors_go_last(launch):
    make(launch, "a", *snapshots(4, 8, 12), "kept-000001", "kept-000002", "kept-000003")
    limiter(launch, 4.5).keep_limit()
    assert left(launch, "a") == ["kept-000002", "kept-000003", *snapshots(8, 12)]


def test_the_limit_takes_even_the_newest_tensors_and_those_of_a_failure_last(launch):
    make(launch, "a", *snapshots(8, 16, 20), "kept-000020", "blackbox-000009")
    assert limiter(launch, 2.5).keep_limit()
    assert left(launch, "a") == ["blackbox-000009", *snapshots(8)]


def test_thinning_deletes_a_shared_file_with_the_last_snapshot_that_needs_it(launch):
    for step, letter in [(4, "1"), (8, "2"), (12, "3"), (16, "4")]:
        for process in "ab":
            take(launch, process, step, shared("f", 10), shared(letter, 1))
    limiter(launch, 16.5).keep_limit()
    assert left(launch, "a") == left(launch, "b") == snapshots(12, 16)
    assert shared_left(launch.parent) == {shared("f", 10), shared("3", 1), shared("4", 1)}


def test_a_launch_cannot_delete_what_another_launch_needs(launch):
    other = launch.with_name("other")
    take(launch, "a", 4, shared("f", 10))
    take(other, "b", 4, shared("f", 10))
    limiter(launch, 5).keep_limit()
    assert shared_left(launch) == set()
    assert shared_files.is_whole(other / "b" / "tensors" / shared("f", 10))


def test_a_file_that_a_rank_asks_for_just_as_it_is_being_deleted_stays(launch, monkeypatch):
    take(launch, "a", 4, shared("f", 10))
    claims = claims_of(launch, "a")
    claims.withdraw(4, [])
    rename = os.rename

    def ask_and_rename(source, target):
        monkeypatch.setattr(os, "rename", rename)
        claims.announce(8, [shared("f", 10)])
        assert claims.claim(shared("f", 10), can_write=True) == Claim.SETTLED
        rename(source, target)

    monkeypatch.setattr(os, "rename", ask_and_rename)
    limiter(launch, 100).keep_limit()
    assert claims.is_announced(8)
    assert shared_files.is_whole(claims.folder / shared("f", 10))


def test_a_snapshot_that_is_not_whole_yet_does_not_displace_whole_ones(launch):
    for step, letter in [(5, "1"), (7, "2")]:
        take(launch, "a", step, shared(letter, 1))
        take(launch, "b", step, shared(letter, 1))
    take(launch, "a", 9, shared("3", 1), finish=False)  # it claims the file, and is killed
    take(launch, "b", 9, shared("3", 1))
    limiter(launch, 100).keep_limit()
    assert left(launch, "b") == snapshots(5, 7, 9)


def test_a_restarted_rank_writes_the_file_that_a_killed_one_had_claimed(launch):
    take(launch, "killed", 4, shared("f", 1), finish=False)
    os.utime(launch / "killed" / "tensors" / shared("f", 1), (0, os.stat(launch).st_mtime - 1))
    make(launch, "new")
    claims = SharedFileClaims(launch.parent.parent, launch / "new" / "tensors", lambda: None)
    assert claims.claim(shared("f", 1), can_write=True) == Claim.THIS_RANK


def test_the_shards_of_all_ranks_of_one_command_count_and_replicas_count_once(launch):
    """As with `trace record -- srun`, where no rank knows how many share the limit."""
    for process in "0123":
        take(launch, process, 4, shared("f", 10))
    size_limit = limiter(launch, 20)
    size_limit.keep_limit()
    assert why_no_snapshots(launch) is None
    for process in "0123":
        take(launch, process, 8, shared(process, 10), finish=False)
    size_limit.keep_limit()
    assert why_no_snapshots(launch) == "one needs 164 kB, and --max-size leaves room for 81.9 kB"
    assert (left(launch, "0"), shared_left(launch.parent)) == (snapshots(4), {shared("f", 10)})


def test_a_ranks_share_goes_by_the_ranks_of_its_own_command(launch, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "128")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr("ranktrace._tracer.runtime.process.launch_ranks._WAIT_SECONDS", 60)
    make(launch.with_name("other"), "x")
    make(launch, "a")
    ranks = LaunchRanks(launch)
    assert ranks.count() == 1
    for process in range(15):
        make(launch, str(process))
    assert ranks.count() == 16


def test_where_only_one_fits_it_is_the_one_before_a_failure(launch):
    take(launch, "a", 4, shared("1", 10))
    make(launch, "a", "blackbox-000006")
    take(launch, "a", 8, shared("2", 10), finish=False)
    limiter(launch, 15).keep_limit()
    assert (left(launch, "a")[1:], shared_left(launch)) == (snapshots(4), {shared("1", 10)})


@pytest.mark.parametrize(
    ("disk", "steps"), [(1000, [16, 24, 28]), (50, [24, 28]), (30, [28]), (20, [])]
)
def test_by_default_snapshots_go_by_their_size_and_leave_as_much_free_as_they_take(
    launch, monkeypatch, disk, steps
):
    with_disk_of(disk, launch, monkeypatch)
    size_limit = limiter(launch, 1, max_size_is_default=True)  # the events have room for one block
    for step, letter in [(8, "1"), (16, "2"), (24, "3"), (28, "4")]:
        take(launch, "a", step, shared(letter, 10))
        size_limit.keep_limit()
    assert left(launch, "a") == snapshots(*steps)
    assert (why_no_snapshots(launch) is None) == bool(steps)


def test_by_default_the_commands_that_share_a_disk_share_its_free_space(launch, monkeypatch):
    with_disk_of(60, launch, monkeypatch)
    for folder, letters in [(launch, "12"), (launch.with_name("other"), "34")]:
        for step, letter in zip((4, 8), letters, strict=True):
            take(folder, "a", step, shared(letter, 10))
    size_limit = limiter(launch, 1, max_size_is_default=True)
    size_limit.keep_limit()
    size_limit.keep_limit()  # the other command has not done its part yet
    assert left(launch, "a") == snapshots(8)


def end_long_ago(process):
    (process / "heartbeat").touch()
    os.utime(process / "heartbeat", (0, time.time() - 1000))


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_snapshot_whose_writer_is_dead_does_not_displace_the_only_whole_one(launch, has_ended):
    take(launch, "a", 4, shared("1", 10))
    take(launch, "a", 8, shared("2", 10), finish=False)
    if not has_ended:
        end_long_ago(launch / "a")
    limiter(launch, 15).keep_limit(has_ended=has_ended)
    assert (left(launch, "a"), shared_left(launch)) == (snapshots(4), {shared("1", 10)})


@pytest.mark.parametrize("step", [4, 64])
def test_after_a_restart_the_live_attempt_gets_the_room_for_one(launch, step):
    take(launch, "host-1-1", 64, shared("1", 10))
    end_long_ago(launch / "host-1-1")
    live = f"host-2-{time.time_ns()}"
    take(launch, live, step, shared("2", 10))
    limiter(launch, 15).keep_limit()
    assert (left(launch, live), shared_left(launch.parent)) == (snapshots(step), {shared("2", 10)})
    assert why_no_snapshots(launch) is None


def finish_an_attempt(run, needs_by_step):
    (run / "shared").mkdir(parents=True)
    (run / "rank0.h5").touch()
    os.utime(run / "rank0.h5", (0, 0))
    for step, names in needs_by_step.items():
        index = {"shared": dict.fromkeys(names, ())}
        write_tensor_file(run / "rank0.tensors", TensorFilePurpose.SNAPSHOT, step, index, [])
        for name in names:
            (run / "shared" / name).write_bytes(SIGNATURE.ljust(shared_files.size_in_name(name)))


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize(("disk", "letters"), [(200, "f123"), (75, "f23"), (55, "f3")])
def test_by_default_earlier_launches_count_and_make_room(
    launch, monkeypatch, is_killed, disk, letters
):
    run = launch.parent.parent
    earlier = {4: [shared("f", 10), shared("1", 10)], 8: [shared("f", 10), shared("2", 10)]}
    if is_killed:
        for step, names in earlier.items():
            take(launch.with_name("killed"), "a", step, *names)
        end_long_ago(launch.with_name("killed") / "a")
    else:
        finish_an_attempt(run, earlier)
    take(launch, "a", 4, shared("f", 10), shared("3", 10))
    with_disk_of(disk, launch, monkeypatch)
    limiter(launch, 1, max_size_is_default=True).keep_limit()
    assert shared_left(run) == {shared(letter, 10) for letter in letters}
    assert left(launch, "a") == snapshots(4)


def test_force_deletes_the_shared_files_and_nothing_else_in_their_folder(tmp_path):
    finish_an_attempt(tmp_path, {4: [shared("f", 1)]})
    (tmp_path / "shared" / "notes.txt").touch()
    make_room(tmp_path, new_launch(["true"], {}, RecordingSettings()), force=True)
    assert [path.name for path in (tmp_path / "shared").iterdir()] == ["notes.txt"]
