"""Runs as people keep them, and names as people type them."""

import json
import shutil
import time

import pytest

from tests.commands import ROOT
from tests.fabricate import bypassed, fabricate, healthy, unfinished

SAMPLE = ROOT / "traces/sample-v1"


def findings(cli, *words):
    checked = cli("check", *words, "--format", "json")
    return checked.status, [each["rule"] for each in json.loads(checked.out)["findings"]]


@pytest.mark.parametrize(
    "name", ["my runs/Tuesday (2)", "実験/прогон ①", "a[0]*?", "it's $HOME", "caf\udce9", "rank1"]
)
def test_any_name_will_do(cli, tmp_path, name):
    shutil.copytree(SAMPLE, tmp_path / name)
    assert findings(cli, name) == (1, ["ddp-wrapper-bypassed"])
    assert cli("diff", f"{name}/rank0", f"{name}/1").status == 1
    assert cli("report", name, "-o", f"{name}.html").status == 0
    assert cli("export", name, "-o", f"{name}.tables").status == 0
    assert "24" in cli("list", (tmp_path / name).parent).out


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize("is_finished", [True, False], ids=["finished", "killed"])
def test_archived_and_unpacked(cli, tmp_path, kind, is_finished):
    run = fabricate(tmp_path, bypassed, 2).path
    archive = shutil.make_archive("archive", kind, run if is_finished else unfinished(tmp_path))
    shutil.rmtree(run)
    shutil.unpack_archive(archive, "elsewhere", **({"filter": "data"} if kind == "gztar" else {}))
    for file in list((tmp_path / "elsewhere").rglob("*.h5")):  # as macOS leaves them
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\26\7")
    assert findings(cli, "elsewhere") == (1, ["ddp-wrapper-bypassed"])
    assert cli("show", "elsewhere").err == ""


def test_slashes_and_links(cli, tmp_path):
    fabricate(tmp_path, bypassed, 2)
    (tmp_path / "latest").symlink_to("run")
    (tmp_path / "first.h5").symlink_to("run/rank0.h5")
    for name in ("run/", "./run/.", "latest", "latest/", "latest/../run"):
        assert findings(cli, name) == (1, ["ddp-wrapper-bypassed"])
    for pair in (["0", "rank1/"], ["run/rank0/", "run/rank1.h5"], ["first.h5", "latest/1"]):
        answer = json.loads(cli("diff", *pair, "--run", "latest/", "--format", "json").out)
        assert (answer["first"]["step"], answer["first"]["kind"]) == (0, "gradient"), pair


@pytest.mark.parametrize("gone", [[0], [1, 2], [0, 1]])
def test_missing_ranks_are_named_and_not_blamed(cli, tmp_path, gone):
    fabricate(tmp_path, healthy, 3)
    for number in gone:
        (tmp_path / f"run/rank{number}.h5").unlink()
    for command in ("check", "show", "report", "export"):
        done = cli(command, "run")
        assert done.status == 0, done
        assert f"there is no trace of rank{'s' * (len(gone) > 1)} {gone[0]}" in done.err


@pytest.mark.parametrize(
    "other", [{"job": "other"}, {"started": 1e9 + 3600}], ids=["another job", "the same id later"]
)
def test_files_of_two_runs_are_named(cli, tmp_path, monkeypatch, other):
    monkeypatch.setattr(time, "localtime", time.gmtime)
    fabricate(tmp_path, healthy, 3)
    second = fabricate(tmp_path / "b", healthy, 3, id="b", command=["sh", "my job"], **other)
    shutil.copy(second.path / "rank2.h5", tmp_path / "run")
    (warning,) = json.loads(cli("show", "run", "--format", "json").out)["warnings"]
    assert warning.startswith(
        "the files in this folder come from different runs: "
        "ranks 0-1 of `python train.py` at 2001-09-09 01:46:40; rank 2 of `sh 'my job'` at 2001"
    )


def test_two_nodes_of_one_job_are_one_run(cli, tmp_path):
    fabricate(tmp_path, healthy, 2)
    second = fabricate(tmp_path / "b", healthy, 2, id="b", host="other", started=1e9 + 100)
    shutil.copy(second.path / "rank1.h5", tmp_path / "run")
    assert cli("check", "run").err == ""


def test_a_file_under_another_ranks_name(cli, tmp_path):
    run = fabricate(tmp_path, healthy, 2).path
    shutil.copy(run / "rank0.h5", run / "rank1.h5")
    assert "run/rank1.h5 holds the trace of rank 0" in cli("show", "run").err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("name", ["trace.toml", "pyproject.toml"])
def test_settings_however_an_editor_saves_them(cli, tmp_path, name, encoding):
    fabricate(tmp_path, bypassed, 2)
    table = "\ufeff" * (encoding == "utf-16-be") + "[tool.trace]\r\n" * (name != "trace.toml")
    text = f'{table}# für Zoë\r\n\r\n\tignore = ["ddp-wrapper-bypassed",]  '
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert findings(cli, "run") == (0, [])
