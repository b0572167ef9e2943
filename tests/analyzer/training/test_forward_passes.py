"""A forward pass's modes, and held-out evaluations, on real torch."""

import pytest

from ranktrace._analyzer.training.evaluations import first_evaluation
from ranktrace._analyzer.training.forward_passes import forward_passes, last_switch_to_eval


def test_layers_are_counted_by_type_and_mode(rank_of):
    forward = forward_passes(rank_of("freezes_its_norm"))[0]
    assert (forward.model, forward.module_path) == ("Student", "")
    assert (forward.dropout_layers_in_train_mode, forward.dropout_layers_in_eval_mode) == (1, 0)
    assert (forward.norm_layers_in_train_mode, forward.norm_layers_in_eval_mode) == (0, 1)
    assert forward.switched_submodules == ["1"]
    assert forward.in_train_mode
    assert forward.draws_with_torch


@pytest.mark.parametrize(
    "name", ["validates", "validates_in_train_mode", "validates_with_gradients"]
)
def test_validation_is_evaluation_in_any_mode(rank_of, name):
    rank = rank_of(name)
    assert first_evaluation(rank, where=lambda forward: True).event.step == 2


def test_an_evaluation_can_be_chosen_by_its_mode(rank_of):
    rank = rank_of("validates")
    assert first_evaluation(rank, where=lambda forward: forward.in_train_mode) is None
    evaluation = first_evaluation(rank, where=lambda forward: forward.is_wholly_in_eval_mode)
    assert last_switch_to_eval(rank, evaluation).step == evaluation.event.step


def test_a_teacher_is_no_evaluation(rank_of):
    assert first_evaluation(rank_of("own_teacher"), where=lambda forward: True) is None
