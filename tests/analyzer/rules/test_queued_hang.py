"""Hangs on devices, whose hosts have queued further collectives."""

import pytest

from ranktrace._analyzer.distributed.hangs.last_position import last_position
from ranktrace._tracer.format.vocabulary import Note
from tests.fabricate import healthy, lines

SIGTERM = 143


def queue(rank, line, state, group="1", **details):
    rank.writer.add_note(Note.GROUP + group, {"ranks": rank.world, "backend": "nccl"})
    size = {"dtype": "float32", "elements": line}
    with rank.call("collective", "all_reduce", line, group=group, **size, **details) as call:
        call.outcome["queued"] = True
    if state:
        rank.event("progress", "all_reduce", link=call.seq, state=state)
    return call


def job(*calls_by_rank, seconds=700):
    """Each call is a line, how far the device got, and perhaps a group."""

    def program(rank):
        healthy(rank, 2)
        for call in calls_by_rank[rank.number]:
            queue(rank, *call)
        lasts = seconds if isinstance(seconds, int) else seconds[rank.number]
        rank.time_ns += lasts * 10**9
        if lasts:
            rank.event("stall", "", 50, seconds=lasts, threads=[])
        rank.exits = False

    return program


def only(found):
    (finding,) = found
    return finding.rule, finding.severity, list(finding.blame), lines(finding)


def test_the_call_in_which_the_device_stands_is_named_and_not_the_hosts_last(findings, make_run):
    ahead = [(20, "done"), (21, "reached"), (22, None), (23, None)]
    program = job(ahead, [(20, "done"), (21, None), (22, None)], ahead)
    found = findings(program, 3, exit_status=SIGTERM)
    assert only(found) == ("collective-hang", "error", [1], [21])
    assert "rank 1, which has queued it, but its device is stuck in earlier" in found[0].message
    seen = last_position(make_run(program, 3, exit_status=SIGTERM).rank(0))
    assert (seen.place, seen.line.line) == ("inside all_reduce", 21)


def test_groups_in_different_orders_deadlock_though_all_counts_agree(findings):
    program = job([(20, "reached", "1"), (21, None, "2")], [(21, "reached", "2"), (20, None, "1")])
    rule, severity, _, places = only(findings(program, 2, exit_status=SIGTERM))
    assert (rule, severity, sorted(places)) == ("collective-hang", "error", [20, 21])


def test_a_later_call_on_another_group_is_a_consequence(findings):
    program = job([(20, "reached", "2"), (21, "reached", "1"), (22, None, "3")], [])
    assert only(findings(program, 2, exit_status=SIGTERM))[3][0] == 20


@pytest.mark.parametrize(("seconds", "severity"), [(60, "info"), (700, "error")])
def test_nobody_is_blamed_when_all_devices_are_in_the_call(findings, seconds, severity):
    program = job([(20, "reached"), (21, None)], [(20, "reached")], seconds=seconds)
    found = findings(program, 2, exit_status=SIGTERM)
    assert only(found) == ("collective-hang", severity, [], [20])
    assert "never finished" in found[0].message


@pytest.mark.parametrize("state", [None, "reached"])
def test_a_rank_that_died_after_queueing_the_call_is_the_cause(findings, state):
    program = job([(20, "reached")], [(20, state)], seconds=(700, 0))
    assert only(findings(program, 2, exit_status=1))[::2] == ("rank-died", [1])


@pytest.mark.parametrize(
    ("calls", "seconds"),
    [([(20, "reached"), (21, None)], 3), ([(20, "reached"), (21, "done")], 700)],
    ids=["stopped as a whole", "overtaken"],
)
def test_an_unfinished_call_is_not_always_a_hang(findings, calls, seconds):
    assert findings(job(calls, calls, seconds=seconds), 2, exit_status=SIGTERM) == []


def test_a_device_that_is_far_behind_and_at_work_is_no_hang(findings):
    def program(rank):
        healthy(rank, 2)
        first, second = (queue(rank, line, None) for line in (20, 21))
        rank.time_ns += 60 * 10**9
        rank.event("progress", link=first.seq, state="done")
        rank.event("progress", link=second.seq, state="reached")
        rank.event("stall", seconds=1, threads=[])
        rank.exits = False

    assert findings(program, 2, exit_status=SIGTERM) == []
