"""Backward passes that do not go through `torch.autograd.backward`."""

import pytest

import ranktrace
from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run
from tests.commands import PROGRAMS, ask, evidence
from tests.experimenting import results_of, run_with_experiments, verdict_of

PROGRAM = PROGRAMS / "engine_calls.py"
STEPS, NAN_STEP = 8, 3


@pytest.fixture
def record(forker, tmp_path):
    def record(*arguments):
        done = forker.run(PROGRAM, *arguments, cwd=tmp_path, record_into="run")
        assert done.returncode == 0, done.stderr
        run = open_run(tmp_path / "run")
        assert [gap.details for gap in run.rank(0).of_kind("gap")] == []
        return run, evidence(done.stdout)

    return record


def source_line(event):
    return PROGRAM.read_text().splitlines()[event.stack[0][1] - 1]


@pytest.mark.parametrize(
    ("loop", "backwards", "grad_calls"),
    [
        ("plain", 1, 0),
        ("direct", 2, 0),
        ("freed_output", 1, 0),
        ("on_a_thread", 1, 0),
        ("two_threads", 2, 0),
        ("assigned", 0, 1),
        ("penalty", 1, 1),
        ("maml", 2, 4),
    ],
)
def test_each_pass_is_one_event_of_its_kind_and_no_alarm(record, ran, loop, backwards, grad_calls):
    run, weights = record(loop)
    rank = run.rank(0)
    assert weights == evidence(ran("engine_calls", loop).stdout)
    assert run.step_count == STEPS
    for step in rank.steps[:STEPS]:
        assert len(step.of_kind("backward")) == backwards
        assert len(step.of_kind("autograd_grad")) == grad_calls
    assert [finding.message for finding in check(run).findings] == []


def test_a_direct_call_has_its_line_its_loss_and_its_gradients(record):
    run, _ = record("direct")
    step = run.rank(0).steps[2]
    first, second = step.of_kind("backward")
    assert first.details == {"direct": True}
    assert source_line(first).endswith("# calls the engine")
    assert first.value("loss") > 0
    assert second.hashes("carried_gradient") == first.hashes("gradient")
    assert second.hashes("gradient") == step.updates[0].call.hashes("applied_gradient")


def test_the_placeholder_of_a_freed_output_is_not_taken_for_the_loss(record):
    run, _ = record("freed_output")
    for backward in run.rank(0).of_kind("backward"):
        assert backward.readings_of("gradient")
        assert not backward.readings_of("loss")


def test_what_checkpointing_does_under_grad_belongs_to_that_call(record):
    run, _ = record("penalty")
    step = run.rank(0).steps[2]
    (call,) = step.of_kind("autograd_grad")
    assert call.details == {"create_graph": True}
    assert [child.kind for child in call.children] == ["forward"]
    assert not step.of_kind("seed")


@pytest.mark.parametrize("loop", ["direct", "freed_output", "assigned"])
def test_a_nan_is_reported_at_its_step(record, loop):
    run, _ = record(loop, "--nan")
    (finding,) = check(run).findings
    assert (finding.rule, finding.step) == ("non-finite", NAN_STEP)
    assert "input of this call is" in finding.message


def test_a_run_of_the_first_release_equals_one_with_its_direct_calls_seen(forker, tmp_path):
    for name, flags in (("old", ["--first-release"]), ("new", [])):
        forker.run(PROGRAM, "direct", *flags, cwd=tmp_path, record_into=name)
    old, new = tmp_path / "old", tmp_path / "new"
    assert not open_run(old).rank(0).of_kind("backward")
    assert ranktrace.diff(old, new).equal
    assert ranktrace.check(new, against=old).findings == []


@pytest.mark.matrix
@pytest.mark.parametrize("arguments", [("direct",), ("direct", "--first-release"), ("maml",)])
def test_dry_steps_lead_to_an_exact_replay(recorded, arguments):
    folder = recorded(PROGRAM, *arguments, options=("--snapshot-every", 4)).folder
    result = ask("replay", "run", "--step", 6, cwd=folder)
    assert (result["exact"], result["method"], result["fallbacks"]) == (True, "dry-steps", [])


@pytest.mark.parametrize("loop", ["direct", "assigned"])
def test_experiments_examine_the_pass_and_record_none_of_their_own(forker, tmp_path, loop):
    done = run_with_experiments(forker, [PROGRAM, loop], tmp_path / "run", ranks=1)
    assert done.returncode == 0, done.stderr
    verdict = verdict_of(tmp_path / "run", results_of(tmp_path / "run"))
    assert "wrong-gradient" in verdict.applied
    assert verdict.findings == []
    steps = open_run(tmp_path / "run").rank(0).steps[:STEPS]
    assert len({len(step.of_kind("backward", "autograd_grad")) for step in steps}) == 1


def test_dynamo_compiles_nothing_more_around_a_backward_in_a_compiled_step(forker, ran, tmp_path):
    done = forker.run(PROGRAMS / "compiled_backward.py", cwd=tmp_path, record_into="run")
    assert int(done.stdout.split()[0]) > 0
    assert done.stdout == ran("compiled_backward").stdout
    assert open_run(tmp_path / "run").rank(0).of_kind("backward")
