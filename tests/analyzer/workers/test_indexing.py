"""Indexing the ranks changes no answer, and leaves most of a run's steps unread."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.rules import collective_wrong_result
from ranktrace._analyzer.trace.lazy_steps import LazySteps
from ranktrace._analyzer.trace.opening import open_run, reopener
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._analyzer.workers.indexing import index_ranks
from ranktrace._tracer.format.reading import tables
from ranktrace._tracer.format.vocabulary import Note
from ranktrace._tracer.format.writing.writer import Writer
from tests.fabricate import MODEL, FabricatedRank, bypassed, fabricate, healthy, noise

STEPS, LATE = 40, 25
CALLS = ["forward", "backward", "A", "B", "drop", "mark", "begin", "end", "wait", "nest", "late"]


def described(rank):
    def seq(event):
        return event and event.seq

    def facts(e):
        relatives = seq(e.parent), seq(e.link), [*map(seq, e.children)]
        return e.seq, e.step, e.end_seq, e.outcome, relatives, [r.row for r in e.readings]

    return [
        (s.number, s.ending, seq(s.last), [u.call.seq for u in s.updates], [*map(facts, s.events)])
        for s in reversed(rank.steps)
    ]


@given(st.lists(st.sampled_from(CALLS), max_size=25))
def test_steps_that_are_read_apart_equal_those_of_the_whole(tmp_path_factory, calls):
    def program(rank):
        issued = [rank.begin("collective", "all_reduce")]
        for number, call in enumerate(calls):
            if call == "drop":
                rank.gradients = {}
            elif call in ("A", "B"):
                rank.update(optimizer=call)
            elif call == "mark":
                rank.event("step_mark")
            elif call == "begin":
                issued.append(rank.begin("collective", "all_reduce"))
            elif call == "end":
                rank.end(issued[-1], "collective")
            elif call == "wait":
                rank.event("wait", link=issued[-1].seq)
            elif call == "late":
                issued[-1].read("received", {"0": noise(number)})
            elif call == "nest":
                with rank.call("framework_backward"):
                    rank.step(number)
                    rank.step(number)
            else:
                getattr(rank, call)(number)

    whole = fabricate(tmp_path_factory.mktemp("chunks"), program).rank(0)
    run = open_run(whole.file.path.parent)
    index_ranks(run, Executor(1))
    apart = run.rank(0)
    assert described(apart) == described(whole)
    for part in (slice(None), slice(2, -1), slice(None, None, -2)):
        for items in (lambda rank: rank.events, lambda rank: rank.of_kind("backward")):
            assert [e.seq for e in items(apart)[part]] == [e.seq for e in items(whole)[part]]
    assert all(apart.event(event.step, event.seq) is event for event in apart.events)


@pytest.fixture
def check_indexed(make_run, monkeypatch):
    """Check a program. Give each finding's rule and step, and the middle steps that were read."""

    def run_check(program, ranks=3):
        run = make_run(program, ranks)
        read = set()
        original = LazySteps._step

        def noting_step(steps, number):
            read.add(number)
            return original(steps, number)

        monkeypatch.setattr(LazySteps, "_step", noting_step)
        verdict = check(open_run(run.path), executor=Executor(1))
        assert verdict == check(run)
        return [(f.rule, f.step) for f in verdict.findings], read & set(range(10, STEPS - 3))

    return run_check


def test_a_healthy_run_is_read_only_at_its_ends(check_indexed):
    def program(rank):
        rank.wrap()
        for number in range(STEPS):
            own = [noise(number, each, size=4) for each in rank.world]
            rank.collective("broadcast", sent=own[rank.number], received=own[0], root=0)
            rank.step(number)
            rank.collective("all_reduce", sent=own[rank.number], received=sum(own), op="sum")

    assert check_indexed(program) == ([], set())


def test_a_lasting_fault_is_read_only_at_its_ends(check_indexed):
    assert check_indexed(lambda rank: bypassed(rank, STEPS)) == (
        [("ddp-wrapper-bypassed", 0)],
        set(),
    )


def flip(rank):
    rank.weights["first.weight"] = rank.weights["first.weight"] + 1


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        (lambda rank: (flip(rank), rank.step(LATE)), "replicas-diverged"),
        (lambda rank: rank.step(LATE, lr=0.2), "hyperparameters-differ"),
    ],
)
def test_one_ranks_late_fault_is_read_where_it_begins(check_indexed, fault, rule):
    def program(rank):
        rank.wrap()
        for number in range(STEPS):
            if (rank.number, number) == (1, LATE):
                fault(rank)
            else:
                rank.step(number)

    found, read = check_indexed(program)
    assert found == [(rule, LATE)]
    assert LATE in read
    assert read <= {LATE - 1, LATE}


@pytest.mark.parametrize("size", [0, 0.1, 0.5, 0.9, 1.1, 2, 1000])
@pytest.mark.parametrize("name", ["first.weight", "second.weight"])
def test_the_index_passes_no_mean_that_the_full_audit_rejects(make_run, size, name):
    """One element is off, by `size` times what the audit allows."""

    def program(rank):
        rank.wrap()
        rank.forward(0, ddp={})
        own = [rank.local_gradients(0, each) for each in rank.world]
        norms = [np.linalg.norm(list(each.values())) for each in own]
        rank.gradients = {n: np.mean([each[n] for each in own], axis=0) for n in own[0]}
        rank.gradients[name][7] += size * 1e-4 * 3**0.5 * np.mean(norms) * (rank.number == 1)
        with rank.call("backward") as call:
            call.read("local_gradient", own[rank.number], MODEL, rank.replicas)
            rank.collective("all_reduce", op="sum")
            call.read("gradient", rank.gradients, MODEL, rank.replicas)
        rank.update()

    faults = collective_wrong_result.check.check(make_run(program, 3))
    assert [fault.blame for fault in faults] == [[1]] * (size > 1)


def test_own_rules_see_every_event_beside_workers(make_run, cli, tmp_path):
    (tmp_path / "own.py").write_text(
        "from ranktrace.rules import Fault, rule\n"
        "@rule('count', 'update', 'info')\n"
        "def check(run):\n"
        "    calls = [e for r in run.ranks.values() for e in r.of_kind('backward')[1:] + []]\n"
        "    norms = sum(len(call.column('gradient', 'norm')) for call in calls)\n"
        "    yield Fault(step=calls[-1].step, ranks=[0], message=f'{norms} norms', remedy='')\n"
    )
    done = cli("check", make_run(healthy, 2).path, "--rules", "own.py", "--jobs", 2)
    assert "info[count] step 3, rank 0\n  12 norms" in done.out


def test_a_later_check_verifies_only_new_segments_and_keeps_silent_ranks(tmp_path, monkeypatch):
    ranks = [FabricatedRank(tmp_path / f"unused{number}", number, 2) for number in range(2)]
    for rank in ranks:
        rank.writer = Writer(tmp_path / "run/live/launch" / str(rank.number), 10_000)
        identity = {"rank": rank.number, "from_process_group": True, "restarts": 0}
        rank.writer.add_note(Note.RANK, identity)
        rank.writer.add_note(Note.PROCESS, {"started": rank.number})

    def train(rank, steps):
        for number in steps:
            rank.step(number)
            rank.writer.commit()

    for rank in ranks:
        train(rank, range(10))
    reopen = reopener(tmp_path / "run")
    check(first := reopen(), executor=Executor(1))
    earlier = sorted(first.rank(0).file.path.iterdir())
    train(ranks[0], range(10, 20))
    verified, original = [], tables.verified_rows
    monkeypatch.setattr(
        tables, "verified_rows", lambda file: (verified.append(file.path), original(file))[1]
    )
    second = reopen()
    assert len(earlier) > 2
    assert set(verified) & set(earlier) == {earlier[-1]}
    assert [rank.is_read for rank in second.ranks.values()] == [False, True]
    assert [rank.step_count for rank in second.ranks.values()] == [20, 10]
    assert check(second, executor=Executor(1)) == check(open_run(tmp_path / "run"))
    for rank in ranks:
        rank.writer.close()


def test_following_does_not_go_with_a_cluster(make_run, cli):
    done = cli("check", make_run(healthy).path, "--follow", "--scheduler", "unused")
    assert done.status == 2
    assert "--follow reads beside the job" in done.err
