"""The HTML report of very wide, very long and very busy runs: `python -m benchmarks.report`.

The runs are fabricated, and their replicas differ in every step. It needs `chromium` on the PATH.
"""

import shutil
import statistics
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.check.finding import Category, Finding
from ranktrace._analyzer.report.html.page import write_report
from ranktrace._analyzer.trace.sites import Site
from ranktrace._tracer.format.reading.reader import Location
from tests.analyzer.report.html_runs import drifting
from tests.fabricate import SCRIPT, fabricate, noise

OPENINGS, FINDINGS = 5, 100
SHOWN = (
    "new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
)


def busy(rank):
    """More calls in a step and more tensors than the page has room for."""
    rank.weights = {f"layers.{index}.weight": noise(index) for index in range(160)}
    rank.wrap()
    for step in range(40):
        rank.forward((step, rank.number), ddp={})
        for index in range(310):
            rank.collective("all_gather", 20 + index % 2, elements=index + 1)
        rank.backward(step)
        rank.update()


RUNS = {
    "1,024 ranks, 20 steps of 3 calls": (drifting(20), 1024),
    "2 ranks, 100,000 steps of 3 calls": (drifting(100_000), 2),
    "8 ranks, 40 steps of 314 calls, 160 tensors": (busy, 8),
}


def seconds_to_open(browser, report):
    """Until the first frame after all is drawn: by the clock, and the page's process's CPU time."""
    page = browser.new_page()
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable")
    page.goto(report.as_uri())
    milliseconds = page.evaluate(SHOWN)
    metrics = {
        each["name"]: each["value"] for each in tools.send("Performance.getMetrics")["metrics"]
    }
    assert page.locator(".bar").count()
    assert page.locator("#charts canvas").count()
    page.close()
    return milliseconds / 1000, metrics["ProcessTime"]


def size_and_opening(browser, report):
    times = [seconds_to_open(browser, report) for _ in range(OPENINGS)]
    clock, cpu = map(statistics.median, zip(*times, strict=True))
    return f"{report.stat().st_size / 1e6:.2f} MB | {clock:.1f} s | {cpu:.1f} s"


def many_findings(run):
    """As many as the page shows. `trace check` would find one, and take minutes over it."""
    sites = [Site(Location(SCRIPT, line, "<module>"), "a label") for line in (11, 12, 40)]
    texts = {"rule": "made-up", "message": "A sentence. " * 12, "remedy": "A remedy. " * 6}
    steps = [index * run.step_count // FINDINGS for index in range(FINDINGS)]
    found = [
        Finding(category=Category.SYNC, step=step, ranks=[0], sites=sites, **texts)
        for step in steps
    ]
    return CheckResult(found, [], [])


def measure(browser, program, ranks):
    with tempfile.TemporaryDirectory() as folder:
        run, report = fabricate(Path(folder), program, ranks), Path(folder) / "report.html"
        write_report(run, many_findings(run), report)
        return size_and_opening(browser, report)


if __name__ == "__main__":
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        print("| Run | Size | Opens in | CPU time to open |")
        print("|---|---|---|---|")
        for name, (program, ranks) in RUNS.items():
            print(f"| {name} | {measure(chromium, program, ranks)} |", flush=True)
