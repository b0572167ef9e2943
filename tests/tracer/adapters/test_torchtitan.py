"""torchtitan's real optimizer step and chunked loss, under FSDP2 on two ranks."""

import re

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.training.step_metrics import quick_step_metrics
from tests.commands import PROGRAMS, ask, despite_gloo_exit_race

pytestmark = pytest.mark.matrix

TITAN = PROGRAMS / "titan.py"


@pytest.fixture
def saving(recorded):
    return recorded(TITAN, "--save", ranks=2, options=("--snapshot-every", 4))


def test_each_step_has_the_loss_rate_and_norm_that_torchtitan_logs(saving):
    trace = open_run(saving.run)
    assert (trace.step_count, trace.warnings, check(trace).alarms) == (12, [], [])
    rank = trace.rank(0)
    printed = re.findall(r"loss (\S+) norm (\S+) rate (\S+)", saving.stdout)
    for step, figures in zip(rank.steps[:12], printed, strict=True):
        metrics = quick_step_metrics(rank, step)
        shown = [metrics.loss, metrics.gradient_norm_before_clipping, metrics.learning_rate]
        assert shown == pytest.approx([float(each) for each in figures], rel=1e-5)


def test_each_gradient_is_read_by_the_one_optimizer_that_applies_it(saving):
    (update,) = open_run(saving.run).rank(0).steps[2].updates
    head, rest = [
        {name for _, name in each.hashes("applied_gradient")} for each in update.inner_steps
    ]
    assert head == {"lm_head.weight"}
    assert len(rest) == 5
    assert not head & rest
    assert {name for _, name in update.weights("hash")} == head | rest


def test_a_step_replays_from_a_snapshot(saving):
    result = ask("replay", "run", "--step", 10, cwd=saving.folder)
    assert (result["exact"], result["from_step"], result["fallbacks"]) == (True, 8, []), result


def test_the_dummy_step_before_a_load_is_no_update(saving, forker, tmp_path):
    words = [TITAN, "--resume", saving.folder / "checkpoint"]
    done = despite_gloo_exit_race(
        lambda: forker.run(*words, cwd=tmp_path, ranks=2, record_into="run")
    )
    assert done.returncode == 0, done.stderr
    trace = open_run(tmp_path / "run")
    assert sum(len(step.updates) for step in trace.rank(0).steps) == 8
    assert (trace.step_count, check(trace).alarms) == (8, [])


def test_a_nan_gradient_at_which_the_trainer_stops_is_found(recorded):
    trace = open_run(recorded(TITAN, "--nan", ranks=2, fails=True).run)
    (finding,) = [each for each in check(trace).alarms if each.rule == "non-finite"]
    assert (finding.step, finding.blame) == (5, [1])
