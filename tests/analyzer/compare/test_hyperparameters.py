"""`check` and `diff` agree on which keys of a parameter group count."""

import math

import pytest

from ranktrace._analyzer.compare.hyperparameters import hyperparameter_changes
from ranktrace._analyzer.diff.entry import diff
from tests.fabricate import MODEL


def training_with(extra_keys):
    """Two steps in which the parameter group also has `extra_keys(rank number)`."""

    def program(rank):
        rank.wrap()
        for step in range(2):
            rank.forward((step, rank.number), ddp={})
            rank.backward(step, averaged=True)
            group = {"lr": 0.1, **extra_keys(rank.number)}
            with rank.call("optimizer_step", "SGD", 12, groups=[group]) as call:
                call.read("applied_gradient", rank.gradients, MODEL, rank.replicas)
                rank.weights |= {n: rank.weights[n] - 0.1 * g for n, g in rank.gradients.items()}
                call.read("updated_weight", rank.weights, MODEL, rank.replicas)
            rank.gradients = {}

    return program


@pytest.mark.parametrize(
    ("key", "counts"),
    [("name", False), ("steps_taken_here", False), ("weight_decay", True), ("dampening", True)],
)
def test_between_ranks_only_known_settings_count(make_run, key, counts):
    first = diff(make_run(training_with(lambda number: {key: number}), 2)).first
    assert (first and first.name) == (key if counts else None)


@pytest.mark.parametrize(
    ("key", "counts"), [("name", False), ("trust_ratio", True), ("foreach", True)]
)
def test_between_runs_all_but_labels_count(make_run, key, counts):
    ours = make_run(training_with(lambda _: {key: 0}), 2)
    theirs = make_run(training_with(lambda _: {key: 1}), 2)
    first = diff(ours, theirs).first
    assert (first and first.name) == (key if counts else None)


def test_another_label_is_still_listed_in_the_setup(make_run):
    ours = make_run(training_with(lambda _: {"name": "decay"}), 2)
    theirs = make_run(training_with(lambda _: {"name": "body"}), 2)
    assert diff(ours, theirs).setup == [("hyperparameter", "name", "decay", "body")]


@pytest.mark.parametrize("rates", [(0.0, math.nan), (math.nan, 0.0)])
def test_a_rate_of_zero_beside_nan(rates):
    (change,) = hyperparameter_changes(*([{"lr": rate}] for rate in rates))
    assert (change.name, math.isnan(change.distance)) == ("lr", True)
