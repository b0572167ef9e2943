"""A diff that reads a few ranks must answer as one that reads them all."""

import json

import pytest

from ranktrace._analyzer.diff.entry import diff
from ranktrace._analyzer.diff.sampling import partial_runs
from ranktrace._analyzer.diff.sides import DiffSide
from ranktrace._analyzer.report.json import comparison_json, dump_json
from ranktrace._analyzer.report.text.comparison import comparison_lines
from ranktrace._analyzer.report.text.terminal import plain_text
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.workers.executor import Executor
from tests.analyzer.diff.sampling.many_ranks import FAULTS, LAYOUTS, RANKS, ManyRanks, drop_detail

EVERYONE, HALF = range(RANKS), range(RANKS // 2, RANKS)


def in_the_matrix_but(cases, *always):
    """Mark all cases as slow, except those named in `always`."""
    return [
        each if each in always else pytest.param(each, marks=pytest.mark.matrix) for each in cases
    ]


def answer(*sides, executor=None, **options):
    """All that is printed, and the ranks whose events were read. A side is a path and a rank."""
    runs = {path: open_run(path) for path, _ in sides}
    comparison = diff(
        *(DiffSide(runs[path], rank) for path, rank in sides), executor=executor, **options
    )
    run = comparison.runs[0]
    printed = json.loads(dump_json(comparison_json(run, comparison))) | {
        "text": plain_text(comparison_lines(run, comparison)),
        "warnings": [each.warnings for each in comparison.runs],
    }
    return printed, [n for n, rank in runs[sides[0][0]].ranks.items() if rank.is_read]


def sampled(*sides, **options):
    printed, read = answer(*sides, executor=Executor(jobs=1), **options)
    assert printed == answer(*sides, **options)[0]
    return printed, read


@pytest.fixture(autouse=True)
def _as_if_large(monkeypatch):
    monkeypatch.setattr(partial_runs, "MIN_EVENTS_OF_LARGE_RUN", 0)


@pytest.fixture
def many_ranks(make_run):
    def make(layout, faults=None, **options):
        status = -9 if "killed" in (faults or {}) else 0
        return make_run(ManyRanks(layout, faults or {}, **options), RANKS, exit_status=status).path

    return make


@pytest.mark.parametrize("layout", in_the_matrix_but(LAYOUTS, "shards"))
def test_few_ranks_of_a_healthy_run_are_read(many_ranks, layout):
    printed, read = sampled((many_ranks(layout), None))
    assert (printed["equal"], len(read) <= 6) == (True, True)


@pytest.mark.parametrize(
    "layout", in_the_matrix_but(sorted(set(LAYOUTS) - {"shards"}), "grid", "partly by hand")
)
def test_one_faulty_rank_is_found(many_ranks, layout):
    printed, read = sampled((many_ranks(layout, {"weight": (6, [9])}), None))
    assert (printed["first"]["step"], printed["first"]["blame"], len(read) <= 7) == (6, [9], True)


@pytest.mark.parametrize(
    "fault", in_the_matrix_but(FAULTS, "buffer", "skipped update", "no collective", "fewer steps")
)
@pytest.mark.parametrize(
    "ranks", [[10], pytest.param(HALF, marks=pytest.mark.matrix)], ids=["one", "half"]
)
def test_every_fault(many_ranks, fault, ranks):
    layout = {"buffer": "buffers", "first weight": "by hand"}.get(fault, "ddp")
    printed, read = sampled((many_ranks(layout, {fault: (6, ranks)}), None))
    assert (printed["equal"], len(read) < RANKS) == (fault == "gap", True)


def test_ranks_that_all_differ_are_asked_on_workers_and_not_read(many_ranks):
    printed, read = sampled((many_ranks("ddp", {"unsynchronised": (3, EVERYONE)}), None))
    assert (printed["first"]["groups"], read) == ([[rank] for rank in EVERYONE], [0, 1, 2, 3, 4])


def test_without_a_majority_the_inputs_of_all_ranks_are_added_up(many_ranks):
    printed, read = sampled((many_ranks("ddp", {"result": (6, HALF)}), None))
    assert (printed["first"]["blame"], len(read) <= 4) == (list(HALF), True)


def test_labels_that_differ_on_every_rank_do_not_hide_a_wrong_rate(make_run):
    def program(rank):
        plain_call = rank.call

        def call_with_label(kind, *arguments, **details):
            if "groups" in details:
                label = {"name": f"shard{rank.number}"}
                details["groups"] = [group | label for group in details["groups"]]
            return plain_call(kind, *arguments, **details)

        rank.call = call_with_label
        ManyRanks("shards", {"rate": (4, [9])})(rank)

    first = sampled((make_run(program, RANKS).path, None))[0]["first"]
    assert (first["step"], first["kind"], first["blame"]) == (4, "hyperparameter", [9])


def test_the_rate_of_one_holder_of_shards(many_ranks):
    first = sampled((many_ranks("shards", {"rate": (4, [7])}), None))[0]["first"]
    assert (first["step"], first["kind"], first["blame"]) == (4, "hyperparameter", [7])


def test_a_rank_whose_collective_has_another_size_is_read(make_run):
    def program(rank):
        rank.wrap()
        for step in range(3):
            rank.step(step)
            rank.collective(
                "all_reduce", op="sum", elements=64 if (step, rank.number) == (2, 9) else 4
            )

    _, read = sampled((make_run(program, RANKS).path, None))
    assert (9 in read, len(read) < RANKS) == (True, True)


def test_one_of_many_small_groups(make_run):
    def program(rank):
        rank.declare()
        rank.replicas = [rank.number // 2 * 2, rank.number // 2 * 2 + 1]
        for step in range(3):
            rank.weights["first.weight"][0] += rank.number // 2 + ((step, rank.number) == (2, 9))
            rank.forward(step)
            rank.backward(step, averaged=True)
            rank.update()

    printed, read = sampled((make_run(program, RANKS).path, None))
    assert (printed["sides"], read) == (["rank 8", "rank 9"], [0, 1, 8, 9])


def test_missing_ranks_and_dropped_detail(many_ranks):
    run = many_ranks("ddp", {"weight": (4, [9])})
    for number in EVERYONE:
        drop_detail(run / f"rank{number}.h5", 30, 75)
    for number in (0, 5):
        (run / f"rank{number}.h5").unlink()
    printed, _ = sampled((run, None), everything=True)
    assert (printed["first"]["blame"], printed["first"]["distance"]) == ([9], None)
    assert printed["notes"] == ["Not compared: ranks 0, 5, with no trace."]


def test_two_ranks_need_the_others_only_if_they_differ(many_ranks):
    run = many_ranks("ddp", {"weight": (6, [9])})
    printed, read = sampled((run, 3), (run, 7))
    assert (printed["equal"], read) == (True, [3, 7])
    printed, read = sampled((run, 9), (run, 3))
    assert (printed["first"]["blame"], read) == ([9], [0, 3, 9])


@pytest.mark.parametrize(
    ("layout", "fault"),
    [
        ("grid", "gradient"),
        *(
            pytest.param(*each, marks=pytest.mark.matrix)
            for each in [
                ("shards", "weight"),
                ("ddp", None),
                *(
                    ("ddp", fault)
                    for fault in ("weight", "result", "rate", "no collective", "killed")
                ),
            ]
        ),
    ],
)
def test_two_runs(many_ranks, layout, fault):
    good, other = many_ranks(layout), many_ranks(layout, {fault: (6, [9])}, chance=1)
    printed, read = sampled((good, None), (other, None))
    assert (printed["equal"], read) == (fault is None, [0, 9] if fault else [0])


@pytest.mark.matrix
def test_two_runs_whose_shards_all_differ_say_what_was_measured(many_ranks):
    sides = (many_ranks("shards"), None), (many_ranks("shards", {"gradient": (6, EVERYONE)}), None)
    printed, read = answer(*sides, executor=Executor(jobs=1))
    assert (printed["first"]["step"], printed["first"]["kind"], read) == (
        6,
        "gradient",
        [0, 1, 2, 3],
    )
    assert printed["notes"] == ["How far apart they are is measured on ranks 0-3 only."]
    assert printed["compared"] == answer(*sides)[0]["compared"]


@pytest.mark.matrix
def test_runs_that_are_compared_by_name_are_read_whole(many_ranks):
    sides = (many_ranks("shards"), None), (many_ranks("shards", {"gradient": (6, [9])}), None)
    printed, read = sampled(*sides, rtol=0.01)
    assert (printed["first"]["step"], read) == (6, list(EVERYONE))
