"""The adapter for TransformerEngine, against layers that stand in for its own."""

import shutil

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run
from tests.commands import PROGRAMS, ask, despite_gloo_exit_race, trace
from tests.fabricate import MODEL, noise

PROGRAM = PROGRAMS / "fused_layers"


@pytest.mark.parametrize(("dropout", "draws_idly"), [(0.0, True), (0.1, None)])
def test_main_grad_is_read_and_never_the_dummy(forker, tmp_path, dropout, draws_idly):
    words = [PROGRAM / "train.py", dropout]
    done = despite_gloo_exit_race(
        lambda: forker.run(*words, cwd=tmp_path, ranks=2, record_into="run")
    )
    assert done.returncode == 0, done.stderr
    run = open_run(tmp_path / "run")
    assert (run.step_count, check(run).alarms) == (12, [])
    for backward in run.rank(0).of_kind("backward"):
        assert len(backward.nonzero("gradient")) == 1
        assert not backward.nonfinite("gradient") + backward.nonfinite("local_gradient")
    assert run.rank(0).of_kind("model")[0].details.get("idle_draws") is draws_idly


@pytest.mark.parametrize(
    ("draws_idly", "dropout_layers", "is_reported"),
    [(True, 0, False), (True, 1, True), (False, 0, True)],
)
def test_idle_draws_are_not_taken_for_dropout(findings, draws_idly, dropout_layers, is_reported):
    def program(rank):
        rank.event("model", MODEL, idle_draws=draws_idly)
        rank.wrap()
        for step in range(4):
            with rank.call("forward", MODEL, 10, dropout=[dropout_layers, 0]) as forward:
                forward.read("rng_before", {"cuda": noise(step)})
                forward.read("input", {"0": noise("batch", step, rank.number)})
                rank.event("ddp_forward", "DDP", 10)
                forward.read("rng_after", {"cuda": noise(step + 1)})
            rank.backward(step, averaged=True)
            rank.update()

    rules = [finding.rule for finding in findings(program, ranks=2)]
    assert ("same-noise-on-all-ranks" in rules) == is_reported


@pytest.mark.matrix
def test_a_snapshot_holds_the_amax_history(tmp_path):
    shutil.copytree(PROGRAM, tmp_path, dirs_exist_ok=True)
    done = trace("record", "-o", "run", "--snapshot-every", 4, "train.py", 0, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    result = ask("replay", "run", "--step", 10, cwd=tmp_path)
    assert (result["exact"], result["from_step"], result["fallbacks"]) == (True, 8, []), result
