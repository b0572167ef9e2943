import json

import numpy as np
import pytest

from ranktrace._analyzer.diff.entry import diff
from tests.fabricate import MODEL, bypassed, healthy, noise


def struck(ranks, step=2):
    def program(rank):
        rank.wrap()
        for number in range(4):
            if number == step and rank.number in ranks:
                rank.weights["second.weight"][7] += 1
            rank.step(number)

    return program


def test_healthy_ranks_are_equal_and_all_lists_what_may_differ(make_run, cli):
    run = make_run(healthy, 4).path
    plain = cli("diff", run)
    assert (plain.status, plain.out.startswith("ranks 0-3 are equal")) == (0, True)
    full = cli("diff", run, "--all", "--format", "json")
    kinds = [(each["kind"], each["steps"]) for each in json.loads(full.out)["expected"]]
    assert (full.status, kinds) == (0, [("input", 4), ("local gradient", 4)])


@pytest.mark.parametrize(("odd", "others"), [([0], [1, 2, 3, 4]), ([1, 4], [0, 2, 3])])
def test_ranks_are_grouped_and_the_minority_is_named(make_run, odd, others):
    comparison = diff(make_run(struck(odd), 5))
    assert (comparison.first.step, comparison.first.name) == (2, "second.weight")
    assert (comparison.explanation.groups, comparison.explanation.blame) == ([others, odd], odd)


def test_the_other_ranks_bear_witness_for_a_pair(make_run):
    run = make_run(struck([1], step=0), 3).path
    assert diff(0, 1, run=run).explanation.blame == [1]
    assert diff(0, 2, run=run).equal


def test_the_ranks_that_have_a_trace_are_compared(make_run):
    run = make_run(struck([2]), 4).path
    (run / "rank0.h5").unlink()
    comparison = diff(run)
    assert (comparison.explanation.groups, comparison.explanation.blame) == ([[1, 3], [2]], [2])
    assert comparison.notes == ["Not compared: rank 0, with no trace."]


def test_nobody_is_blamed_where_all_differ(make_run):
    comparison = diff(make_run(bypassed, 3))
    assert (comparison.explanation.groups, comparison.explanation.blame) == ([[0], [1], [2]], [])


def test_each_group_of_replicas_is_compared_within_itself(make_run):
    def program(is_faulty):
        def train(rank):
            rank.declare()
            rank.replicas = [rank.number % 2, rank.number % 2 + 2]
            rank.weights = {"weight": noise("shard", rank.number % 2)}
            for step in range(3):
                rank.weights["weight"][0] += is_faulty and (step, rank.number) == (1, 3)
                rank.forward(step)
                rank.backward(step)
                rank.gradients = {"weight": noise(step, rank.number % 2)}
                rank.update()

        return train

    assert diff(make_run(program(False), 4)).equal
    comparison = diff(make_run(program(True), 4))
    assert (comparison.sides, comparison.explanation.blame) == (("rank 1", "rank 3"), [3])


def test_clipping_does_not_hide_which_gradient_was_struck(make_run):
    def program(rank):
        rank.weights["third.weight"] = noise("third")
        rank.wrap()
        rank.forward((0, rank.number), ddp={})
        rank.backward(0, averaged=True)
        rank.gradients["second.weight"][3] += 64 * rank.number
        norm = np.linalg.norm(list(rank.gradients.values()))
        rank.gradients = {name: each / norm for name, each in rank.gradients.items()}
        rank.update()

    comparison = diff(make_run(program, 2))
    assert (comparison.first.name, comparison.explanation.blame) == ("second.weight", [1])


def test_a_struck_weight_counts_although_a_broadcast_repairs_it(make_run):
    def program(rank):
        rank.wrap()
        for step in range(3):
            good = rank.weights["first.weight"].copy()
            rank.weights["first.weight"][5] += (step, rank.number) == (1, 1)
            rank.forward((step, rank.number), ddp={})
            rank.backward(step, averaged=True)
            rank.collective("broadcast", root=0)
            rank.weights["first.weight"] = good
            rank.update()

    comparison = diff(make_run(program, 2))
    assert (comparison.first.step, comparison.explanation.blame) == (1, [1])


def test_a_rank_that_skips_an_update(make_run):
    def program(rank):
        rank.wrap()
        for step in range(4):
            rank.forward((step, rank.number), ddp={})
            rank.backward(step, averaged=True)
            if (step, rank.number) != (1, 1):
                rank.update()
            rank.gradients = {}

    comparison = diff(make_run(program, 2))
    assert (comparison.first.step, comparison.first.values) == (1, ("applied", "skipped"))
    assert comparison.explanation.blame == [1]
    changes = [(e.change, e.event.kind) for e in comparison.order[0].edits if e.change != "same"]
    assert changes == [("missing", "optimizer_step")]


@pytest.mark.parametrize("exits", [True, False])
def test_a_collective_that_a_rank_never_calls_counts_unless_it_was_killed(make_run, exits):
    def program(rank):
        healthy(rank)
        rank.exits = exits or rank.number != 2
        if rank.number != 2:
            rank.collective("barrier")

    comparison = diff(make_run(program, 3))
    assert (comparison.first is None, comparison.explanation.blame) == (not exits, [2] * exits)


@pytest.mark.parametrize(("parts_in", "equal"), [(1, True), (4, False)])
def test_a_buffer_counts_once_it_has_changed_alike(make_run, parts_in, equal):
    def program(rank):
        rank.wrap()
        for step in range(5):
            with rank.call("forward", MODEL) as call:
                call.read("weight", rank.weights, MODEL, rank.replicas)
                call.read("buffer", {"table": noise(step, rank.number * (step >= parts_in))}, MODEL)
            rank.backward(step, averaged=True)
            rank.update()

    assert diff(make_run(program, 2)).equal == equal


@pytest.mark.parametrize(
    ("ranks", "words", "cause"),
    [
        (1, [], "has only rank 0; name a second run"),
        (2, ["--rtol", "0.1"], "replicas must agree bit for bit"),
        (2, ["--exact", "--rtol", "0.1"], "give only one"),
        (2, ["--rtol", "nan"], "--rtol is a fraction"),
        (2, ["--rtol", "-1"], "--rtol is a fraction"),
        (2, ["--noise", "nowhere"], "nowhere does not exist"),
    ],
)
def test_refusals(make_run, cli, ranks, words, cause):
    result = cli("diff", make_run(healthy, ranks).path, *words)
    assert (result.status, result.out) == (2, "")
    assert cause in result.err


def test_one_rank_alone_is_refused(make_run, cli):
    result = cli("diff", "rank1", "--run", make_run(healthy, 2).path)
    assert (result.status, "name a rank to compare rank 1 with" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "described"),
    [
        ({"elements": 64}, "all_reduce of 64 float32"),
        ({"dtype": "float16"}, "all_reduce of 128 float16"),
        ({"op": "max"}, "all_reduce of 128 float32 (max)"),
    ],
)
def test_a_collective_with_other_arguments_differs_though_no_payload_was_read(
    make_run, arguments, described
):
    def program(rank):
        rank.wrap()
        rank.step(0)
        rank.collective("all_reduce", 20, **{"op": "sum"} | (arguments if rank.number == 2 else {}))
        rank.step(1)

    comparison = diff(make_run(program, 3))
    assert (comparison.first.step, comparison.first.kind) == (1, "call")
    assert comparison.first.values == ("all_reduce of 128 float32", described)
    assert comparison.explanation.blame == [2]
