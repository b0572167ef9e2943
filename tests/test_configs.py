"""Configuration files, from the recording to diff, pack and replay."""

import json
import shutil
from dataclasses import replace

import pytest

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._replay.planning import redacted
from ranktrace._replay.planning.plan import ReplayOptions, make_plan
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.secrets.config_secrets import config_hash, without_secrets
from ranktrace._tracer.format.secrets.redaction import Secrets
from tests.commands import PROGRAMS, ask, trace
from tests.fabricate import healthy
from tests.sharing import all_bytes, unpacked

SETTINGS = "clear: false\noptim:\n  lr: 0.1\ndb:\n  password: hunter\n"


def record_configured(folder):
    shutil.copy(PROGRAMS / "configured.py", folder / "train.py")
    files = {
        "settings.yaml": SETTINGS,
        "model.toml": "width = 4\n",
        "progress.json": '{"runs": 0}',
        "credentials.json": '{"user": "me", "pin": "opensesame"}',
        "rows.json": '[{"patient": "Kim"}]',
        **{f"notes/{number}.json": '{"patient": "Kim"}' for number in range(8)},
    }
    (folder / "notes").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "credentials.json").chmod(0o600)
    done = trace("record", "-o", "run", "train.py", cwd=folder)
    assert done.returncode == 0, done.stderr
    return done


def test_a_job_keeps_its_configuration_and_no_other_file(tmp_path):
    done = record_configured(tmp_path)
    run = open_run(tmp_path / "run")
    kept = {run.short_path(file) for file in run.rank(0).file.named_notes("source:")}
    assert kept == {"train.py", "settings.yaml", "model.toml", "progress.json"}
    text = run.source(str(tmp_path / "settings.yaml"))["text"]
    assert text == SETTINGS.replace("hunter", "REDACTED_PASSWORD")
    for word in (b"hunter", b"opensesame", b"Kim"):
        assert word not in all_bytes(run.path)
    assert "file_watch" not in done.stderr
    assert "FileNotFoundError" in done.stderr
    # The job itself has rewritten progress.json.
    assert make_plan(run, 1, None, ReplayOptions()).changed_sources == []
    (tmp_path / "model.toml").write_text("width = 8\n")
    plan = make_plan(run, 1, None, ReplayOptions())
    assert plan.changed_sources == [str(tmp_path / "model.toml")]
    assert list(redacted.notes_on_missing_parts(plan)) == ["In model.toml, width was 4 and is 8."]


@pytest.mark.matrix
def test_an_edit_to_the_configuration_is_tried_from_the_recorded_state(tmp_path):
    record_configured(tmp_path)
    (tmp_path / "settings.yaml").write_text(SETTINGS.replace("false", "true"))
    plain = ask("replay", "run", "--step", 2, cwd=tmp_path)
    assert (plain["cause"]["kind"], plain["cause"]["names"]) == ("source", ["settings.yaml"])
    assert "In settings.yaml, clear was false and is true." in plain["notes"]
    edited = trace("replay", "run", "--edited", cwd=tmp_path)
    assert edited.returncode == 0, edited.stdout + edited.stderr
    assert "began anew" not in edited.stdout


@pytest.fixture
def with_configs(make_run, tmp_path):
    """A run that has read these files of `tmp_path`."""

    def make(files, modified=0):
        def program(rank):
            for name, text in files.items():
                note = {
                    "text": without_secrets(text, name, Secrets()),
                    "sha256": config_hash(text, name),
                    "config": True,
                    "modified": modified,
                }
                rank.writer.add_note(f"source:{tmp_path / name}", note)
            healthy(rank)

        return make_run(program, cwd=str(tmp_path))

    return make


def setup_of(cli, *runs):
    rows = json.loads(cli("diff", *runs, "--format", "json").out)["setup"]
    return [tuple(row.values()) for row in rows]


def test_diff_names_the_settings_that_differ(cli, with_configs):
    ours = with_configs({"a.yaml": SETTINGS, "model/small.json": '{"width": 4, "depth": 2}'})
    other = SETTINGS.replace("0.1", "0.3").replace("hunter", "gather")
    theirs = with_configs({"a.yaml": other, "model/big.json": '{"depth": 2, "width": 8}'})
    assert setup_of(cli, ours.path, theirs.path) == [
        ("config", "a.yaml: optim.lr", "0.1", "0.3"),
        ("config", "model/small.json / model/big.json: width", "4", "8"),
    ]


def test_a_pack_has_the_text_only_with_source(cli, with_configs, tmp_path):
    run, other = with_configs({"a.yaml": SETTINGS}), with_configs({"a.yaml": "clear: true\n"})
    cli("pack", run.path, "-o", "plain.tar")
    cli("pack", run.path, "--source", "-o", "source.tar")
    plain = unpacked(tmp_path / "plain.tar")
    assert b"clear: false" not in all_bytes(plain)
    assert b"clear: false" in all_bytes(unpacked(tmp_path / "source.tar"))
    assert setup_of(cli, plain, run.path) == []
    assert [row[1] for row in setup_of(cli, plain, other.path)] == ["a.yaml"]


def test_the_recorded_copy_runs_with_its_secrets_or_not_at_all(with_configs, tmp_path, monkeypatch):
    run, file = with_configs({"a.yaml": SETTINGS}), tmp_path / "a.yaml"
    plan = replace(make_plan(run, 1, None, ReplayOptions()), is_as_recorded=True)
    file.write_text("db: {password: hunter}\n")
    assert redacted.sources_to_run(plan) == {str(file): SETTINGS.encode()}
    file.unlink()
    with pytest.raises(TraceError, match="has REDACTED_PASSWORD in place of a secret"):
        redacted.sources_to_run(plan)
    monkeypatch.setenv("REDACTED_PASSWORD", "hunter")
    assert redacted.sources_to_run(plan) == {str(file): SETTINGS.encode()}


def test_a_file_that_the_command_made_is_no_changed_source(with_configs):
    run = with_configs({"made.json": '{"a": 1}'}, modified=2e9)
    assert make_plan(run, 1, None, ReplayOptions()).changed_sources == []
