"""A forward pass's modes and purpose, and held-out evaluations, on real torch."""

import pytest

from ranktrace._analyzer.training.evaluations import first_evaluation
from ranktrace._analyzer.training.forward_passes import forward_passes, last_switch_to_eval
from ranktrace._analyzer.training.forward_purpose import forward_purposes


def purposes(rank, step):
    return list(forward_purposes(rank, rank.steps[step]).values())


def test_layers_are_counted_by_type_and_mode(rank_of):
    forward = forward_passes(rank_of("freezes_its_norm"))[0]
    assert (forward.model, forward.module_path) == ("Student", "")
    assert (forward.dropout_layers_in_train_mode, forward.dropout_layers_in_eval_mode) == (1, 0)
    assert (forward.norm_layers_in_train_mode, forward.norm_layers_in_eval_mode) == (0, 1)
    assert forward.switched_submodules == ["1"]
    assert forward.in_train_mode
    assert forward.draws_with_torch


@pytest.mark.parametrize(
    "name", ["reference", "target_network", "moving_average", "own_teacher", "unfrozen_teacher"]
)
def test_a_model_that_gives_targets_is_a_teacher(rank_of, name):
    rank = rank_of(name)
    for step in range(rank.step_count):
        assert purposes(rank, step) == ["teacher", "training"]


@pytest.mark.parametrize(
    "name", ["validates", "validates_in_train_mode", "validates_with_gradients"]
)
def test_validation_is_evaluation_in_any_mode(rank_of, name):
    rank = rank_of(name)
    assert purposes(rank, 1) == ["training"]
    assert purposes(rank, 2) == ["evaluation", "evaluation", "training"]
    assert purposes(rank, -1) == ["evaluation", "evaluation"]
    assert first_evaluation(rank, where=lambda forward: True).event.step == 2


def test_a_copy_that_gets_the_same_inputs_in_every_step_is_evaluated(rank_of):
    assert purposes(rank_of("validates_a_copy"), 2) == ["evaluation", "training"]


@pytest.mark.parametrize("name", ["generates", "generates_with_cache"])
def test_decoding_token_by_token_is_generation(rank_of, name):
    assert purposes(rank_of(name), 1) == ["generation"] * 4 + ["evaluation", "training"]


def test_a_checkpointed_model_trains_and_is_recomputed(rank_of):
    assert purposes(rank_of("recomputes"), 1) == ["training", "recomputation"]


def test_an_evaluation_can_be_chosen_by_its_mode(rank_of):
    rank = rank_of("validates")
    assert first_evaluation(rank, where=lambda forward: forward.in_train_mode) is None
    evaluation = first_evaluation(rank, where=lambda forward: forward.is_wholly_in_eval_mode)
    assert last_switch_to_eval(rank, evaluation).step == evaluation.event.step


def test_a_teacher_is_no_evaluation(rank_of):
    assert first_evaluation(rank_of("own_teacher"), where=lambda forward: True) is None


@pytest.mark.parametrize(
    ("name", "remark"),
    [("reference", "as a teacher"), ("generates", "generating"), ("validates_a_copy", "not for a")],
)
def test_show_says_what_a_pass_is_for(ran, cli, name, remark):
    shown = cli("show", ran("training_concepts").folder / name, "--step", 1).out
    forwards = [line for line in shown.splitlines() if " ms  forward" in line]
    assert remark in forwards[0]
    assert remark not in forwards[-1]
