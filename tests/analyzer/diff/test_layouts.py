"""One model and one global batch, really trained in each layout."""

import json

import pytest

from ranktrace._analyzer.diff.entry import diff

PRECISIONS = ("fp32", "bf16")


def scenarios(*layouts):
    return [f"{a}-{b}{twist}" for a in layouts for b in PRECISIONS for twist in ("", "-planted")]


ALONE = [*scenarios("single", "accumulated"), "accumulated-fp32-summed", "single-fp32-whole"]
FAULTY = ["ddp-fp32-hasty", "ddp-fp32-unsharded", "fsdp2-fp32-kept"]
RECORDINGS = [
    (1, ALONE),
    (2, [*scenarios("ddp", "fsdp2", "tp"), *FAULTY]),
    (2, scenarios("zero2", "zero3", "fsdp1")),
]
LAYOUTS = [
    "accumulated",
    "ddp",
    "fsdp2",
    "tp",
    *(pytest.param(name, marks=pytest.mark.matrix) for name in ("zero2", "zero3", "fsdp1")),
]


@pytest.fixture
def run(ran):
    def find(name):
        ranks, names = next(each for each in RECORDINGS if name in each[1])
        return ran("diff/layouts", *names, ranks=ranks).folder / name

    return find


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_equal_to_a_single_process(run, layout, precision):
    comparison = diff(run(f"single-{precision}"), run(f"{layout}-{precision}"))
    assert comparison.first is None
    assert comparison.tolerance.precision == {"fp32": "float32", "bf16": "bfloat16"}[precision]
    counts = [comparison.compared[kind] for kind in ("gradient", "weight", "sample")]
    assert counts == [5 * 31, 10 * 31, 5 * 16]
    assert not comparison.notes


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("pair", [("ddp", "fsdp2"), ("tp", "ddp"), ("fsdp2", "tp")])
def test_layouts_of_one_size_are_equal(run, pair, precision):
    assert diff(*(run(f"{layout}-{precision}") for layout in pair)).first is None


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_gradient_that_is_five_percent_too_large(run, layout, precision):
    for good, bad in (("single", layout), (layout, "single")):
        comparison = diff(run(f"{good}-{precision}"), run(f"{bad}-{precision}-planted"))
        first = comparison.first
        assert (first.step, first.kind, comparison.explanation.origin) == (
            3,
            "gradient",
            "computation",
        )
        assert list(first.tensors.tensors) == [first.name] == ["blocks.1.up.weight"]
        assert first.distance == pytest.approx(0.05 / 1.05, rel=0.25)


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "tp"])
def test_the_ranks_of_each_layout_are_equal(run, layout):
    assert diff(run(f"{layout}-bf16")).equal


def test_a_scheduler_that_is_stepped_for_each_rank(run, cli):
    sides = run("single-fp32"), run("ddp-fp32-hasty")
    answer = json.loads(cli("diff", *sides, "--format", "json").out)
    first = answer["first"]
    assert (first["step"], first["name"], first["origin"]) == (1, "lr", "hyperparameters")
    assert answer["rates"][4] == pytest.approx({"step": 4, "a": 0.0024, "b": 0.0018})
    text = " ".join(cli("diff", *sides).out.split())
    assert "| scheduler.step()" in text
    assert "2 times as fast" in text


def test_ranks_that_are_given_the_same_samples(run):
    comparison = diff(run("single-fp32"), run("ddp-fp32-unsharded"))
    assert (comparison.first.step, comparison.explanation.origin) == (0, "data")
    assert comparison.first.values == ("16 samples", "8 samples (some ranks have the same ones)")


def test_accumulation_that_sums_is_told_by_its_factor(run):
    comparison = diff(run("single-fp32"), run("accumulated-fp32-summed"))
    assert (comparison.first.step, comparison.first.kind) == (0, "gradient")
    assert "All 31 gradients" in comparison.explanation.remarks[0]
    assert "are 4 times" in comparison.explanation.remarks[0]


def test_kept_shards_give_exact_figures(run):
    exact = diff(run("single-fp32-whole"), run("fsdp2-fp32-kept")).explanation.elements
    assert exact.total == 128 * 32
    assert exact.distance == pytest.approx(0.05 / 1.05, rel=1e-4)
    assert all(each.b == pytest.approx(1.05 * each.a, rel=1e-4) for each in exact.largest)
    assert diff(run("single-fp32"), run("fsdp2-fp32-kept")).explanation.elements is None


def test_the_tolerance_can_be_set(run):
    good, other, bad = (run(name) for name in ("single-fp32", "ddp-fp32", "ddp-fp32-planted"))
    assert diff(good, other, exact=True).first.step == 0
    assert diff(good, bad, rtol=0.1).equal
    assert diff(good, bad, rtol=0.01).first.step == 3
    noise = run("accumulated-bf16")
    assert diff(run("single-bf16"), run("accumulated-bf16-planted"), noise=noise).first.step == 3


def test_shards_are_not_added_up_without_a_rank(run, cli, tmp_path):
    for layout in ("ddp", "fsdp2"):
        (tmp_path / layout).mkdir()
        (tmp_path / layout / "rank1.h5").hardlink_to(run(f"{layout}-fp32-planted") / "rank1.h5")
    refused = cli("diff", run("single-fp32"), "fsdp2")
    assert (refused.status, "fsdp2 has no trace of rank 0" in refused.err) == (2, True)
    comparison = diff(run("single-fp32"), "ddp")
    assert (comparison.first.step, comparison.first.name) == (3, "blocks.1.up.weight")
    assert comparison.notes == ["ddp has no trace of rank 0."]
