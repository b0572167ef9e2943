"""Counterparts are found whatever lies between them: among ranks, and among two runs."""

import itertools
from types import SimpleNamespace
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from ranktrace._analyzer.compare import align as alignment
from ranktrace._analyzer.compare.align import (
    AS_TEXT_DIFF,
    BY_OCCURRENCE,
    BY_POSITION,
    FOR_REPLAY,
    align,
)
from ranktrace._analyzer.diff.entry import diff
from ranktrace._analyzer.distributed.collectives import match_collectives
from tests.fabricate import fabricate, noise

GROUPS = {"0": [0, 1, 2], "low": [0, 1], "high": [2, 1]}
PAIRS = list(itertools.permutations(range(3), 2))
CALLS = st.lists(st.sampled_from("abcd"), max_size=30)
FEW = settings(max_examples=25)


def as_calls(names):
    return [SimpleNamespace(name=name, kind="op", at=at) for at, name in enumerate(names)]


def pairs_of(ours, theirs, window):
    alignment._common_stretches.cache_clear()
    with mock.patch.object(alignment, "_WINDOW", window):
        pairs = list(align(as_calls(ours), as_calls(theirs), AS_TEXT_DIFF))
    alignment._common_stretches.cache_clear()
    return pairs


@given(CALLS, CALLS, st.sampled_from([3, 2000]))
def test_each_call_has_one_place_and_only_a_surplus_stays_alone(ours, theirs, window):
    pairs = pairs_of(ours, theirs, window)
    assert [a.at for a, _ in pairs if a] == list(range(len(ours)))
    assert sorted(b.at for _, b in pairs if b) == list(range(len(theirs)))
    assert all(a.name == b.name for a, b in pairs if a and b)
    for name in "abcd":
        paired = [a for a, b in pairs if a and b and a.name == name]
        assert len(paired) == min(ours.count(name), theirs.count(name))


@given(CALLS, st.integers(0, 30))
def test_an_inserted_call_shifts_no_other(ours, at):
    pairs = pairs_of(ours, [*ours[:at], "new", *ours[at:]], 2000)
    assert [b.at for a, b in pairs if a] == [n + (n >= at) for n in range(len(ours))]


@given(CALLS, CALLS)
def test_by_position_the_nth_call_meets_the_nth(ours, theirs):
    assert list(align(ours, theirs, BY_POSITION)) == list(itertools.zip_longest(ours, theirs))


def test_only_a_replay_pairs_the_batches_of_a_loader_with_another_label():
    ours, theirs = (SimpleNamespace(kind="batch", subject=f"DataLoader#{n}") for n in (1, 2))
    assert list(align([ours], [theirs], FOR_REPLAY)) == [(ours, theirs)]
    assert list(align([ours], [theirs], BY_OCCURRENCE)) == [(ours, None), (None, theirs)]


@FEW
@given(st.lists(st.sampled_from([*GROUPS, *PAIRS]), max_size=12), st.randoms(use_true_random=False))
def test_the_sides_of_an_operation_meet(tmp_path_factory, operations, random):
    """Ranks take steps at their own pace, and keep the order only within a group or a pair."""
    calls = {}

    def program(rank):
        for label, members in GROUPS.items():
            rank.writer.add_note(f"group:{label}", {"ranks": members, "backend": "gloo"})
        lines = {
            each: [line for line, other in enumerate(operations, start=1) if other == each]
            for each in operations
        }
        own = [each for each in operations if rank.number in GROUPS.get(each, each)]
        for number, each in enumerate(random.sample(own, len(own))):
            if random.random() < 0.3:
                rank.step(number)
            calls.setdefault(line := lines[each].pop(0), set()).add(rank.number)
            if each in GROUPS:
                rank.collective("all_reduce", line, group=each)
            elif rank.number == each[0]:
                rank.collective("send", line, peer=each[1])
            else:
                rank.collective("recv", line, peer=each[0])

    run = fabricate(tmp_path_factory.mktemp("meetings"), program, 3)
    found = [meeting for series in match_collectives(run) for meeting in series]
    assert sorted(m.first.stack[0].line for m in found) == sorted(calls)
    for meeting in found:
        (line,) = {call.stack[0].line for call in meeting.calls.values()}
        assert (set(meeting.calls), meeting.absent) == (calls[line], [])


@FEW
@given(st.lists(st.integers(1, 3), min_size=1, max_size=5), st.data())
def test_two_runs_part_in_the_step_that_differs(tmp_path_factory, micro_batches, data):
    """Whatever comes by the clock, and although one run goes on for longer."""
    struck = data.draw(st.sampled_from([None, *range(len(micro_batches))]))
    fault = data.draw(st.sampled_from(["input", "hyperparameter", "call"]))
    warned = data.draw(st.sets(st.integers(0, 4)))

    def program(rank, is_other=False):
        for step, count in enumerate(micro_batches + [1] * is_other):
            kind = fault if is_other and step == struck else None
            if is_other and step in warned:
                rank.event("warning", "UserWarning", message="slow")
            for batch in range(count):
                rank.forward((step, batch, kind == "input"))
                rank.backward((step, batch))
            if kind == "call":
                rank.collective("all_reduce", sent=noise(step))
            rank.update(lr=0.2 if kind == "hyperparameter" else 0.1)

    runs = [
        fabricate(tmp_path_factory.mktemp("runs"), each)
        for each in (program, lambda rank: program(rank, is_other=True))
    ]
    for sides in (runs, runs[::-1]):
        first = diff(*sides).first
        assert (first and (first.step, first.kind)) == (None if struck is None else (struck, fault))
