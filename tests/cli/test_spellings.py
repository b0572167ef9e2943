"""Settings and paths as people type them work or are refused, and are never ignored."""

import json
from pathlib import Path

import pytest

from ranktrace._cli.commands.record import record
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.filesystem.trust import is_trusted
from ranktrace._tracer.format.settings import parse_settings
from tests.fabricate import SOURCE, bypassed, fabricate

IGNORING = 'ignore = ["sync"]\n'


@pytest.fixture
def faulty(cli, tmp_path, monkeypatch):
    fabricate(tmp_path, bypassed, 2)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return cli


@pytest.mark.parametrize(
    ("file", "header"),
    [
        ("pyproject.toml", '[tool."trace"]\n'),
        ("pyproject.toml", "[ tool . trace ]\n"),
        ("pyproject.toml", "[tool.ranktrace]\n"),
        ("trace.toml", "[tool.trace]\n"),
        (".trace.toml", ""),
        ("ranktrace.toml", ""),
    ],
)
def test_settings_that_are_found(faulty, file, header):
    assert faulty("check", "run").status == 1
    Path(file).write_text(header + IGNORING)
    assert faulty("check", "run").status == 0


@pytest.mark.parametrize("table", ["trace", "tools.trace", "tool.Trace", "tool.rank-trace"])
def test_a_misnamed_table_is_refused(faulty, table):
    Path("pyproject.toml").write_text(f"[{table}]\n{IGNORING}")
    done = faulty("check", "run")
    assert done.status == 2
    assert f"write [tool.trace] in place of [{table}]" in done.err


@pytest.mark.parametrize(
    ("comment", "status"), [("# ranktrace: ignore[sync]", 0), ("# trace: ignore [data]", 1)]
)
def test_comments(cli, tmp_path, comment, status):
    fabricate(tmp_path, bypassed, 2, source=SOURCE.replace("_10()", f"_10()  {comment}"))
    assert cli("check", "run").status == status


def test_a_tilde_is_the_home_folder_also_where_the_shell_leaves_it(faulty):
    assert faulty("export", "run", "--output=~/tables").status == 0
    assert Path("home/tables/steps.parquet").is_file()


def test_a_timelines_suffix_may_be_in_capitals(faulty):
    assert faulty("export", "run", "-o", "T.JSON").status == 0
    assert json.loads(Path("T.JSON").read_text())["traceEvents"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["export", "run", "-o", "steps.csv"], "Cannot write .csv, only parquet or perfetto"),
        (["export", "run", "-o", "timeline.json.gz"], "Cannot write .gz"),
        (["export", "run", "-o=tables"], "begins with '='"),
        (["export", "run", "-o", "s3://bucket/tables"], "is a URL"),
        (["export", "run", "-o", ""], "is empty"),
        (["export", "run", "-o", "$SCRATCH/tables"], "begins with '$'"),
        (["report", "run", "-o", "-"], "begins with '-'"),
        (["report", "run", "-o", "report.html\r"], "Windows line endings"),
        (["record", "-o", "--force", "--", "true"], "begins with '-'"),
        (["record", "--job-id", "", "--", "true"], "--job-id is empty"),
    ],
)
def test_a_slip_is_refused_and_writes_nothing(faulty, words, cause):
    before = sorted(Path().iterdir())
    done = faulty(*words)
    assert (done.status, sorted(Path().iterdir())) == (2, before)
    assert cause in done.err


def test_a_list_may_be_given_with_commas_or_by_repeating_its_option():
    words = "--keep weights --keep grads --steps 1 --steps 5:7 --match a.*,b.[0,1] --level op x.py"
    given = record.make_context("record", words.split()).params
    options = {name: given[name] for name in ("keep", "steps", "match", "level")}
    settings = parse_settings(**options, free_bytes=0)
    assert settings.keep == ["weights", "grads"]
    assert settings.steps == [[1, 2], [5, 7]]
    assert settings.match == ["a.*", "b.[0,1]"]


def test_python_may_give_numbers_and_lists():
    settings = parse_settings(steps=0, keep=["grads"], max_size=2e6, free_bytes=0)
    assert (settings.steps, settings.keep, settings.max_size) == ([[0, 1]], ["grads"], 2_000_000)


@pytest.mark.parametrize(
    "options", [{"max_size": ""}, {"max_size": 0}, {"snapshot_every": -1}, {"level": ""}]
)
def test_an_empty_or_impossible_setting_is_not_the_default(options):
    with pytest.raises(TraceError):
        parse_settings(**options, free_bytes=10**12)


@pytest.mark.parametrize(("value", "expected"), [("false", False), ("no", False), ("True", True)])
def test_only_a_yes_trusts_a_run(monkeypatch, value, expected):
    monkeypatch.setenv("RANKTRACE_TRUST", value)
    assert is_trusted() == expected


def test_a_reports_format_follows_its_name(faulty):
    for name in ("R.MD", "r.markdown"):
        assert faulty("report", "run", "-o", name).status == 0
        assert Path(name).read_text().startswith("#")
    assert "Cannot write .pdf" in faulty("report", "run", "-o", "r.pdf").err
    assert "names a folder" in faulty("report", "run", "-o", "reports/").err
