"""Seeded trials on real training, in which one bit flips on one rank."""

import json
from itertools import pairwise

import pytest

from ranktrace._analyzer.diff.entry import diff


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


def test_kept_tensors_add_to_the_commands_allowance(ran, cli, monkeypatch):
    folder, grants = ran("diff/flips", 0, 10, ranks=2).folder, []
    monkeypatch.setattr(
        "ranktrace._analyzer.trace.resource_limits.extend_budget",
        lambda **sizes: grants.append(sizes),
    )
    for run in folder.glob("trial*/"):
        cli("diff", run)
    granted = {each["tensor_bytes"] for each in grants if "tensor_bytes" in each}
    assert granted
    assert granted <= {file.stat().st_size for file in folder.glob("*/*/kept-*.h5")}
