"""The report is written whole or not at all, and never over a recording."""

import os

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.report.html import page
from ranktrace._tracer.format.errors import TraceError
from tests.analyzer.report.html_runs import healthy
from tests.commands import trace
from tests.fabricate import fabricate


@pytest.fixture
def run(tmp_path):
    return fabricate(tmp_path, healthy, ranks=2)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("run", "it is a folder"),
        ("missing/report.html", "there is no folder"),
        ("pipe", "not a regular file"),
        ("x" * 300, "too long"),
        ("run/rank0.h5", "belongs to a recording"),
        ("run/rank7.h5", "belongs to a recording"),
        ("run/notes.json", "belongs to a recording"),
        ("run/live/report.html", "belongs to a recording"),
        ("link.html", "belongs to a recording"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_path_is_refused_in_one_line_and_changes_nothing(run, tmp_path, name, reason):
    os.mkfifo(tmp_path / "pipe")
    (run.path / "live").mkdir()
    (run.path / "notes.json").write_text("{}")
    (tmp_path / "link.html").symlink_to(run.path / "rank1.h5")
    before = contents(tmp_path)
    with pytest.raises(TraceError, match=rf"\Acannot write .*{reason}.*\Z"):
        page.write_report(run, check(run), tmp_path / name)
    assert contents(tmp_path) == before


def test_an_earlier_report_in_the_run_is_replaced(run):
    report = run.path / "report.html"
    report.write_text("old")
    page.write_report(run, check(run), report)
    assert report.read_text().startswith("<!doctype html>")
    assert sorted(os.listdir(run.path)) == ["rank0.h5", "rank1.h5", "report.html"]


def test_an_interrupted_report_leaves_the_earlier_one(run, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(page, "render", interrupt)
    (tmp_path / "report.html").write_text("old")
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        page.write_report(run, check(run), tmp_path / "report.html")
    assert contents(tmp_path) == before


def test_the_command_writes_a_report_or_exits_with_2(run, tmp_path):
    assert trace("report", run.path, cwd=tmp_path).returncode == 0
    assert "No findings" in (tmp_path / "report.html").read_text()
    refused = trace("report", run.path, "-o", "missing/report.html", cwd=tmp_path)
    assert (refused.returncode, len(refused.stderr.splitlines())) == (2, 1)
