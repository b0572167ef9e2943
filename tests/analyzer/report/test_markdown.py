"""The Markdown report, as a parser of CommonMark sees it."""

import pytest
from markdown_it import MarkdownIt

from ranktrace._analyzer.check.engine import CheckResult, check
from ranktrace._analyzer.check.finding import Category, Finding
from ranktrace._analyzer.report.markdown import markdown
from ranktrace._analyzer.trace.sites import Site
from ranktrace._tracer.format.reading.reader import Location
from tests.analyzer.report import html_runs as runs
from tests.fabricate import SCRIPT, fabricate

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP = [
    runs.HOSTILE,
    "**bold** _it_ ~~gone~~ $x$ &amp; \\",
    "[link](//a.test) ![image](x) <a.test> www.a.test http://a.test",
    "@someone (#12) a@a.test :smile: GH-12",
    "`` ` ``` a` (`)",
    "a\n\n# heading\n- item\n```\n| a |\n| - |",
]


def tokens_of(text):
    return [token for block in PARSER.parse(text) for token in [block, *(block.children or ())]]


def test_it_goes_to_stdout_or_to_a_file(cli, tmp_path):
    fabricate(tmp_path, runs.bypassing, 2)
    fabricate(tmp_path / "good", runs.healthy, 2)
    result = cli("report", "run", "--format", "markdown", "--against", "good/run")
    parts = [
        "## 1 error",
        "### error `ddp-wrapper-bypassed`: step 3, ranks 0-1",
        ">   20 | statement_20()",
        "**Fix:** Call the wrapper, as in `ddp(x)`, and",
        "`trace replay run --step 3`",
        "The runs part ways in step 3.",
        "torch 2.13.0",
    ]
    positions = [result.out.index(part) for part in parts]
    assert (result.status, positions) == (0, sorted(positions))
    assert cli("report", "run", "-o", "bug.md", "--against", "good/run").out == "Wrote bug.md\n"
    assert (tmp_path / "bug.md").read_text() == result.out
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize("text", MARKUP)
def test_the_users_text_makes_no_markup_and_nothing_that_a_tracker_links(tmp_path, text):
    run = fabricate(tmp_path, runs.healthy, source=text.replace("\n", "\r") + "\n")

    def report(words):
        sites = [Site(Location(SCRIPT, 1, "f"), words)]
        texts = dict.fromkeys(["rule", "message", "remedy", "consequence"], words)
        found = Finding(category=Category.SYNC, step=0, ranks=[0], sites=sites, **texts)
        return tokens_of(markdown(run, CheckResult([found], [], [])))

    def structure(tokens):
        return [token.type for token in tokens if token.type not in ("text", "code_inline")]

    tokens = report(text)
    assert structure(tokens) == structure(report("plain"))
    assert not set("".join(t.content for t in tokens if t.type == "text")) & set("@#$<&/")
    inline = next(t for t in tokens if t.type == "inline" and "Cause" in t.content)
    assert "".join(t.content for t in inline.children) == f"Cause: {' '.join(text.split())}"


def test_a_crash_with_hostile_names(tmp_path):
    run = fabricate(tmp_path / "<img src=x>", runs.hostile, 2)
    text = markdown(run, check(run))
    assert text.startswith("## The run crashed")
    assert not {"html_inline", "html_block"} & {token.type for token in tokens_of(text)}
    assert not {"\u202e", "\x1b", "\udcff"} & set(text)


def test_it_stays_short(tmp_path):
    found = Finding(rule="r", category=Category.SYNC, step=0, ranks=[0], message="M", remedy="R")
    text = markdown(fabricate(tmp_path, runs.healthy), CheckResult([found] * 50, [], []))
    assert "shows 45 more findings" in text
    assert text.count("\n") < 70


def test_a_replay(tmp_path):
    run = fabricate(tmp_path, runs.replayed())
    assert "> aten.div.Tensor -> float32[1] 1 NaN or Inf" in markdown(run, check(run))
