"""The page in headless Chromium. Every test also fails on a console message or a request."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from ranktrace._analyzer.check.engine import CheckResult
from tests.analyzer.report import html_runs as runs
from tests.analyzer.report.html_runs import data_in, report_of

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    context = browser.new_context(offline=True)
    complaints, requests, visited = [], [], []
    context.on("console", lambda message: complaints.append(message.text))
    context.on("weberror", lambda error: complaints.append(error.error))
    context.on("request", lambda request: requests.append(request.url))

    def open_page(report, fragment=""):
        page = context.new_page()
        visited.append(report.as_uri())
        page.goto(report.as_uri() + fragment)
        return page

    open_page.complaints = complaints
    yield open_page
    context.close()
    assert complaints == []
    assert requests == visited


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return report_of(tmp_path_factory.mktemp("faulty"), runs.bypassing)


def expect_step(page, step):
    expect(page.locator("#step-number")).to_have_value(str(step))
    expect(page.locator("#step-title")).to_be_in_viewport()


def extent(page, selector):
    box = page.locator(selector).first.bounding_box()
    return box["x"], box["x"] + box["width"]


def lies_within(page, inner, outer):
    (left, right), (start, end) = extent(page, inner), extent(page, outer)
    return start <= left < right <= end


@pytest.mark.parametrize(
    ("program", "ranks", "lanes"),
    [
        pytest.param(runs.healthy, 2, 2, id="healthy"),
        pytest.param(runs.crashing, 2, 2, id="crash"),
        pytest.param(runs.drifting(3), 12, 1, id="many ranks"),
        pytest.param(runs.drifting(1, {(0, 0): float("nan")}), 1, 1, id="only NaN"),
        pytest.param(lambda rank: None, 1, 1, id="no training"),
    ],
)
def test_it_draws_every_chart_and_lane(visit, tmp_path, program, ranks, lanes):
    report = report_of(tmp_path, program, ranks)
    page = visit(report)
    expect(page.locator("#charts canvas")).to_have_count(len(data_in(report)["curves"]))
    expect(page.locator(".lane")).to_have_count(lanes)
    page.get_by_label("Draw to scale").check()
    expect(page.locator(".lane")).to_have_count(lanes)


def test_a_click_on_a_finding_reaches_its_step_and_event(visit, faulty):
    page = visit(faulty, "#step-1")
    expect_step(page, 1)
    expect(page.locator(".bar.culprit, .absence")).to_have_count(0)
    for _ in range(2):  # the second time, the address stays the same
        page.get_by_role("button", name="Previous").click()
        page.locator(".finding .where a").click()
        expect_step(page, runs.FAULTY_STEP)
    expect(page.locator(".bar.culprit")).to_contain_text(["forward Net"] * 2)
    expect(page.locator(".absence")).to_have_text(["all-reduce missing"] * 2)


def test_a_click_on_a_cell_or_a_curve_reaches_its_step(visit, faulty):
    page = visit(faulty)
    weights = page.locator(".map").last
    weights.click(position={"x": weights.bounding_box()["width"] * 4.5 / 7, "y": 5})
    expect_step(page, 4)
    curve = page.locator("#charts .u-over").first
    curve.click(position={"x": curve.bounding_box()["width"] / 5, "y": 20})
    expect_step(page, 1)


def test_the_keyboard_reaches_cells_and_events(visit, faulty):
    page = visit(faulty)
    page.locator("#divergence a").first.focus()
    for key in ["Tab"] * 2 + ["ArrowRight"] * 4 + ["ArrowDown"]:
        page.keyboard.press(key)
    expect(page.locator("#heatmap .readout")).to_contain_text("second.weightgradients, step 4:")
    page.keyboard.press("Enter")
    expect_step(page, 4)
    page.get_by_label("Draw to scale").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#event-details")).to_contain_text("train.py:11 statement_11()")


def test_an_all_reduce_under_no_sync_lies_in_its_shade_and_is_linked(visit, tmp_path):
    page = visit(report_of(tmp_path, runs.ineffective_no_sync))
    assert lies_within(page, ".bar.collective", ".shade.no-sync")
    assert not lies_within(page, ".bar.culprit", ".shade.no-sync")
    page.locator(".bar.collective").first.hover()
    expect(page.locator(".bar.linked")).to_have_count(2)
    upper, lower = (page.locator(".lane").nth(i).locator(".collective").first for i in (0, 1))
    upper, lower, line = (
        e.bounding_box() for e in (upper, lower, page.locator(".track line").first)
    )
    assert line["y"] == pytest.approx(upper["y"] + upper["height"], abs=4)
    assert line["y"] + line["height"] == pytest.approx(lower["y"], abs=4)
    assert lower["x"] < line["x"] < lower["x"] + lower["width"]


def test_a_silent_backward_without_a_finding_is_no_alarm(visit, tmp_path):
    def program(rank):
        rank.wrap()
        with rank.call("no_sync", "DDP"):
            rank.forward(rank.number, ddp={"sync": False})
            rank.backward("first")
        rank.step(0)

    expect(visit(report_of(tmp_path, program)).locator(".absence")).to_have_text(
        ["no collective"] * 2
    )


def test_the_collective_that_a_rank_never_called_is_drawn_as_missing(visit, tmp_path):
    page = visit(report_of(tmp_path, runs.hanging, exit_status=None))
    missing = page.locator(".lane").last.locator(".bar.missing")
    expect(missing).to_have_text("missing: all_reduceawaited by rank 0")
    expect(page.locator(".track line")).to_have_count(1)


def test_a_good_run_has_its_own_lane_lines_and_heat_map(visit, tmp_path):
    page = visit(report_of(tmp_path, runs.bypassing, good=runs.healthy))
    expect(page.locator(".lane.good .bar.collective")).to_contain_text("all_reduce← only here")
    expect(page.locator("#charts .u-legend").first).to_contain_text("good run, ranks 0-1")
    page.get_by_role("button", name="Previous").click()
    page.locator("#against a").click()
    expect_step(page, runs.FAULTY_STEP)
    expect(page.locator(".map")).to_have_count(4)


def test_a_replay_opens_on_its_op(visit, tmp_path):
    page = visit(report_of(tmp_path, runs.replayed(runs.HOSTILE), ranks=1))
    expect(page.locator("#step-number")).to_have_value("2")
    assert lies_within(page, ".bar.culprit", "#lanes")
    for selector in (".bar.culprit", ".at-fault", "#replay h2"):
        expect(page.locator(selector)).to_contain_text(runs.HOSTILE)
    expect(page.locator("img")).to_have_count(0)


def test_the_keyboard_reads_a_curve(visit, faulty):
    page = visit(faulty)
    curve = page.locator("#charts .u-over").nth(1)
    for key in ("End", "ArrowLeft"):
        curve.press(key)
    expect(page.locator("#charts .u-value").nth(2)).to_have_text("4")
    expect(page.locator("#charts .u-value").nth(3)).to_have_text("0.1")
    curve.press("Enter")
    expect_step(page, 4)


def test_an_update_inside_backward_lies_in_its_shade(visit, tmp_path):
    def program(rank):
        rank.forward(0)
        with rank.call("framework_backward", "engine.backward"):
            rank.backward(0)
            rank.update()

    page = visit(report_of(tmp_path, program, ranks=1))
    assert lies_within(page, ".bar.update", ".shade.backward")


def test_a_step_that_was_left_out_shows_its_calls_and_no_other_steps_values(visit, tmp_path):
    def program(rank):
        for step in range(700):
            with rank.call("backward", line=11) as backward:
                backward.read("loss", {"0": 1.5})
            if step == 333:
                rank.event("log", "rare")
            if step >= 400:
                rank.event("log", f"unique {step}")
            rank.update()

    report = report_of(tmp_path, program, ranks=1, verdict=CheckResult([], [], []))
    absent = sorted(set(range(700)) - set(map(int, data_in(report)["timelines"]["steps"])))
    assert 333 not in absent
    page = visit(report, f"#step-{absent[0]}")
    notes = page.locator("#step-notes")
    expect(notes).to_contain_text(f"trace show {tmp_path / 'run'} --step {absent[0]}")
    expect(page.locator(".bar")).to_have_text(["backward", "SGD.step()"])
    page.get_by_label("Step", exact=True).fill(str(absent[-1]))
    page.keyboard.press("Enter")
    expect(notes).to_contain_text("leaves that step out")
    expect(page.locator(".bar")).to_have_count(0)


def test_hostile_names_stay_text(visit, tmp_path):
    source = f"{runs.HOSTILE}\n" * 40
    page = visit(report_of(tmp_path / "<img src=x>", runs.hostile, source=source), "#step-0")
    page.locator(".map").first.focus()
    page.locator(".bar").first.focus()
    places = ["#warnings", "#ending h2", ".tensors", ".line.culprit", ".names", ".bar"]
    for selector in [*places, "#heatmap .readout", "#event-details"]:
        expect(page.locator(selector).first).to_contain_text(runs.HOSTILE)
    expect(page.locator("img")).to_have_count(0)
    assert page.title() != "ran"


def test_the_policy_stops_a_script_that_slipped_in(visit, faulty, tmp_path):
    tampered = tmp_path / "tampered.html"
    script = "<script>document.title = 'ran'</script>"
    tampered.write_text(faulty.read_text().replace("</main>", f"{script}</main>"))
    page = visit(tampered)
    assert page.title() != "ran"
    assert "Content Security Policy" in visit.complaints.pop()


def test_it_is_dark_on_a_dark_screen_and_light_and_whole_on_paper(visit, faulty):
    page = visit(faulty, "#step-0")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 22, 28)")
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 600, "height": 900})
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    assert lies_within(page, ".bar.update", "#lanes")
