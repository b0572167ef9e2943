"""Which keys of a parameter group the rules compare, between ranks and between runs."""

import pytest

from ranktrace._analyzer.check.engine import check
from tests.fabricate import MODEL


def trains_with(group_of):
    """Return a healthy program whose one parameter group is `group_of(rank)`."""

    def program(rank):
        rank.wrap()
        members = [[MODEL, name] for name in rank.weights]
        details = {"class": "SGD", "parameters": [members], "repeated": [], "states": 0}
        rank.event("optimizer", "SGD", **details)
        groups = [{"lr": 0.1, **group_of(rank)}]
        for number in range(3):
            rank.forward((number, rank.number), ddp={})
            rank.backward(number, averaged=True)
            with rank.call("optimizer_step", "SGD", 12, groups=groups) as call:
                call.read("applied_gradient", rank.gradients, MODEL, rank.replicas)
                rank.weights = {n: w - 0.1 * rank.gradients[n] for n, w in rank.weights.items()}
                call.read("updated_weight", rank.weights, MODEL, rank.replicas)
            rank.gradients = {}

    return program


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("momentum", ["hyperparameters-differ"]),
        ("dampening", ["hyperparameters-differ"]),
        ("step", []),
    ],
)
def test_ranks_must_agree_on_what_changes_the_update(findings, key, expected):
    found = findings(trains_with(lambda rank: {key: rank.number}), 2)
    assert [finding.rule for finding in found] == expected


@pytest.mark.parametrize(
    ("key", "value", "good_value", "expected"),
    [
        ("momentum", 0.9, 0.5, ["hyperparameters-changed"]),
        ("param_names", ["module.first.weight"], ["first.weight"], []),
        ("step", 1, 2, []),
    ],
)
def test_labels_and_counts_may_differ_from_the_good_run(make_run, key, value, good_value, expected):
    run = make_run(trains_with(lambda rank: {key: value}), 2)
    good = make_run(trains_with(lambda rank: {key: good_value}), 2)
    assert [finding.rule for finding in check(run, against=[good]).findings] == expected
