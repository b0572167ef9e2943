"""The five problems that started the project, with real Accelerate and real DeepSpeed."""

import pytest

from tests.commands import ask, trace
from tests.corpus.cases import Case

RULES = {
    "seed_deepspeed_update_in_backward": "hyperparameter-set-after-update",
    "seed_scheduler_stepped_per_process": "scheduler-too-fast",
    "seed_frozen_after_wrap": "parameter-frozen-after-wrap",
    "seed_frozen_without_optimizer": "parameter-frozen-after-wrap",
    "seed_adapter_added_after_wrap": "parameter-added-after-wrap",
    "seed_wrapper_bypassed": "ddp-wrapper-bypassed",
    "seed_no_sync_forward_outside": "no-sync-ineffective",
}


def all_of_them(*quick):
    names = [pytest.param(name, marks=[pytest.mark.matrix] * (name not in quick)) for name in RULES]
    return pytest.mark.parametrize("name", names)


def alarms(recording):
    findings = ask("check", "run", cwd=recording.folder)["findings"]
    return [finding for finding in findings if finding["severity"] != "info"]


@all_of_them(
    "seed_wrapper_bypassed", "seed_scheduler_stepped_per_process", "seed_frozen_after_wrap"
)
def test_one_finding_at_the_culprit_line(recorded_case, name, tmp_path):
    case, recording = Case.named(name), recorded_case(name)
    (finding,) = alarms(recording)
    assert (finding["rule"], finding["step"]) == (RULES[name], case.facts["step"])
    assert finding["category"] in case.facts["expect"]
    assert finding["ranks"] == [0, 1]
    assert case.culprits & {at["line"] for at in finding["locations"][:2]}
    assert f"[{RULES[name]}]" in recording.stderr
    assert recording.stderr.endswith("Next: trace check run\n")
    assert trace("report", recording.run, cwd=tmp_path).returncode == 0
    assert RULES[name] in (tmp_path / "report.html").read_text()


@all_of_them("seed_wrapper_bypassed")
def test_the_fixed_twin_is_silent_and_diff_tells_them_apart(recorded_case, name):
    faulty, fixed = recorded_case(name), recorded_case(name, "--fixed")
    assert alarms(fixed) == []
    equal = [ask("diff", "run/rank0", "run/rank1", cwd=r.folder)["equal"] for r in (faulty, fixed)]
    assert equal == ["diverges" not in Case.named(name).facts, True]


@all_of_them("seed_wrapper_bypassed")
def test_the_last_step_replays_exactly(recorded_case, name):
    folder = recorded_case(name).folder
    step = max(ask("show", "run", cwd=folder)["steps"] - 1, 0)
    result = ask("replay", "run", "--step", step, cwd=folder)
    assert (result["step"], result["exact"], result["ranks"]) == (step, True, [0, 1])
    assert result["compared"]["weight"] > 0
