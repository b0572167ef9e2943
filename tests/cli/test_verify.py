"""`trace verify` as a user calls it. tests/replay/experiments tests what the experiments find."""

import json
import shutil
import signal
import subprocess
from xml.etree import ElementTree

import psutil
import pytest

import ranktrace
from ranktrace._analyzer.check.experiments import all_experiments
from ranktrace._analyzer.rules import rules_and_experiments
from tests.commands import PROGRAMS, ROOT, TRACE, ask, environment, trace
from tests.conftest import once
from tests.fabricate import healthy

LEAK = "reads-own-target"
ATTENTION = "return F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)"
USERS_FILES = {"log.txt": "a week of logs", "old.pt": "a week of training"}


def make_project(folder):
    shutil.copy(PROGRAMS / "verified.py", folder / "train.py")
    shutil.copy(PROGRAMS / "decoder.py", folder)
    for name, text in USERS_FILES.items():
        (folder / name).write_text(text)
    return folder


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*")}


def source_of(folder, location):
    return (folder / location["file"]).read_text().splitlines()[location["line"] - 1].strip()


def alarms(answer):
    return [each for each in answer["findings"] if each["severity"] != "info"]


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path)


@pytest.fixture(scope="module")
def leaky_run(shared_folder):
    def work(folder):
        words = ["train.py", "--leaks", "--steps", 6]
        return trace("record", "-o", "run", *words, cwd=make_project(folder))

    done = once(shared_folder / "leaky", work)
    assert done.returncode == 0, done.stderr
    return done.folder


def test_an_endless_script_is_stopped_and_no_file_is_touched(project):
    before = files_of(project)
    done = trace("verify", "train.py", "--leaks", cwd=project)
    assert done.returncode == 1, done.stderr
    assert f"[{LEAK}] step 3, rank 0" in done.stdout
    assert ATTENTION in done.stdout
    assert "in 8 steps of train.py --leaks" in done.stdout
    assert "which replayed bit for bit" in done.stdout
    assert "trace replay" not in done.stdout
    assert "the job says hello" in done.stderr
    assert files_of(project) == before


def test_a_run_gets_the_json_of_check_and_more(leaky_run):
    checked = ask("check", "run", cwd=leaky_run)
    answer = ask("verify", "run", "--step", 2, cwd=leaky_run)
    assert alarms(checked) == []
    (finding,) = alarms(answer)
    assert (finding["rule"], finding["step"], finding["ranks"]) == (LEAK, 2, [0])
    assert source_of(leaky_run, finding["locations"][0]) == ATTENTION
    assert (answer["step"], answer["match"], answer["failure"]) == (2, "exact", None)
    assert set(checked) < set(answer)
    assert set(checked["applied"]) < set(answer["applied"])

    by_name = {each["name"]: each for each in answer["experiments"]}
    assert list(by_name) == [each.name for each in all_experiments()]
    skipped = {each["rule"]: each["reason"] for each in answer["skipped"]}
    for name, experiment in by_name.items():
        assert experiment["traceback"] is None
        assert experiment["skipped"] == skipped.get(name)
        assert (name in answer["applied"]) != (name in skipped)
    on_saves = [by_name[each.name] for each in all_experiments() if each.subject == "saved"]
    assert {each["step"] for each in on_saves} == {6}
    assert any(each["skipped"] is None for each in on_saves)


def test_check_points_to_verify(leaky_run, cli):
    assert "trace verify" in cli("check", leaky_run / "run").out.splitlines()[-1]


@pytest.mark.matrix
def test_a_correct_job_on_two_ranks_passes_and_its_run_can_be_kept(project):
    words = ["-n", 2, "--steps", 5, "-o", "kept", "--format", "json", "train.py"]
    done = trace("verify", *words, cwd=project)
    assert done.returncode == 0, done.stdout + done.stderr
    answer = json.loads(done.stdout)
    assert (answer["match"], answer["warnings"]) == ("exact", [])
    assert LEAK in answer["applied"]
    shown = ask("show", "kept", cwd=project)
    assert (shown["steps"], shown["ranks"]) == (5, [0, 1])
    assert ask("replay", "kept", "--step", 1, cwd=project)["exact"]


@pytest.mark.matrix
def test_a_compiled_model_is_also_replayed_eagerly(project):
    command = ["--", "python", "train.py", "--leaks", "--compiles"]
    answer = json.loads(trace("verify", "--format", "json", *command, cwd=project).stdout)
    (finding,) = alarms(answer)
    assert source_of(project, finding["locations"][0]) == ATTENTION
    assert answer["match"] == "exact"
    assert {each.name for each in all_experiments() if each.subject == "compiled"} <= set(
        answer["applied"]
    )


@pytest.mark.matrix
def test_a_comment_in_the_models_file_silences_a_finding(project, monkeypatch):
    monkeypatch.chdir(project)
    model = project / "decoder.py"
    model.write_text(model.read_text().replace(ATTENTION, f"{ATTENTION}  # trace: ignore[{LEAK}]"))
    verdict = ranktrace.verify(command=["train.py", "--leaks"], only=LEAK)
    assert verdict.ok, verdict
    assert "1 finding ignored" in str(verdict)


@pytest.mark.matrix
def test_only_and_the_settings_name_experiments(leaky_run, tmp_path):
    settings = tmp_path / "trace.toml"
    settings.write_text(f'[severity]\n{LEAK} = "info"\n')
    verdict = ranktrace.verify(leaky_run / "run", only="Dependence, non_finite", config=settings)
    assert [(each.rule, each.severity) for each in verdict.findings] == [(LEAK, "info")]
    chosen = {each.name for each in all_experiments() if each.group == "dependence"}
    assert {*verdict.applied, *verdict.skipped} == chosen | {"non-finite"}
    assert ranktrace.check(leaky_run / "run", config=settings).ok


@pytest.mark.matrix
def test_a_script_that_crashes_is_not_verified(project):
    done = trace("verify", "--only", "update", "train.py", "--crashes-in", 5, cwd=project)
    assert done.returncode == 2
    assert "RuntimeError: no more data" in done.stderr
    assert "not verified: the command ended with status 1" in done.stderr.splitlines()[-1]


@pytest.mark.matrix
def test_a_replay_that_fails_is_not_a_pass(project):
    (project / "data.txt").write_text("")
    trace("record", "-o", "run", "train.py", "--needs", "data.txt", "--steps", 5, cwd=project)
    (project / "data.txt").unlink()
    done = trace("verify", "run", "--format", "json", cwd=project)
    assert done.returncode == 2
    answer = json.loads(done.stdout)
    assert "data.txt" in answer["failure"]
    assert {each["skipped"] for each in answer["experiments"]} == {answer["failure"]}


def test_a_run_that_cannot_be_replayed_is_checked_and_is_no_pass(make_run, cli):
    path = make_run(healthy).path
    done = cli("verify", path)
    assert done.status == 2
    assert "No experiment ran" in done.out
    assert LEAK in done.out
    assert done.err.startswith("trace: not verified: ")
    suite = ElementTree.fromstring(cli("verify", path, "--format", "junit").out)[0]
    assert suite.get("errors") == "1"
    assert cli("verify", path, "--only", "non-finite").status == 0


def test_a_foreign_run_is_not_run_unasked(leaky_run, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    done = cli("verify", leaky_run / "run")
    assert (done.status, done.out) == (2, "")
    assert "--yes" in done.err
    with pytest.raises(ranktrace.TraceError, match="yes=True"):
        ranktrace.verify(leaky_run / "run")


SAMPLE = ROOT / "traces" / "sample-v1"
SCRIPT = PROGRAMS / "verified.py"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "the script 'missing.py' does not exist"),
        (["--", "no-such-program"], "the command 'no-such-program' was not found"),
        (["--only", "dependance", SCRIPT], "did you mean 'dependence'?"),
        ([SAMPLE, "--only", " , "], "--only names nothing"),
        ([SAMPLE, "--step", 999], "step 999"),
        ([SAMPLE, "-n", 2], "-n goes with a script"),
        ([SAMPLE, SAMPLE], "Name one run"),
        (["--attempt", 1, SCRIPT], "--attempt goes with a run"),
        (["--step", -1, SCRIPT], "steps count from 0"),
        (["--step", 9, "--steps", 4, SCRIPT], "not among the first 4 steps"),
        (["-o", SAMPLE, SCRIPT], "sample-v1"),
        (["--", "true"], "nothing was recorded"),
    ],
)
def test_bad_input_gets_one_line(cli, words, message):
    done = cli("verify", *words)
    assert (done.status, done.out) == (2, "")
    (line,) = done.err.splitlines()
    assert message in line


def test_each_experiment_has_a_manual(cli):
    listed = cli("rules").out
    for experiment in all_experiments():
        assert f"{experiment.name}  " in listed
        manual = cli("rules", experiment.name).out
        assert all(part in manual for part in ("Why it matters.", "Fix.", "Not reported."))


def test_causes_and_effects_of_experiments_exist():
    names = [rule.name for rule in rules_and_experiments()]
    assert len(set(names)) == len(names)
    for rule, _, _ in all_experiments():
        assert {*rule.explained_by, *rule.explains} <= set(names), rule.name


@pytest.mark.matrix
def test_the_job_ends_when_trace_is_terminated(tmp_path):
    (tmp_path / "slow.py").write_text("import time\nprint('up', flush=True)\ntime.sleep(600)\n")
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    variables = environment(TMPDIR=str(temporary))
    command = [TRACE, "verify", "slow.py"]
    with psutil.Popen(command, cwd=tmp_path, env=variables, stderr=subprocess.PIPE) as process:
        assert process.stderr.readline() == b"up\n"
        job = process.children(recursive=True)
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    _, alive = psutil.wait_procs(job, timeout=10)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    assert list(temporary.iterdir()) == []


@pytest.mark.matrix
def test_the_pytest_fixture_verifies(project, monkeypatch):
    monkeypatch.chdir(project)
    fixture = ranktrace.TrainingTrace(project / "traces")
    with pytest.raises(AssertionError, match=LEAK):
        fixture.verify_script("train.py", "--leaks", only=LEAK, steps=4)
    assert fixture.run.step_count == 4
    fixture.assert_verified(only="gradient")
    with pytest.raises(AssertionError, match=LEAK):
        fixture.assert_verified(only="dependence")


@pytest.mark.matrix
def test_a_model_that_is_seldom_trained_by_the_same_line_is_examined(tmp_path):
    script = PROGRAMS / "two_models.py"
    done = trace("verify", "--only", "gradient", "--format", "json", script, cwd=tmp_path)
    (finding,) = alarms(json.loads(done.stdout))
    assert (finding["rule"], finding["step"]) == ("wrong-custom-backward", 5)


@pytest.mark.matrix
def test_a_script_whose_step_never_ends_is_stopped(tmp_path):
    script = PROGRAMS / "two_models.py"
    done = trace("verify", "--only", "non-finite", script, "--never-steps", cwd=tmp_path)
    assert done.returncode == 2
    assert "no step ended in 512 backward passes" in done.stderr


@pytest.mark.matrix
def test_ranks_that_wait_for_each_other_are_stopped(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.recv(torch.ones(1), 1 - dist.get_rank())\n"
    )
    done = trace("verify", "-n", 2, "stuck.py", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert "[collective-hang]" in done.stdout
    assert "the ranks were stuck" in done.stderr


def test_an_answer_that_rests_on_nothing_is_no_pass(make_run, cli):
    done = cli("verify", make_run(healthy).path, "--only", "gradients-still-scaled")
    assert done.status == 2
    assert "no rule or experiment could be applied" in done.err


def test_a_command_may_be_named_like_a_folder(cli, tmp_path):
    (tmp_path / "true").mkdir()
    assert "nothing was recorded" in cli("verify", "--", "true", "launch").err
