import numpy as np
import pytest

from ranktrace._analyzer.diff.ranks.diff_ranks import diff_ranks
from ranktrace._analyzer.diff.runs.diff_runs import diff_runs
from ranktrace._tracer.format.errors import TraceError
from tests.fabricate import bypassed, healthy, noise


def test_healthy_replicas_are_equal_although_their_batches_differ(make_run):
    comparison = diff_ranks(make_run(healthy, 2), 0, 1)
    assert comparison.first is None
    assert comparison.compared["gradient"] == 8


def test_the_first_divergence_its_size_and_its_growth(make_run):
    comparison = diff_ranks(make_run(bypassed, 2), 0, 1)
    first = comparison.first
    assert (first.step, first.kind, first.name) == (0, "gradient", "first.weight")
    a, b = (noise("gradient", "first.weight", 0, rank) for rank in (0, 1))
    true = np.linalg.norm(a - b) / max(np.linalg.norm(a), np.linalg.norm(b))
    assert first.distance == pytest.approx(true, rel=0.3)
    assert [growth.step for growth in comparison.growth] == [0, 1, 2, 3]
    assert comparison.growth[-1].weights > comparison.growth[0].weights


def test_one_flipped_bit_is_found_at_its_step_and_tensor(make_run):
    def program(rank):
        rank.wrap()
        for number in range(4):
            if (number, rank.number) == (2, 1):
                rank.weights["second.weight"].view(np.uint32)[7] ^= 1
            rank.step(number)

    first = diff_ranks(make_run(program, 2), 0, 1).first
    assert (first.step, first.kind, first.name) == (2, "weight", "second.weight")


def test_a_hyperparameter_comes_before_the_weights_that_it_parts(make_run):
    def program(rank):
        rank.wrap()
        rank.step(0)
        rank.step(1, lr=0.1 / (1 + rank.number))

    first = diff_ranks(make_run(program, 2), 0, 1).first
    assert (first.step, first.name, first.values) == (1, "lr", ("0.1", "0.05"))


def test_replicas_that_nothing_declares_are_inferred(make_run):
    def program(rank):
        for number in range(3):
            rank.forward((number, rank.number))
            rank.backward(number, averaged=number < 2 or ())
            rank.update()

    first = diff_ranks(make_run(program, 2), 0, 1).first
    assert (first.step, first.kind) == (2, "gradient")


def test_a_wrong_result_of_a_collective_is_a_difference(make_run):
    run = make_run(lambda rank: rank.collective("all_reduce", received=noise(rank.number)), 2)
    first = diff_ranks(run, 0, 1).first
    assert (first.kind, first.name) == ("collective", "all_reduce")


def test_nothing_to_compare_is_never_equal(make_run):
    def independent(rank):
        rank.step(0)

    with pytest.raises(TraceError, match="nothing that should be equal"):
        diff_ranks(make_run(independent, 2), 0, 1)
    with pytest.raises(TraceError, match="in common"):
        diff_runs(make_run(lambda rank: None), make_run(healthy))


def test_ranks_that_join_keep_in_time_by_their_collectives(make_run):
    def program(rank):
        rank.wrap()
        if rank.number == 1:  # it ran out of data, and only answers the all-reduce
            rank.collective("all_reduce", op="sum")
            everyones = [rank.local_gradients(0, each) for each in rank.world]
            for name in rank.weights:
                rank.weights[name] -= 0.1 * np.mean([each[name] for each in everyones], axis=0)
        else:
            rank.step(0)
        rank.collective("broadcast")
        rank.step(1)
        rank.step(2)

    comparison = diff_ranks(make_run(program, 2), 0, 1)
    assert comparison.first is None
    assert comparison.compared["gradient"] == 4


def test_two_runs_part_at_the_first_differing_input(make_run):
    def program(shift):
        return lambda rank: [rank.step(number + shift * (number > 1)) for number in range(4)]

    assert diff_runs(make_run(program(0)), make_run(program(0))).first is None
    first = diff_runs(make_run(program(0)), make_run(program(5))).first
    assert (first.step, first.kind) == (2, "input")


def test_a_call_that_only_one_run_makes_is_a_difference_either_way(make_run):
    def clipping(rank):
        rank.forward((0, 0))
        rank.backward(0)
        with rank.call("clip", "clip_grad_norm_"):
            pass
        rank.update()

    plain, clipped = make_run(lambda rank: rank.step(0)), make_run(clipping)
    assert diff_runs(clipped, plain).first.values == ("called", "not called")
    extra = diff_runs(plain, clipped).first
    assert (extra.name, extra.values) == ("clip clip_grad_norm_", ("not called", "called"))


def test_runs_of_different_length_are_compared_as_far_as_both_go(make_run):
    comparison = diff_runs(make_run(lambda rank: healthy(rank, 2)), make_run(healthy))
    assert comparison.first is None
    assert "2 and 4 steps" in comparison.notes[0]
