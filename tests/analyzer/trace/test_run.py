import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run
from tests.fabricate import fabricate, healthy


def ending_with(*events, exits=False):
    def program(rank):
        rank.step(0)
        rank.exits = exits
        for kind, subject, details in events:
            rank.event(kind, subject, **details)

    return program


ERROR = ("exception", "ValueError", {"message": "bad"})
INTERRUPT = ("exception", "KeyboardInterrupt", {"message": ""})


@pytest.mark.parametrize(
    ("program", "exit_status", "expected"),
    [
        (ending_with(exits=True), 0, "complete"),
        (ending_with(), 0, "complete"),  # os._exit(0)
        (ending_with(exits=True), -6, "complete"),  # gloo aborts after the script has ended
        (ending_with(ERROR, exits=True), 1, "crashed"),
        (ending_with(("exit", "", {"status": 3})), 3, "crashed"),
        (ending_with(), -11, "crashed"),
        (ending_with(INTERRUPT, exits=True), -2, "killed"),
        (ending_with(), -9, "killed"),
        (ending_with(), 137, "killed"),
        (ending_with(), None, "killed"),
    ],
)
def test_status(make_run, program, exit_status, expected):
    assert make_run(program, exit_status=exit_status).status == expected


def test_a_missing_or_unreadable_rank_is_a_warning(make_run):
    path = make_run(healthy, 3).path
    (path / "rank1.h5").unlink()
    (path / "rank2.h5").write_bytes(b"not HDF5")
    unreadable, missing = open_run(path).warnings
    assert "rank2.h5 cannot be read" in unreadable
    assert missing == "there is no trace of ranks 1-2"


def test_the_default_attempt_is_the_last_that_trained(tmp_path):
    fabricate(tmp_path, lambda rank: healthy(rank, 2), attempt=0)
    fabricate(tmp_path, lambda rank: healthy(rank, 3), attempt=1)
    fabricate(tmp_path, lambda rank: None, attempt=2)
    run = open_run(tmp_path / "run")
    assert (run.attempt, run.attempts, run.step_count) == (1, [0, 1, 2], 3)
    assert open_run(tmp_path / "run", 0).step_count == 2


def test_models_are_matched_across_ranks_by_construction_not_by_first_use(make_run):
    def program(rank):
        for label, born in zip(["Net", "Net#2"], [1, 2] if rank.number else [2, 1], strict=True):
            rank.event("model", label, born=born)

    run = make_run(program, 2)
    assert [rank.shared_name("Net") for rank in run.ranks.values()] == ["Net#2", "Net"]


def test_a_peer_that_left_no_trace_is_named_and_not_the_error_that_followed(make_run):
    lost = ("exception", "RuntimeError", {"message": "Connection closed by peer"})
    path = make_run(ending_with(lost, exits=True), 2, exit_status=1).path
    (path / "rank0.h5").unlink()
    (finding,) = check(open_run(path)).alarms
    assert finding.remedy.startswith(
        "This only follows from a lost peer. There is no trace of rank 0,"
    )
