"""Which data is dropped to keep a launch within --max-size."""

from ranktrace._tracer.launch.supervisor.size_limit import SizeLimiter, exponentially_spaced


def make(folder, process, *names, size=4096):
    (tensors := folder / process / "tensors").mkdir(parents=True, exist_ok=True)
    (folder / process / "000000.h5").touch()
    for name in names:
        (tensors / f"{name}.h5").write_bytes(b"x" * size)


def left(folder, process):
    return sorted(path.stem for path in (folder / process / "tensors").iterdir())


def snapshots(*steps):
    return [f"snapshot-{step:06}" for step in steps]


def test_spacing_grows_with_age_however_often_it_is_thinned():
    kept = set()
    for step in range(1, 1001):
        kept = exponentially_spaced([*kept, step])
    assert {512, 768, 896, 960, 992, 1000} <= kept
    assert len(kept) == 10


def test_without_room_only_the_newest_two_that_every_rank_has_stay(tmp_path):
    make(tmp_path, "a", *snapshots(4, 8, 12, 16, 20))
    make(tmp_path, "b", *snapshots(4, 8, 12, 16))
    SizeLimiter(tmp_path, 1000).tidy()
    assert left(tmp_path, "a") == snapshots(12, 16, 20)
    assert left(tmp_path, "b") == snapshots(12, 16)


def test_one_ranks_black_box_pins_the_snapshot_of_all(tmp_path):
    make(tmp_path, "a", *snapshots(4, 8, 12, 16, 20), "blackbox-000009")
    make(tmp_path, "b", *snapshots(4, 8, 12, 16, 20))
    SizeLimiter(tmp_path, 1000).tidy()
    assert left(tmp_path, "b") == snapshots(8, 16, 20)


def test_the_oldest_kept_tensors_go_last(tmp_path):
    make(tmp_path, "a", *snapshots(4, 8, 12), "kept-000001", "kept-000002", "kept-000003")
    SizeLimiter(tmp_path, 4.5 * 4096).tidy()
    assert left(tmp_path, "a") == ["kept-000002", "kept-000003", *snapshots(8, 12)]


def test_the_limit_takes_even_the_newest_tensors_and_those_of_a_failure_last(tmp_path):
    make(tmp_path, "a", *snapshots(8, 16, 20), "kept-000020", "blackbox-000009")
    assert SizeLimiter(tmp_path, 2.5 * 4096).keep_limit()
    assert left(tmp_path, "a") == ["blackbox-000009", *snapshots(8)]
