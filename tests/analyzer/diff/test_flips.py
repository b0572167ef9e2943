"""Seeded trials on real training, in which one bit flips on one rank."""

import json
from itertools import pairwise

import pytest

from ranktrace._analyzer.diff.entry import diff
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.resource_limits import ResourceBudget, current_budget, enforce_budget


def is_attributable(trial, ranks):
    """Two ranks have no majority. Nothing reads a weight before step 0, and the sum of what went
    into a collective is known only to within rounding."""
    if ranks > 2 or trial["target"] in ("gradient", "received", "buffer"):
        return True
    return trial["step"] > 0 if trial["target"] == "weight" else trial["bit"] >= 16


@pytest.mark.parametrize(
    ("ranks", "seeds"),
    [
        (2, (0, 10)),
        *(
            pytest.param(2, seeds, marks=pytest.mark.matrix)
            for seeds in pairwise([10, 50, 100, 150, 200])
        ),
        pytest.param(3, (200, 240), marks=pytest.mark.matrix),
    ],
)
def test_the_step_the_tensor_and_the_rank_are_named(ran, ranks, seeds):
    folder = ran("diff/flips", *seeds, ranks=ranks).folder
    trials = json.loads((folder / "trials.json").read_text())
    assert len(trials) == len(range(*seeds))
    for seed, trial in trials.items():
        comparison = diff(folder / f"trial{seed}")
        first = comparison.first
        assert first.step == trial["step"], trial
        assert (comparison.explanation.carried or [first.name]) == [trial["tensor"]], trial
        if comparison.explanation.blame or is_attributable(trial, ranks):
            assert comparison.explanation.blame == [trial["rank"]], trial
        if trial["kept"] and trial["target"] != "arriving":
            assert comparison.explanation.elements.flipped_bit == trial["bit"], trial


def test_a_flipped_bit_is_called_that(ran, cli):
    folder = ran("diff/flips", 0, 10, ranks=2).folder
    kept, plain = (cli("diff", folder / name) for name in ("trial0", "trial1"))
    assert (kept.status, plain.status) == (1, 1)
    assert "the weight outer.bias differs in a single flipped bit" in kept.out
    assert "It is bit 31, in the sign" in kept.out
    assert "The sketches suggest that one element differs" in plain.out


def test_the_budget_grows_only_when_kept_tensors_are_loaded(ran):
    folder = ran("diff/flips", 0, 10, ranks=2).folder
    trials = json.loads((folder / "trials.json").read_text())
    grew = {True: [], False: []}
    for seed, trial in trials.items():
        run = open_run(folder / f"trial{seed}")
        with enforce_budget(ResourceBudget(seconds=600, memory=1e10)):
            before = current_budget()
            diff(run)
            grew[bool(trial["kept"])].append(current_budget().memory > before.memory)
    assert any(grew[True])
    assert set(grew[False]) == {False}
