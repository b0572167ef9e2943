from dataclasses import asdict, replace

import pytest

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._replay.planning import consent, redacted
from ranktrace._replay.planning.plan import ReplayOptions, make_plan
from ranktrace._tracer.format.maintenance.compact import compact
from ranktrace._tracer.launch import secret_store
from tests.fabricate import healthy

SECRET = "Zq81mVx0Tt4LpW7c"


@pytest.fixture
def planned(make_run, tmp_path, monkeypatch):
    """The launch as it is written, and a plan for the run that holds it."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def plan(*command):
        run = make_run(healthy)
        launch = replace(run.launches[0], command=list(command), cwd=str(tmp_path))
        compact(run.rank(0).file.tables, run.path / "rank0.h5", {"launch": asdict(launch)})
        return launch, make_plan(open_run(run.path), 1, None, ReplayOptions())

    return plan


def started(plan):
    return redacted.launch_with_secrets(plan, plan.launch).command


def test_someone_elses_command_gets_only_what_is_set_for_it(planned, monkeypatch):
    launch, plan = planned("train", "--token", "REDACTED_HF_TOKEN")
    secret_store.save(launch.entropy, {"REDACTED_HF_TOKEN": SECRET})
    monkeypatch.setenv("HF_TOKEN", "mine")
    assert started(plan) == launch.command
    (note,) = redacted.notes_on_missing_parts(plan)
    assert "got REDACTED_HF_TOKEN in their place" in note
    monkeypatch.setenv("REDACTED_HF_TOKEN", "given")
    assert (started(plan)[-1], list(redacted.notes_on_missing_parts(plan))) == ("given", [])
    monkeypatch.delenv("REDACTED_HF_TOKEN")
    consent.remember_launch(launch)
    assert started(plan)[-1] == SECRET


def test_a_changed_command_cannot_hide_behind_a_placeholder(planned):
    own, _ = planned("sh", "-c", "TOKEN=REDACTED_TOKEN train")
    consent.remember_launch(own)
    changed, plan = planned("sh", "-c", "TOKEN=a`other` train")
    assert not consent.is_own_recording(plan)
    assert started(plan) == plan.launch.command == changed.command  # as the user is shown it


def test_recorded_source_takes_its_secrets_from_todays_file(make_run, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.fabricate.SCRIPT", script := str(tmp_path / "train.py"))
    source = 'login("REDACTED_TOKEN")\nfetch("REDACTED_TOKEN_2")\nrate = 1\n'

    def program(rank):
        rank.writer.add_note(f"source:{script}", {"text": source, "sha256": "of before"})
        healthy(rank)

    (tmp_path / "train.py").write_text(f'rate = 2\nlogin("{SECRET}")\n')
    run = make_run(program, cwd=str(tmp_path))
    plan = replace(make_plan(run, 1, None, ReplayOptions()), is_as_recorded=True)
    expected = source.replace('"REDACTED_TOKEN"', f'"{SECRET}"')
    assert redacted.sources_to_run(plan) == {script: expected.encode()}
    (note,) = redacted.notes_on_missing_parts(plan)
    assert "train.py ran with REDACTED_TOKEN_2 for a secret" in note
