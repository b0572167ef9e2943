"""The program, the recorder's options and `show` all mean the same by step N."""

import json

import pytest

import ranktrace
from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.kept_tensors import kept_tensors_of
from ranktrace._analyzer.trace.opening import open_run
from tests.commands import PROGRAMS, ask

SEGMENTS = {
    "actor_in_every_second_step": 1,
    "actor_from_the_first_step": 1,
    "two_generator_updates": 1,
    "generator_at_irregular_steps": 1,
    "calibration_before_the_optimizer": 1,
    "calibration_that_clears": 1,
    "calibration_and_no_optimizer": 1,
    "optimizer_constructed_in_a_later_step": 1,
    "guard_that_drops_gradients": 1,
    "guard_that_zeroes_gradients": 1,
    "gradients_combined_by_hand": 1,
    "first_pass_that_moves_the_weights": 1,
    "closure_that_is_called_many_times": 1,
    "accumulation_without_an_optimizer": 1,
    "by_hand_and_then_an_optimizer": 1,
    "an_optimizer_for_each_step": 1,
    "another_optimizer_for_the_same_model": 1,
    "folds": 3,
    "folds_of_one_model": 3,
    "folds_that_end_without_an_update": 3,
    "pretraining_and_then_a_new_head": 2,
    "folds_that_share_a_frozen_tensor": 3,
    "trials_built_beforehand": 3,
}
# No snapshot is taken while it is open whether a new optimizer has joined or taken over, nor
# where a step was expected to go on. The next one makes up for it.
UNFORESEEN = {
    "generator_at_irregular_steps": [6, 10],
    "trials_built_beforehand": [6, 10],
    "another_optimizer_for_the_same_model": [5],
}


@pytest.fixture(params=SEGMENTS)
def path(request, ran):
    return ran("step_counts").folder / request.param


def test_steps_are_numbered_as_the_loop_numbers_them(path):
    rank = open_run(path).rank(0)
    logs = rank.of_kind("log")
    assert [log.step for log in logs] == [log.value("logged") for log in logs]
    assert rank.step_count == 12


def test_options_choose_the_steps_that_show_lists(path, cli):
    stored = json.loads(cli("show", path, "--format", "json").out)["stored"]
    assert stored["kept"] == [7]
    assert stored["snapshots"] == UNFORESEEN.get(path.name, [5, 10])

    run, backwards = ranktrace.open_run(path), open_run(path).rank(0).steps[7].of_kind("backward")
    model = backwards[-1].readings_of("gradient")[-1].owner
    assert run.tensor("weight", step=7, role="gradient", model=model).shape == (4, 4)


def test_every_backward_of_a_chosen_step_is_kept(path):
    rank = open_run(path).rank(0)
    kept = {each.event for each in kept_tensors_of(rank)}
    assert set(rank.steps[7].of_kind("backward")) <= kept


def test_a_kept_tensor_is_found_by_its_models_variable(ran):
    run = ranktrace.open_run(ran("step_counts").folder / "pretraining_and_then_a_new_head")
    head, second, first = (
        run.tensor("weight", step=7, role="gradient", model=model).tolist()
        for model in ("head", "Linear#2", "Linear")
    )
    assert head == second != first


def test_a_new_model_with_a_new_optimizer_begins_a_segment(path):
    run, segments = open_run(path), SEGMENTS[path.name]
    expected = [step // (12 // segments) for step in range(12)]
    assert [step.segment for step in run.rank(0).steps[:-1]] == expected
    assert [finding for finding in check(run).findings if finding.is_alarm] == []


@pytest.mark.matrix
@pytest.mark.parametrize(
    "loop",
    [
        "actor_in_every_second_step",
        "calibration_before_the_optimizer",
        "guard_that_drops_gradients",
        "accumulation_without_an_optimizer",
    ],
)
def test_a_replay_begins_at_the_snapshot_that_show_lists(recorded, loop):
    folder = recorded(PROGRAMS / "step_counts.py", loop, options=("--snapshot-every", 5)).folder
    result = ask("replay", "run", "--step", 11, cwd=folder)
    assert (result["exact"], result["from_step"], result["fallbacks"]) == (True, 10, [])
