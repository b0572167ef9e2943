"""Losses and gradient norms, against those that the training loops worked out themselves."""

import json

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.export import tables
from ranktrace._analyzer.export.selection import select
from ranktrace._analyzer.report.html.curves import curves
from ranktrace._analyzer.trace.opening import open_run

LOOPS = [
    "unclipped",
    "by_norm",
    "imported_early",
    "with_norm",
    "with_l1_norm",
    "by_largest_element",
    "by_value",
    "each_parameter",
    "one_layer",
    "measured_first",
    "by_hand",
    "divided",
    "divided_and_clipped",
    "scaler",
    "scaler_and_by_hand",
    "scaler_and_fused",
    "scaled_before_either_backward",
    "gan",
    "backwards_before_all_updates",
    "accumulates_over_the_others_updates",
    "one_backward_for_two",
    "several_losses_in_one_call",
    "micro_batch_without_a_gradient",
    "closure",
    "sharpness_aware",
    "combined_by_hand",
    "adversarial",
    "adversarial_input_only",
    "optimizers_inside_backward",
]
ON_RANKS = [
    "all_reduce",
    "all_reduce_and_by_norm",
    "all_reduce_and_by_hand",
    "all_reduce_of_one_number",
    "fsdp1",
    "fsdp1_original_parameters",
    "fsdp2",
    "pipeline",
]
DEEPSPEED = ["zero2", "zero3", "zero1_fp16"]


def rows(path, table, rank=0):
    batches = tables.table_batches(table, select(open_run(path), [rank]), list)
    return [row for batch in batches for row in batch.to_pylist()]


def assert_as_expected(path, expected, rank=0):
    losses, norms = zip(*json.loads(expected.read_text()), strict=True)
    updates = rows(path, "updates", rank)
    for row, loss in zip(updates, losses, strict=True):
        assert row["loss"] == (None if loss is None else pytest.approx(loss, rel=1e-5))
    found = [row["gradient_norm_before_clipping"] for row in updates]
    assert found == pytest.approx(norms, rel=1e-4)


@pytest.fixture
def folder(ran):
    return ran("figures/loops").folder


@pytest.mark.parametrize("name", LOOPS)
def test_each_update_has_the_loops_own_loss_and_norm(folder, name):
    assert_as_expected(folder / name, folder / f"{name}.json")


@pytest.mark.parametrize("name", ON_RANKS)
def test_on_several_ranks(ran, name):
    folder = ran("figures/on_ranks", *ON_RANKS, ranks=2).folder
    for rank in (0, 1):
        assert_as_expected(folder / name, folder / f"{name}.{rank}.json", rank)


@pytest.mark.matrix
@pytest.mark.parametrize("name", DEEPSPEED)
def test_under_deepspeed(ran, name):
    folder = ran("figures/on_ranks", *DEEPSPEED, ranks=2).folder
    for rank in (0, 1):
        assert_as_expected(folder / name, folder / f"{name}.{rank}.json", rank)


def test_the_steps_table_keeps_the_applied_norm_beside_the_new_one(folder):
    losses, norms = zip(*json.loads((folder / "with_norm.json").read_text()), strict=True)
    steps = rows(folder / "with_norm", "steps")[:-1]
    assert [row["loss"] for row in steps] == pytest.approx(losses)
    assert [row["gradient_norm"] for row in steps] == pytest.approx([0.1] * 3, rel=1e-4)
    assert [row["gradient_norm_before_clipping"] for row in steps] == pytest.approx(norms, rel=1e-5)


def test_show_gives_each_optimizer_a_row(folder, cli):
    shown = cli("show", folder / "gan").out.partition("Steps of rank 0")[2]
    lines = [line.split() for line in shown.splitlines() if "SGD" in line]
    expected = json.loads((folder / "gan.json").read_text())
    for words, (loss, norm) in zip(lines, expected, strict=True):
        at = words.index("0.01")
        assert (words[at - 1], words[at + 1]) == (f"{loss:.4g}", f"{norm:.4g}")


def test_a_shared_loss_counts_once_and_has_a_total_norm(folder, cli):
    run = folder / "one_backward_for_two"
    (loss, first), (_, second) = json.loads(run.with_suffix(".json").read_text())[:2]
    total = (first**2 + second**2) ** 0.5
    step = rows(run, "steps")[0]
    assert (step["loss"], step["gradient_norm_before_clipping"]) == pytest.approx((loss, total))
    rates = [(row["optimizer"], row["learning_rate"]) for row in rows(run, "updates")[:2]]
    assert rates == [("SGD", 0.02), ("AdamW", 0.001)]
    shown = [line.split() for line in cli("show", run).out.splitlines()]
    assert ["together", f"{loss:.4g}", f"{total:.4g}"] in shown


@pytest.mark.parametrize(("name", "words"), [("with_norm", "norm"), ("by_largest_element", "inf-")])
def test_the_line_of_a_clipping_has_its_norm(folder, cli, name, words):
    shown = cli("show", folder / name, "--step", 1).out.splitlines()
    (line,) = [each for each in shown if "clip clip_grad" in each]
    assert f"  {words}" in line
    assert "limit 0.1" in line


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hidden_by_clipping", [("exploding-gradients", 7)]),
        ("new_segment_on_another_scale", []),
        ("late_optimizer_on_another_scale", []),
        ("in_the_second_optimizer", [("loss-spike", 14)]),
        ("vanishing_in_the_first_of_two", [("vanishing-gradients", 0)]),
    ],
)
def test_a_figure_is_compared_with_its_own_past(ran, name, expected):
    findings = check(open_run(ran("figures/spikes").folder / name)).findings
    assert [(each.rule, each.step) for each in findings if each.category == "numerics"] == expected


def test_show_the_table_and_the_curves_say_where_a_segment_begins(ran, cli):
    path = ran("figures/spikes").folder / "new_segment_on_another_scale"
    assert [row["segment"] for row in rows(path, "steps")[:-1]] == [0] * 7 + [1] * 7
    shown = cli("show", path).out
    assert "2, which begin at steps 0 and 7" in shown
    assert [line.split()[0] for line in shown.splitlines() if "segment 1 begins" in line] == ["7"]
    assert {tuple(chart["segments"]) for chart in curves(open_run(path), ())} == {(7,)}


def test_each_optimizer_has_its_own_curves(folder):
    charts = {chart["title"]: chart for chart in curves(open_run(folder / "gan"), ())}
    losses = [loss for loss, _ in json.loads((folder / "gan.json").read_text())]
    (generator,) = charts["Loss of SGD#2"]["series"]
    assert generator["steps"] == [1, 3]
    assert generator["values"] == pytest.approx([losses[2], losses[5]], rel=1e-5)
    assert charts["Loss of SGD"]["series"][0]["steps"] == [0, 1, 2, 3]
