"""Real runs that differ in one way each, and runs that continue another."""

import json

import pytest

from ranktrace._analyzer.diff.entry import diff
from ranktrace._tracer.format.errors import TraceError

PARTS = {"model": "weights", **{n: n for n in ("optimizer", "scheduler", "scaler", "rng", "data")}}
TWINS = [
    *["stopped", "whole", "again", "data", "weights", "gain", "rounding", "noise", "rate"],
    *["dropout", "reordered", "hasty", "validated"],
    *(f"{name}-{level}" for name in ("again", "gain") for level in ("module", "op")),
    *(f"resumed-{part}" for part in ("all", *PARTS)),
]


@pytest.fixture(autouse=True)
def _among_the_twins(ran, cli, monkeypatch):
    monkeypatch.chdir(ran("diff/twins", *TWINS).folder)


def source_of(comparison, event, side=0):
    return comparison.runs[side].source_line(event.stack[0])


def test_a_repeat_is_equal_bit_for_bit():
    comparison = diff("again", "whole")
    assert (comparison.equal, comparison.tolerance.is_exact, comparison.setup) == (True, True, [])


@pytest.mark.parametrize(
    ("twin", "step", "kind", "origin"),
    [
        ("data", 2, "batch", "data"),
        ("weights", 0, "weight", "initial weights"),
        ("dropout", 0, "rng", "rng"),
        ("rate", 0, "hyperparameter", "hyperparameters"),
        ("gain", 0, "output", "computation"),
        ("rounding", 0, "output", "computation"),
        ("validated", 3, "call", "calls"),
    ],
)
def test_the_origin(twin, step, kind, origin):
    for sides in (("again", twin), (twin, "again")):
        comparison = diff(*sides)
        first = comparison.first
        assert (first.step, first.kind, comparison.explanation.origin) == (step, kind, origin)


def test_the_setup_comes_first(cli):
    assert diff("again", "rate").setup == [("hyperparameter", "lr", "0.01", "0.02")]
    assert diff("again", "weights").setup == [("seed", "torch", "0, 2", "1, 2")]
    assert cli("diff", "again", "rate").out.startswith("Set up differently")


@pytest.mark.parametrize("options", [[], ["--rtol", "1e-4"]])
@pytest.mark.parametrize(("level", "op"), [("module", None), ("op", "aten.mul.Tensor")])
def test_deeper_levels_name_the_module_and_the_op(cli, level, op, options):
    answer = cli("diff", f"again-{level}", f"gain-{level}", "--format", "json", *options)
    first = json.loads(answer.out)["first"]
    assert (first["module"], first["op"], first["origin"]) == ("1", op, "computation")


def test_rounding_counts_between_runs_that_are_alike_unless_it_is_allowed_for():
    assert not diff("again", "rounding").equal
    assert diff("again", "rounding", rtol=1e-4).equal
    assert diff("again", "rounding", noise="noise").equal
    assert diff("again", "gain", noise="noise").first.step == 0
    assert not diff("again", "rounding", noise="whole").equal  # which shows no noise


@pytest.mark.parametrize(
    ("noise", "cause"),
    [("data", "other data"), ("weights", "other initial weights"), ("gain", "one of the sides")],
)
def test_noise_needs_a_repeat(noise, cause):
    with pytest.raises(TraceError, match=cause):
        diff("again", "gain", noise=noise)


def test_an_extra_call_does_not_shift_the_later_ones():
    comparison = diff("again", "validated")
    assert len(comparison.divergences) == 1
    assert source_of(comparison, comparison.first.site, 1) == "net.eval()(data)"
    (hunk,) = comparison.order
    assert hunk.steps == [3]
    assert [edit.change for edit in hunk.edits] == ["same", "same", "inserted", "same", "same"]


def test_calls_that_changed_places(cli):
    harmless = diff("again", "reordered")
    assert (harmless.equal, harmless.order[0].steps) == (True, list(range(8)))
    result = cli("diff", "again", "hasty")
    lines = [" ".join(line.split()) for line in result.out.splitlines()]
    moved = [line for line in lines if "scheduler_step StepLR (moved)" in line]
    assert (result.status, [line[0] for line in moved]) == (1, ["-", "+"])
    assert all(line.endswith("| scheduler.step()") for line in moved)


@pytest.mark.parametrize("earlier", ["whole", "stopped", "again"])
def test_a_full_resume_is_equal(earlier):
    for sides in ((earlier, "resumed-all"), ("resumed-all", earlier)):
        comparison = diff(*sides)
        assert comparison.equal
        assert comparison.sides == (earlier, "resumed-all")
        assert comparison.resume[:2] == (4, "checkpoint.pt")
        assert comparison.compared["gradient"] == (0 if earlier == "stopped" else 16)
        states = {part.name: part.restored for part in comparison.resume.parts}
        unknown = {"data": None} if earlier == "stopped" else {}
        assert states == dict.fromkeys(PARTS.values(), True) | unknown


@pytest.mark.parametrize("earlier", ["whole", "stopped"])
@pytest.mark.parametrize("omitted", PARTS)
def test_what_a_resume_did_not_restore(cli, earlier, omitted):
    result = cli("diff", earlier, f"resumed-{omitted}", "--format", "json")
    answer = json.loads(result.out)
    lost = [part["name"] for part in answer["resume"]["parts"] if part["restored"] is False]
    assert (result.status, lost) == (1, [PARTS[omitted]])
    first = answer["first"]
    assert (first["step"], first["kind"], first["name"]) == (4, "checkpoint", PARTS[omitted])


@pytest.mark.matrix
def test_a_checkpoint_of_one_rank_whose_weights_were_not_the_others(ran):
    folder = ran("diff/twins", "parted", "resumed-all", ranks=2).folder
    first = diff(folder / "parted", folder / "resumed-all").first
    assert (first.step, first.name) == (4, "weights")
    assert "rank 0 saved its own" in first.values[1]
    assert "0.weight" in first.values[1]
