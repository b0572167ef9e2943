"""Training in CUDA graphs, on a stand-in device. tests/gpu/test_graphs.py runs it on a real one."""

import json
import sys
from types import SimpleNamespace

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.distributed.hangs.device_queue import is_queued, progress_of
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.training.step_metrics import quick_step_metrics
from tests.commands import PROGRAMS, ROOT, despite_gloo_exit_race, evidence, run

PROGRAM = PROGRAMS / "graphed.py"
STEPS, WARM_UP, BAD_STEP = 16, 3, 13
IN_A_GRAPH = "the values that it needs cannot be read inside a CUDA graph"
matrix = pytest.mark.matrix


@pytest.fixture(scope="module")
def device_type():
    return "cpu"


@pytest.fixture(scope="module")
def train(forker, device_type, tmp_path_factory):
    jobs = {}

    def train_once(line, ranks=1, is_recorded=True):
        key = (*line.split(), ranks, is_recorded)
        if key not in jobs:
            folder = tmp_path_factory.mktemp("graphed")
            words = [PROGRAM, device_type, *line.split()]
            into = "run" if is_recorded else None
            done = forker.run(*words, cwd=folder, ranks=ranks, record_into=into)
            assert done.returncode == 0, done.stderr
            jobs[key] = SimpleNamespace(evidence=evidence(done.stdout))
            if is_recorded:
                jobs[key].run = open_run(folder / "run")
                jobs[key].rank = jobs[key].run.rank(0)
        return jobs[key]

    return train_once


def alarms(job):
    verdict = check(job.run)
    assert not verdict.withheld
    assert not verdict.shortfall
    return [(each.rule, each.step) for each in verdict.alarms]


def assert_counts_steps_right(job):
    assert job.run.step_count == STEPS
    assert [update.call.predicted_step for update in job.rank.updates] == list(range(STEPS))


def assert_has_the_eager_readings(job, eager):
    """Whatever a replay has read is what the same call reads when it runs eagerly."""
    assert job.evidence == eager.evidence
    kinds = ("forward", "backward", "scale_loss", "clip", "optimizer_step", "scaler_update")
    ours = [event for event in job.rank.events if event.kind in kinds]
    theirs = [event for event in eager.rank.events if event.kind in kinds]
    for call, other in zip(ours, theirs, strict=True):
        assert (call.name, call.stack[0].line) == (other.name, other.stack[0].line)
        if call.inside("graph_replay"):
            for reading in call.readings:
                assert reading.rollup in other.rollups(reading.role), (call, reading.role)


def roles_read(step):
    return {reading.role for event in step.events for reading in event.readings}


@pytest.mark.parametrize(
    ("form", "flags", "unread"),
    [
        ("step", "", []),
        pytest.param("passes", "--zero-outside", [], marks=matrix),
        ("step", "--scaler --clip", ["gradient"]),
        pytest.param(
            "step",
            "--accumulate --zero-inside",
            ["carried_gradient", "gradient", "input"],
            marks=matrix,
        ),
        pytest.param("passes", "", [], marks=matrix),
        pytest.param("step", "--scaler --unscale-by-hand", ["gradient"], marks=matrix),
        pytest.param("step", "--schedule", [], marks=matrix),
        pytest.param("step", "--scaler", ["applied_gradient", "gradient"], marks=matrix),
        pytest.param("step", "--free-gradients", ["applied_gradient", "gradient"], marks=matrix),
    ],
)
def test_a_replayed_step_is_recorded_as_an_eager_one_would_be(train, form, flags, unread):
    job, eager = train(f"{form} {flags}"), train(f"eager {flags}")
    assert_counts_steps_right(job)
    assert_has_the_eager_readings(job, eager)
    assert alarms(job) == []

    (capture,) = job.rank.of_kind("graph_capture")
    replays = job.rank.of_kind("graph_replay")
    assert [(each.step, each.link) for each in replays] == [
        (step, capture) for step in range(WARM_UP, STEPS)
    ]
    for replay in replays:
        assert replay.outcome["unread"] == sorted([*unread, "output", "rng_after", "rng_before"])
        step = job.rank.steps[replay.step]
        expected = {"weight", "input", "loss", "gradient", "applied_gradient", "updated_weight"}
        assert expected - set(unread) <= roles_read(step)
        eager_loss = quick_step_metrics(eager.rank, eager.rank.steps[replay.step]).loss
        assert quick_step_metrics(job.rank, step).loss == eager_loss


@pytest.mark.parametrize("line", ["step --quiet --swap", pytest.param("passes", marks=matrix)])
def test_recording_changes_no_bit_and_waits_for_no_replay(train, line):
    assert train(line).evidence == train(line, is_recorded=False).evidence


def test_rules_that_lack_a_graphs_values_are_listed_as_skipped(train):
    whole = check(train("step").run).skipped_by_reason[IN_A_GRAPH]
    clipped = check(train("step --scaler --clip").run).skipped_by_reason[IN_A_GRAPH]
    assert whole == ["reseeded-every-step"]
    assert "gradients-not-cleared" in set(clipped) - set(whole)
    assert "non-finite" not in clipped


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("step --nan-target", "The loss is nan, and a CUDA graph hides the values that led to it."),
        pytest.param("step --nan-gradient", "this backward makes the gradient", marks=matrix),
        pytest.param("step --nan-gradient --clip", "and a CUDA graph hides", marks=matrix),
        pytest.param("passes --nan", "an input of this call is already non-finite", marks=matrix),
    ],
)
def test_a_nan_in_a_replay_is_found_in_its_step(train, line, message):
    (finding,) = check(train(line).run).alarms
    assert (finding.rule, finding.step) == ("non-finite", BAD_STEP)
    assert message in finding.message
    assert "without graphs" in finding.remedy


@matrix
@pytest.mark.parametrize(
    ("line", "rule"),
    [
        ("passes --never-zero", "gradients-not-cleared"),
        ("step --stale-input", "same-batch-every-step"),
    ],
)
def test_other_faults_of_graphed_loops_are_found(train, line, rule):
    assert [found for found, _ in alarms(train(line))] == [rule]


@matrix
def test_steps_that_a_graph_marks_are_counted(train):
    assert_counts_steps_right(train("step --mark"))


@matrix
def test_a_capture_that_fails_leaves_no_trace_of_its_calls(train):
    job = train("step --failed-capture")
    assert len(job.rank.of_kind("graph_capture")) == 2
    assert_counts_steps_right(job)
    assert_has_the_eager_readings(job, train("eager"))


def test_a_graph_whose_capture_was_not_recorded_is_a_gap(forker, tmp_path):
    done = forker.run(PROGRAM, "cpu", "step", "--record-late", cwd=tmp_path)
    assert "the capture of a CUDA graph was not recorded" in done.stderr
    verdict = check(open_run(tmp_path / "late"))
    assert verdict.shortfall == "The trace has a gap."
    assert "non-finite" not in verdict.applied


@matrix
def test_updates_by_hand_in_a_graph_are_steps(train):
    job = train("step --by-hand")
    assert [str(step.ending) for step in job.rank.steps[:-1]] == ["by hand"] * STEPS
    assert_has_the_eager_readings(job, train("eager --by-hand"))


def assert_replays_inside_real_passes(job, first_step):
    assert_counts_steps_right(job)
    assert alarms(job) == []
    for step in job.rank.steps[first_step:-1]:
        parents = {each.parent.kind for each in step.of_kind("graph_replay")}
        assert parents == {"forward", "backward"}
        assert (len(step.of_kind("forward")), len(step.of_kind("backward"))) == (1, 1)
        assert {"output", "loss", "gradient", "updated_weight"} <= roles_read(step)


def test_graphed_callables_are_replayed_inside_real_passes(train):
    job = train("callables")
    assert_replays_inside_real_passes(job, first_step=1)
    assert job.evidence == train("callables", is_recorded=False).evidence


@pytest.mark.parametrize("line", ["step --reduce", pytest.param("step --ddp", marks=matrix)])
def test_captured_collectives_are_recorded_at_each_replay(train, device_type, line):
    ranks = 1 if device_type == "cuda" else 2
    job = train(line, ranks)
    assert_counts_steps_right(job)
    assert alarms(job) == []
    eager_calls = [each.name for each in job.rank.steps[2].of_kind("collective")]
    assert "all_reduce" in eager_calls
    progress = progress_of(job.rank)
    for replay in job.rank.of_kind("graph_replay")[:-1]:
        first, *others = replay.descendants("collective")
        assert [each.name for each in (first, *others)] == eager_calls
        assert is_queued(first)
        assert not any(map(is_queued, others))
        assert progress[first.seq].state == "done"


@matrix
def test_a_rank_that_never_replays_is_blamed_for_the_hang(forker, tmp_path):
    forker.run(
        PROGRAM, "cpu", "step", "--reduce", "--leave", cwd=tmp_path, ranks=2, record_into="r"
    )
    findings = check(open_run(tmp_path / "r")).alarms
    (hang,) = [each for each in findings if each.rule == "collective-hang"]
    assert (hang.step, list(hang.blame)) == (BAD_STEP, [1])
    assert "in a CUDA graph" in hang.consequence


@pytest.fixture
def recorded_graphs(tmp_path, device_type):
    """Record with the command, and return what asks another command about the run."""

    def trace(*words):
        command = [sys.executable, "-P", "-m", "ranktrace", *words]
        return run(*command, cwd=tmp_path, PYTHONPATH=str(ROOT))

    def record(*words):
        options = ["-o", "run", "--force", "--snapshot-every", 4]
        done = despite_gloo_exit_race(
            lambda: trace("record", *options, PROGRAM, device_type, *words)
        )
        assert done.returncode == 0, done.stderr
        return lambda command, *options: trace(command, "run", "--unprotected", *options)

    return record


def answer_of(done):
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)


@matrix
@pytest.mark.parametrize("line", ["step --scaler --clip", "passes --zero-outside", "callables"])
def test_a_graphed_step_replays_exactly_from_a_snapshot(recorded_graphs, line):
    result = answer_of(recorded_graphs(*line.split())("replay", "--step", 14, "--format", "json"))
    assert (result["exact"], result["from_step"], result["fallbacks"]) == (True, 12, []), result


@matrix
def test_commands_that_need_ops_say_that_a_graph_hides_them(recorded_graphs):
    trace = recorded_graphs("step", "--nan-target", "--save")
    replayed = trace("replay")
    assert replayed.returncode == 0, replayed.stderr
    assert "CUDA graphs could not be watched" in replayed.stdout
    assert "whose ops cannot be taped" in trace("replay", "--save", "step.h5").stderr
    assert "uses a CUDA graph" in trace("verify", "--step", 5, "--format", "json").stdout


@matrix
def test_verify_experiments_on_a_step_before_the_capture(recorded_graphs):
    result = answer_of(recorded_graphs("step", "--save")("verify", "--format", "json"))
    assert (result["step"], result["findings"]) == (WARM_UP - 1, [])
    assert "wrong-update" in result["applied"]
