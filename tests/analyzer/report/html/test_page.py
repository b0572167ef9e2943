"""What the file says before any script runs."""

import html
import re

from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.check.finding import Category, Finding
from ranktrace._analyzer.trace.sites import Site
from ranktrace._tracer.format.reading.reader import Location
from tests.analyzer.report import html_runs as runs
from tests.analyzer.report.html_runs import data_in, report_of
from tests.fabricate import SCRIPT


def words_in(report):
    body = report.read_text().partition("<body>")[2].partition("<script")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", body)).split())


def finding(rule="made-up", lines=(), file=SCRIPT):
    sites = [Site(Location(file, line, "<module>")) for line in lines]
    texts = {"message": "Wrong.", "remedy": "Mend it."}
    return Finding(rule=rule, category=Category.SYNC, step=0, ranks=[0], sites=sites, **texts)


def marked_lines(report):
    return re.findall(r'class="line (\w*)"><span class="number">(\d+)', report.read_text())


def test_a_finding_reads_from_cause_to_replay(tmp_path):
    words = words_in(report_of(tmp_path, runs.bypassing))
    assert words.startswith("1 error")
    parts = [
        "error ddp-wrapper-bypassed step 3, ranks 0-1",
        "The forward pass called the module inside",
        "train.py:20",
        "statement_20()",
        "As a result",
        "Call the wrapper",
        f"trace replay {tmp_path / 'run'} --step 3",
    ]
    positions = [words.index(part) for part in parts]
    assert positions == sorted(positions)


def test_near_sites_share_an_excerpt_in_which_the_first_is_the_culprit(tmp_path):
    verdict = CheckResult([finding(lines=[3, 1, 99])], [], [])
    assert marked_lines(report_of(tmp_path, runs.healthy, verdict=verdict)) == [
        *[("related", "1"), ("", "2"), ("culprit", "3"), ("", "4"), ("", "5")],
        *[("", "97"), ("", "98"), ("related", "99")],
    ]


def test_a_site_without_source_keeps_its_place(tmp_path):
    verdict = CheckResult([finding(lines=[7], file="/elsewhere.py")], [], [])
    words = words_in(report_of(tmp_path, runs.healthy, verdict=verdict))
    assert "/elsewhere.py:7 (the trace does not hold this source)" in words


def test_a_clean_run_says_what_was_examined_and_skipped(tmp_path):
    report = report_of(tmp_path, runs.healthy)
    words = words_in(report)
    assert words.startswith("No findings from")
    assert '<header class="clean">' in report.read_text()
    assert words.index("ddp-wrapper-bypassed") < words.index("Draw to scale")
    assert re.search(r"Skipped \d+ rules, as no torch scheduler was [^.]*scheduler-too-fast", words)
    assert "equal, bit for bit" in words
    assert "8 forward passes, 8 backward passes, 8 collective calls, 8 updates" in words
    assert "python train.py" in words
    assert "torch 2.13.0" in words


def test_silence_about_an_incomplete_trace_is_not_green(tmp_path):
    def program(rank):
        runs.healthy(rank)
        rank.event("gap", cause="the disk was full")

    report = report_of(tmp_path, program)
    assert '<header class="unsure">' in report.read_text()
    assert "the disk was full" in words_in(report).partition("What was examined")[0]


def test_a_crash_comes_first_with_the_place_of_each_rank(tmp_path):
    report = report_of(tmp_path, runs.crashing, exit_status=1)
    words = words_in(report)
    assert words.startswith("The run crashed")
    assert "Rank 1 raised IndexError in step 2 Target -1 is out of bounds." in words
    assert marked_lines(report)[2] == ("culprit", "30")
    assert "<td>rank 0</td><td>2</td><td>inside all_reduce</td>" in report.read_text()


def test_every_rule_is_shown_however_many_findings_there_are(tmp_path):
    verdict = CheckResult([finding("common")] * 500 + [finding("rare")], [], [])
    words = words_in(report_of(tmp_path, runs.healthy, verdict=verdict))
    assert words.startswith("501 errors")
    assert "error rare" in words
    assert "no room for 400 more findings" in words


def test_beside_a_good_run_it_says_where_they_part(tmp_path):
    report = report_of(tmp_path, runs.bypassing, good=runs.healthy)
    words = words_in(report)
    assert f"The runs part ways in step {runs.FAULTY_STEP}." in words
    assert (
        "<td>2 ranks, 6 steps, complete</td><td>2 ranks, 4 steps, complete</td>"
        in report.read_text()
    )
    (gradients, _) = data_in(report)["against"]["heatmap"]["maps"]
    assert [cell > 0 for cell in gradients["cells"][0]] == [False, False, False, True]


def test_beside_an_equal_run_or_one_that_cannot_be_compared(tmp_path):
    assert "The runs are equal" in words_in(report_of(tmp_path, runs.healthy, good=runs.healthy))
    words = words_in(report_of(tmp_path / "idle", runs.healthy, good=lambda rank: None))
    assert "Their values cannot be compared" in words


def test_a_replay_shows_its_result_and_the_ops_around_the_fault(tmp_path):
    report = report_of(tmp_path, runs.replayed(), ranks=1, exit_status=None)
    words = words_in(report)
    assert words.startswith("Step 2 replayed exactly, and shows where the fault begins")
    assert marked_lines(report)[2] == ("culprit", "40")
    assert re.findall(r"aten\.op(\d+)", words) == [*map(str, [*range(12, 20), 21, 22, 23])]
    assert re.search(
        r"div.Tensor ← at fault head ?train.py:40 float32\[1] 0 to 0, 1 zero ?float32\[1] 1 NaN",
        words,
    )
    assert "killed" not in words


def test_ops_that_only_touch_a_findings_tensors_are_not_blamed(tmp_path):
    report = report_of(tmp_path, runs.replayed(kind="touch"), ranks=1)
    assert "<td>write</td><td>head.bias.grad</td><td>train.py:40</td>" in report.read_text()
    assert "at fault" not in words_in(report) + str(data_in(report))


def test_a_replay_that_differs_says_so(tmp_path):
    words = words_in(report_of(tmp_path, runs.replayed(match="different"), ranks=1))
    assert words.startswith("Step 2 came out differently")
    assert "may not show what happened" in words


def test_hostile_names_end_no_element_and_carry_no_controls(tmp_path):
    report = report_of(tmp_path, runs.hostile)
    text = report.read_text()
    assert "<img" not in text
    assert text.count("</script>") == 2
    assert not {"\u202e", "\x1b"} & set(text)
    assert runs.HOSTILE in words_in(report)
    assert runs.HOSTILE in data_in(report)["divergence"]["heatmap"]["tensors"]
