"""What a diff says of a run that hung or died, and of a tensor that only one side trains."""

import json

import numpy as np
import pytest

import ranktrace
from ranktrace._analyzer.diff.entry import diff
from ranktrace._analyzer.report.content.side_by_side import side_by_side
from ranktrace._analyzer.report.html.distances import between_replicas, between_runs
from tests.fabricate import MODEL, healthy


def hung(rank):
    healthy(rank, 2)
    rank.exits = False
    if rank.number == 0:
        rank.begin("collective", "all_reduce", 20, dtype="float32", elements=1)
    rank.time_ns += 60 * 10**9
    rank.event("stall")


def crashed(rank):
    healthy(rank, 2)
    rank.event("exception", "ValueError", 20, message="bad batch")


def killed(rank):
    healthy(rank, 2)
    rank.exits = False
    rank.begin("backward", line=20)


@pytest.mark.parametrize(
    ("program", "status", "verb"),
    [(hung, -9, "hung"), (crashed, 1, "crashed"), (killed, -9, "was killed")],
)
def test_a_run_that_stopped_is_never_equal(make_run, cli, program, status, verb):
    good, bad = make_run(healthy, 2), make_run(program, 2, exit_status=status)
    for sides in ([good.path, bad.path], [bad.path, good.path], [bad.path]):
        result = cli("diff", *sides)
        assert (result.status, "are equal" in result.out) == (1, False)
        assert f"{verb} in step 2" in result.out
        assert "train.py:20" in result.out
        answer = json.loads(cli("diff", *sides, "--format", "json").out)
        first = answer["first"]
        assert (answer["equal"], first["kind"], first["step"]) == (False, "ending", 2)
    assert ranktrace.diff(good.path, bad.path).first.locations[0].line == 20
    beside = side_by_side(bad, good)
    assert f"{verb} in step 2" in beside.outcome
    assert beside.step == 2


def test_an_ending_has_the_keys_of_any_first_divergence(make_run, cli):
    good = make_run(healthy).path
    others = make_run(killed, exit_status=-9), make_run(lambda rank: rank.step(0, lr=1.0))
    ended, parted = (json.loads(cli("diff", good, r.path, "--format", "json").out) for r in others)
    assert ended["first"].keys() == parted["first"].keys()


def updating(names, lr):
    """`names(rank)` are in the optimizer, and `lr` has the rate of each."""

    def program(rank):
        if len(rank.world) > 1:
            rank.wrap()
        for step in range(3):
            rank.forward(step)
            rank.backward(step, averaged=True)
            with rank.call("optimizer_step", "SGD") as call:
                for name in names(rank):
                    rank.weights[name] = rank.weights[name] - lr[name] * rank.gradients[name]
                held = {name: rank.weights[name] for name in names(rank)}
                call.read("updated_weight", held, MODEL, rank.replicas)
            rank.gradients = {}

    return program


BOTH, SECOND = ["first.weight", "second.weight"], ["second.weight"]
SMALL = {"first.weight": 0.001, "second.weight": 0.001}


def largest_weight_cell(plots):
    (weights,) = (each for each in plots["heatmap"]["maps"] if each["kind"] == "weights")
    cells = np.array(weights["cells"], float)
    assert np.nanmin(cells) >= 0  # none is unknown
    return np.nanmax(cells)


def test_a_tensor_that_one_run_trains_is_as_far_apart_as_it_has_moved(make_run):
    runs = [make_run(updating(names, SMALL)) for names in (lambda _: BOTH, lambda _: SECOND)]
    comparison = diff(*runs)
    assert (comparison.first.step, comparison.first.name) == (0, "first.weight")
    assert [0.0003 < each.weights < 0.003 for each in comparison.growth] == [True] * 3
    assert 0 < largest_weight_cell(between_runs(comparison)) < 0.005


def test_a_tensor_that_one_rank_trains(make_run):
    run = make_run(updating(lambda rank: SECOND if rank.number else BOTH, SMALL), 2)
    assert [0 < each.weights < 0.003 for each in diff(run).growth] == [True] * 3
    assert 0 < largest_weight_cell(between_replicas(run).plots) < 0.005


def test_a_frozen_tensor_may_be_in_the_optimizer_or_not(make_run):
    rates = SMALL | {"first.weight": 0.0}
    runs = [make_run(updating(names, rates)) for names in (lambda _: BOTH, lambda _: SECOND)]
    assert diff(*runs).equal


def test_a_gradient_that_one_run_lacks_is_put_down_to_the_freezing(ran):
    folder = ran("frozen_layer").folder
    for names in (["trained", "frozen"], ["frozen", "trained"]):
        comparison = diff(*(folder / name for name in names))
        assert comparison.explanation.origin == "model"
        assert "0.weight is frozen in only one of the runs." in comparison.explanation.remarks


def test_a_tensor_that_one_model_lacks_is_left_out_of_the_joint_distance(make_run):
    def smaller(rank):
        del rank.weights["first.weight"]
        healthy(rank)

    comparison = diff(make_run(healthy), make_run(smaller))
    assert (comparison.first.name, comparison.explanation.origin) == ("first.weight", "model")
    assert {each.weights for each in comparison.growth} == {0.0}
