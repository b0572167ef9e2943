"""The data behind the plots, and the bounds on its size."""

from math import nan

import pytest

from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.check.finding import Category, Finding
from ranktrace._analyzer.report.html import timelines
from ranktrace._analyzer.report.html.series import downsample
from tests.analyzer.report import html_runs as runs
from tests.analyzer.report.html_runs import data_in, report_of
from tests.fabricate import noise


def lines_of(data, title):
    (chart,) = [chart for chart in data["curves"] if chart["title"] == title]
    return {s["label"]: dict(zip(s["steps"], s["values"], strict=True)) for s in chart["series"]}


def names_in(data, lane):
    return [data["timelines"]["texts"][bar[0]] for bar in lane["bars"]]


def blaming(rank, step):
    texts = {"rule": "made-up", "message": "Wrong.", "remedy": "Mend it.", "sites": []}
    found = Finding(category=Category.SYNC, step=step, ranks=[rank], blame=[rank], **texts)
    return CheckResult([found], [], [])


def test_thinning_keeps_spikes_dips_and_non_finite_values():
    values = dict.fromkeys(range(100_000), 1.0) | {31_337: 9.0, 31_338: -9.0, 31_339: nan}
    kept = downsample(values)
    assert len(kept) <= 1502
    assert {0, 31_337, 31_338, 31_339, 99_999} <= set(kept)


def test_equal_ranks_share_a_line_and_others_have_their_own(tmp_path):
    data = data_in(report_of(tmp_path, runs.drifting(3, {(1, 1): nan})))
    assert lines_of(data, "Learning rate") == {"ranks 0-1": {0: 0.1, 1: 0.1, 2: 0.1}}
    losses = lines_of(data, "Loss")
    assert losses["rank 0"][1] == pytest.approx(1 + 7 / 1009, rel=1e-5)
    assert losses["rank 1"][1] is None


def test_the_loss_scale_is_drawn_where_there_is_one(tmp_path):
    def program(rank):
        for step, scale in enumerate([1024.0, 512.0]):
            with rank.call("scaler_update") as update:
                update.read("loss_scale", {"0": scale})
            rank.step(step)

    data = data_in(report_of(tmp_path, program, ranks=1))
    assert lines_of(data, "Loss scale") == {"rank 0": {0: 1024, 1: 512}}


def test_the_update_ratio_follows_the_learning_rate_and_is_zero_without_an_update(tmp_path):
    def program(rank):
        rank.step(0, lr=0.001)
        rank.step(0, lr=0.002)
        rank.forward("dropped")
        rank.backward("dropped")
        rank.gradients = {}
        rank.event("zero_grad", "SGD")
        rank.step(3)

    ratios = lines_of(data_in(report_of(tmp_path, program, ranks=1)), "Update ratio")["rank 0"]
    assert ratios[0] == pytest.approx(0.001, rel=0.4)  # gradients and weights are of one size
    assert (ratios[1], ratios[2]) == (pytest.approx(2 * ratios[0], rel=0.01), 0)


def test_many_ranks_are_grouped_without_losing_the_odd_one(tmp_path):
    program = runs.drifting(3, {(5, 1): 50.0, (6, 2): nan})
    data = data_in(report_of(tmp_path, program, ranks=12, verdict=blaming(rank=7, step=1)))
    losses = lines_of(data, "Loss")
    assert list(losses) == ["median of 12 ranks", "highest", "lowest", "rank 7"]
    assert (losses["highest"][1], losses["highest"][2]) == (50, None)
    lanes = data["timelines"]["steps"]["1"]["lanes"]
    assert [lane["label"] for lane in lanes] == ["ranks 0-6, 8-11", "rank 7"]


def test_divergence_starts_at_the_faulty_step(tmp_path):
    divergence = data_in(report_of(tmp_path, runs.bypassing))["divergence"]
    rows = [row for each in divergence["heatmap"]["maps"] for row in each["cells"]]
    rows += [line["values"] for line in divergence["series"]]
    assert len(rows) == 6
    for row in rows:
        assert [value > 0 for value in row[:6]] == [step >= runs.FAULTY_STEP for step in range(6)]


def test_the_heat_map_of_a_large_model_keeps_the_tensor_that_differs(tmp_path):
    def program(rank):
        rank.weights = {f"layer{index}": noise(index) for index in range(200)}
        rank.wrap()
        rank.forward(rank.number, ddp={})
        rank.backward(0, averaged=list(rank.weights)[:-1])
        rank.update()

    heatmap = data_in(report_of(tmp_path, program))["divergence"]["heatmap"]
    assert (heatmap["tensors"][-1], heatmap["omitted"]) == ("layer199", 50)


def test_a_long_run_embeds_the_steps_that_the_page_leads_to(tmp_path):
    report = report_of(tmp_path, runs.drifting(1000), verdict=blaming(rank=1, step=777))
    data = data_in(report)
    embedded = set(map(int, data["timelines"]["steps"]))
    targets = {step for each in data["divergence"]["heatmap"]["maps"] for step in each["targets"]}
    assert {0, 777, 999, 1000} | targets <= embedded
    assert len(embedded) == 400
    assert report.stat().st_size < 1_000_000


def test_timelines_stop_at_their_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(timelines, "_BUDGET_BYTES", 5000)
    data = data_in(report_of(tmp_path, runs.drifting(100), verdict=blaming(rank=1, step=77)))
    assert {"0", "77", "99", "100"} <= data["timelines"]["steps"].keys()
    assert len(data["timelines"]["steps"]) < 20


def test_a_crowded_step_folds_repeats_and_sheds_unknown_kinds_first(tmp_path):
    def program(rank):
        for index in range(1000):
            rank.event("kind_of_the_future", str(index))
            if index == 500:
                for _ in range(5):
                    rank.collective("barrier")
        rank.step(0)

    data = data_in(report_of(tmp_path, program, ranks=1))
    (lane,) = data["timelines"]["steps"]["0"]["lanes"]
    names = names_in(data, lane)
    assert len(names) == 300
    assert lane["omitted"] == 704
    assert {"kind_of_the_future 0", "barrier \u00d75", "SGD.step()"} <= set(names)


def test_a_block_that_began_in_an_earlier_step_is_still_drawn(tmp_path):
    def program(rank):
        with rank.call("no_sync", "DDP"):
            rank.step(0)
            rank.step(1)

    data = data_in(report_of(tmp_path, program, ranks=1))
    assert names_in(data, data["timelines"]["steps"]["1"]["lanes"][0])[0] == "no_sync()"
