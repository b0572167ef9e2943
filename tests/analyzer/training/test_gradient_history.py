"""A gradient's history within one update, and across updates."""

import pytest

from ranktrace._analyzer.training.applied_backwards import applied_backwards
from ranktrace._analyzer.training.gradient_discards import discarded_backwards, emptied_updates
from ranktrace._analyzer.training.gradient_history import gradient_history
from ranktrace._analyzer.training.gradient_reuse import (
    first_reapplied_gradients,
    first_stale_gradients,
)
from ranktrace._analyzer.training.update_effects import update_effects
from tests.fabricate import MODEL, healthy

PARAMETERS = [(MODEL, "first.weight"), (MODEL, "second.weight")]


def test_a_skipped_update_keeps_all_its_micro_batches(rank_of):
    """The second backward adds to NaN, so it seems to change no gradient."""
    rank = rank_of("overflows")
    assert rank.updates[0].skipped
    step = rank.steps[0]
    assert applied_backwards(rank, step, step.updates) == step.of_kind("backward")


def test_the_norms_before_and_after_clipping(rank_of):
    rank = rank_of("accumulates_and_clips")
    history = gradient_history(rank, rank.updates[0])
    found_by_clip = history.clips[0].value("gradient_norm")
    assert history.norm_after_backward == pytest.approx(1024 * found_by_clip, rel=1e-4)
    assert history.applied_norm == pytest.approx(0.1, rel=1e-4)
    assert history.is_unscaled_before(history.clips[0])
    assert not history.is_applied_as_made


def test_an_update_without_a_backward_has_no_history(make_run):
    rank = make_run(lambda rank: rank.update()).ranks[0]
    assert gradient_history(rank, rank.updates[0]) is None


def test_healthy_gradients_are_neither_reused_nor_discarded(make_run):
    rank = make_run(healthy).ranks[0]
    assert first_stale_gradients(rank) is None
    assert first_reapplied_gradients(rank) is None
    assert discarded_backwards(rank.steps) == []
    assert emptied_updates(rank, update_effects(rank)) == []


def test_gradients_that_survive_their_update_are_stale(make_run):
    def program(rank):
        for number in range(4):
            rank.step(number, clear=number < 2)

    stale = first_stale_gradients(make_run(program).ranks[0])
    assert (stale.parameters, stale.backward.step, stale.update.step) == (PARAMETERS, 3, 3)


def test_a_second_update_reapplies_the_gradients(make_run):
    def program(rank):
        rank.step(0, clear=False)
        rank.update(line=13)

    reapplied = first_reapplied_gradients(make_run(program).ranks[0])
    assert reapplied.parameters == PARAMETERS
    assert [reapplied.first.call.stack[0].line, reapplied.second.call.stack[0].line] == [12, 13]


def test_a_batch_whose_gradients_are_erased_is_discarded(make_run):
    def program(rank):
        rank.step(0)
        rank.forward("dropped")
        rank.backward("dropped")
        rank.gradients = {}
        rank.event("zero_grad", "SGD", 20)
        rank.step(1)

    rank = make_run(program).ranks[0]
    (discarded,) = discarded_backwards(rank.steps)
    assert discarded.step == 1
    assert discarded.erased_by(rank).stack[0].line == 20


def test_clearing_before_the_update_empties_it(rank_of):
    rank = rank_of("clears_too_early")
    assert [each.update for each in emptied_updates(rank, update_effects(rank))] == rank.updates
