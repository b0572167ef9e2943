"""Jobs that hang, crash or are stopped, which cannot share a launch with other programs."""

from dataclasses import replace

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._tracer.format.vocabulary import Note
from tests.commands import PROGRAMS
from tests.fabricate import healthy, lines

CLOSED = "Connection closed by peer"
TIMED_OUT = "Timed out waiting 5000ms for recv operation to complete"
SIZE = {"dtype": "float32", "elements": 4}
SIGTERM, SIGABRT = 143, -6


def stand_still(rank, seconds):
    rank.time_ns += seconds * 10**9
    rank.event("stall", seconds=seconds, threads=[])
    rank.exits = False


def fail(rank, message, kind="RuntimeError", line=20):
    rank.event("exception", kind, line, message=message)
    rank.event("exit", status=1)
    rank.exits = False


def enter(rank, backend, operation="all_reduce", line=20, **details):
    """With NCCL the call returns at once, and the rank blocks later, where no event shows it."""
    call = rank.begin("collective", operation, line, **SIZE, **details)
    if backend == "nccl":
        rank.end(call, "collective")
    rank.exits = False
    return call


def evaluate(rank, seconds):
    for _ in range(seconds // 4):
        rank.time_ns += 4 * 10**9
        rank.forward("held out", line=30, grad=False, training=False)
    rank.exits = False


def summary(found):
    return [(each.rule, each.severity, each.step, list(each.blame)) for each in found]


backends = pytest.mark.parametrize("backend", ["gloo", "nccl"])


@backends
@pytest.mark.parametrize(("seconds", "severity"), [(60, "info"), (700, "error")])
def test_a_rank_that_is_stuck_elsewhere(findings, backend, seconds, severity):
    def program(rank):
        healthy(rank, 2)
        if rank.number == 1:
            rank.begin("batch", "DataLoader", 8)
        else:
            enter(rank, backend)
        stand_still(rank, seconds)

    found = findings(program, 3, exit_status=SIGTERM)
    assert summary(found) == [("collective-hang", severity, 2, [1])]
    assert lines(found[0]) == [20, 8]


def test_the_watchdog_of_nccl_aborts_a_wait_for_a_living_rank(findings):
    def program(rank):
        healthy(rank, 2)
        if rank.number != 1:
            enter(rank, "nccl")
        stand_still(rank, 60)

    assert summary(findings(program, 3, exit_status=SIGABRT)) == [
        ("collective-hang", "error", 2, [1])
    ]


@pytest.mark.parametrize(("callers", "blame"), [([0], [0]), ([0, 2], [1])])
def test_a_last_call_that_not_all_make(findings, callers, blame):
    def program(rank):
        healthy(rank, 2)
        if rank.number in callers:
            enter(rank, "gloo")
            fail(rank, CLOSED)

    assert summary(findings(program, 3, exit_status=1)) == [("collective-hang", "error", 2, blame)]


@backends
def test_a_ring_in_which_all_receive_first(findings, backend):
    def program(rank):
        healthy(rank, 2)
        call = enter(rank, backend, "recv", peer=(rank.number - 1) % 3, direct=True)
        rank.event("wait", "recv", 20, link=call.seq)
        stand_still(rank, 30)

    assert summary(findings(program, 3, exit_status=SIGTERM)) == [
        ("collective-hang", "error", 2, [])
    ]


def test_receives_that_are_posted_ahead_of_long_work_are_no_circle(findings):
    def program(rank):
        healthy(rank, 2)
        enter(rank, "gloo", "recv", peer=1 - rank.number, direct=True)
        stand_still(rank, 30)

    assert findings(program, 2, exit_status=SIGTERM) == []


@backends
def test_a_job_that_is_killed_mid_step(findings, backend):
    def program(rank):
        healthy(rank, 2)
        rank.forward(rank.number, ddp={})
        rank.exits = False
        if rank.number:
            enter(rank, backend)

    assert findings(program, 3, exit_status=SIGTERM) == []


@pytest.mark.parametrize("ending", ["killed", "interrupted"])
def test_a_job_that_is_stopped_while_rank_zero_evaluates(findings, ending):
    def program(rank):
        healthy(rank, 2)
        if rank.number:
            enter(rank, "gloo", "barrier")
            stand_still(rank, 800)
        else:
            evaluate(rank, 800)
        if ending == "interrupted":
            fail(rank, "", "KeyboardInterrupt")

    assert findings(program, 3, exit_status=SIGTERM) == []


def test_ctrl_c_during_silent_work_is_no_alarm(findings):
    def program(rank):
        healthy(rank, 2)
        if rank.number:
            enter(rank, "gloo", "barrier")
        stand_still(rank, 40)
        fail(rank, "", "KeyboardInterrupt")

    assert summary(findings(program, 3, exit_status=130)) == [("collective-hang", "info", 2, [0])]


def test_peers_that_lose_each_other_as_the_job_is_stopped(make_run):
    def program(rank):
        healthy(rank, 2)
        if rank.number:
            enter(rank, "gloo")
            fail(rank, CLOSED)

    run = make_run(program, 3, exit_status=1)
    for rank in run.ranks.values():
        rank.launch = replace(rank.launch, interrupted=True)
    assert check(run).findings == []


def test_a_timeout_that_strikes_while_rank_zero_evaluates(findings):
    def program(rank):
        healthy(rank, 2)
        if rank.number:
            enter(rank, "gloo", "barrier")
            stand_still(rank, 40)
            fail(rank, TIMED_OUT)
        else:
            evaluate(rank, 40)

    found = findings(program, 3, exit_status=1)
    assert summary(found) == [("collective-hang", "error", 2, [0])]
    assert lines(found[0]) == [20, 30]


@pytest.mark.parametrize(("backend", "seconds"), [("gloo", 0), ("nccl", 0), ("nccl", 600)])
def test_a_rank_vanishes(findings, backend, seconds):
    def program(rank):
        healthy(rank, 2)
        rank.forward(rank.number, line=15, ddp={})
        rank.exits = False
        if rank.number != 1:
            enter(rank, backend)
            if seconds:
                stand_still(rank, seconds)
            if backend == "gloo" and rank.number == 0:
                fail(rank, CLOSED)

    found = findings(program, 3, exit_status=1)
    assert summary(found) == [("rank-died", "error", 2, [1])]
    assert lines(found[0])[0] == 15


def test_the_first_exception_explains_the_peers(findings):
    def program(rank):
        healthy(rank, 2)
        if rank.number == 2:
            fail(rank, "no such column", "KeyError", line=7)
        else:
            enter(rank, "gloo")
            fail(rank, CLOSED)

    found = findings(program, 3, exit_status=1)
    assert summary(found) == [("rank-crashed", "error", 2, [2])]
    assert lines(found[0]) == [7]


@backends
def test_an_extra_call_meets_the_next_steps_all_reduce(findings, backend):
    def program(rank):
        healthy(rank, 2)
        if rank.number == 0:
            enter(rank, backend)
        else:
            rank.forward(rank.number, ddp={})
            rank.backward(2, averaged=True)
        stand_still(rank, 30)

    assert summary(findings(program, 2, exit_status=SIGTERM)) == [
        ("collective-mismatch", "error", 2, [0])
    ]


def on_backend(rank, backend):
    rank.writer.add_note(f"{Note.GROUP}1", {"ranks": rank.world, "backend": backend})
    return {"group": "1", "async": True, "direct": True, **SIZE}


@pytest.mark.parametrize(
    ("backend", "expected"), [("nccl", []), ("gloo", ["async-collective-not-awaited"])]
)
def test_only_nccl_keeps_asynchronous_calls_in_order(findings, backend, expected):
    def program(rank):
        details = on_backend(rank, backend)
        rank.wrap()
        for number in range(3):
            calls = [rank.begin("collective", "all_reduce", 9, **details) for _ in range(2)]
            rank.event("wait", "all_reduce", 9, link=calls[-1].seq)
            rank.step(number)

    assert [finding.rule for finding in findings(program, 2)] == expected


@pytest.mark.parametrize(("backend", "expected"), [("nccl", []), ("gloo", ["collective-hang"])])
def test_only_gloo_matches_sends_by_their_tags(findings, backend, expected):
    def program(rank):
        details = on_backend(rank, backend) | {"peer": 1 - rank.number, "tag": rank.number}
        call = rank.begin("collective", "recv" if rank.number else "send", 9, **details)
        rank.event("wait", line=9, link=call.seq)
        stand_still(rank, 30)

    assert [finding.rule for finding in findings(program, 2, exit_status=SIGTERM)] == expected


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("ending", "rule", "blame"),
    [
        ("crash", "rank-crashed", [1]),
        ("kill", "rank-died", [1]),
        ("mismatch", "collective-mismatch", [0]),
        ("deadlock", "collective-hang", []),
        ("hang", "collective-hang", [0]),
    ],
)
def test_a_real_job_that_ends_badly(recorded, ending, rule, blame):
    run = open_run(recorded(PROGRAMS / "endings.py", ending, ranks=3, fails=True).run)
    (finding,) = check(run).alarms
    assert (finding.rule, finding.step, list(finding.blame)) == (rule, 2, blame)
    assert any(ending in run.source_line(each.location).partition("#")[2] for each in finding.sites)
