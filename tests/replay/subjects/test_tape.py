"""The tape of a backward pass, on real trainings: tests/programs/tapes.py."""

import json

import pytest

TRAININGS = (
    "untaped",
    "taped",
    "lineage",
    "stops_and_replacements",
    "memory",
    "carried_history",
    "unseen_change",
    "per_sample_transform",
)


def read_facts(folder, name):
    facts = json.loads((folder / f"{name}.0.json").read_text())
    assert "traceback" not in facts, facts["traceback"]
    assert "failed" not in facts.get("reason", "")
    return facts


@pytest.fixture
def facts_of(ran):
    folder = ran("tapes", *TRAININGS).folder
    return lambda name: read_facts(folder, name)


def test_taping_and_running_the_tape_change_no_bit(facts_of):
    assert facts_of("taped")["bits"] == facts_of("untaped")["bits"]


def test_the_tape_gives_the_gradient_of_every_weight(facts_of):
    facts = facts_of("taped")
    assert facts["left_out"] == {}
    assert len(facts["errors"]) == 12
    assert max(facts["errors"].values()) < 1e-3


def test_a_function_that_computes_in_numpy_is_one_op_and_is_judged(facts_of):
    facts = facts_of("taped")
    assert facts["functions"] == ["NumpySine"]
    assert facts["judged"] == [[0]]


def test_labels_lead_back_to_their_line(facts_of):
    facts = facts_of("lineage")
    assert facts["labels"] == ["roll", facts["line"]]


def test_a_batch_that_was_fetched_before_the_step_is_found(facts_of):
    facts = facts_of("lineage")
    assert facts["batch"] == [4, True]
    assert facts["input_is_batch"]


def test_ops_and_weights_have_the_programs_names(facts_of):
    facts = facts_of("lineage")
    assert facts["modules"] == {"embedding": "0", "addmm": "1"}
    assert facts["weights"] == ["0.weight", "1.bias", "1.weight"]


def test_a_run_can_cut_or_pass_a_detach_replace_a_value_and_widen_ops(facts_of):
    facts = facts_of("stops_and_replacements")
    assert (facts["cut"], facts["passed"], facts["replaced"]) == (3, 6, 25)
    assert facts["widened"] == "torch.float64"


def test_no_activation_is_kept_and_no_weight_is_copied(facts_of):
    facts = facts_of("memory")
    assert facts["activation_is_freed"]
    assert facts["shared"] == [True] * 4


def test_a_weight_with_a_path_from_before_the_step_is_left_out(facts_of):
    facts = facts_of("carried_history")
    assert facts["left_out"] == {"an op that is not on the tape": ["early.bias"]}
    assert facts["errors"] == {"late.bias": 0, "late.weight": 0}


def test_a_tape_that_gives_another_loss_cannot_run(facts_of):
    assert "do not give the step's loss" in facts_of("unseen_change")["obstacle"]


def test_per_sample_gradients_by_torch_func_get_a_tape(facts_of):
    facts = facts_of("per_sample_transform")
    assert facts["by_tape"] == pytest.approx(facts["by_torch"][1], rel=1e-4, abs=1e-6)


def test_a_collective_is_this_ranks_part_plus_a_constant(ran):
    facts = read_facts(ran("tapes", "collectives", ranks=2).folder, "collectives")
    # Two reductions and two gathers keep all of the elements on rank 0, and the exchange keeps two.
    assert facts["gradient"] == [5 * 1, 5 * 2, 4 * 3, 4 * 4]
