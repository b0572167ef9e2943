"""A run may hold several trainings. Each is checked, and judged by how it ended itself."""

import itertools
import json
import math
from dataclasses import asdict, replace
from xml.etree import ElementTree

import pytest

import ranktrace
from ranktrace._analyzer.check.config import CheckConfig
from ranktrace._analyzer.check.follow import LiveChecker
from ranktrace._analyzer.trace.opening import open_run, reopener
from ranktrace._tracer.format import run_folder as layout
from ranktrace._tracer.format.settings import RecordingSettings
from ranktrace._tracer.format.vocabulary import Note
from ranktrace._tracer.launch.supervisor.job import new_launch
from ranktrace._tracer.launch.supervisor.launch_folder import LaunchFolder
from tests.commands import PROGRAMS, trace
from tests.fabricate import FabricatedRank, fabricate, healthy

ELASTIC = {"TORCHELASTIC_RUN_ID": "job"}
_numbers = itertools.count()


def with_nan(rank):
    rank.step(0)
    rank.forward(1)
    rank.backward(1, loss=math.nan)
    rank.update()


def killed(rank):
    healthy(rank, 2)
    rank.exits = False


def raising(message):
    def program(rank):
        healthy(rank, 2)
        rank.event("exception", "RuntimeError", message=message)

    return program


def launch(folder):
    return LaunchFolder(
        folder / "run", new_launch(["sh", "job.sh"], {}, RecordingSettings(), "job")
    )


def process(recording, program, at, rank=0, of=1, environment=None, until=None, **identity):
    """It runs from second `at`, for ten seconds or `until` another."""
    made = FabricatedRank(recording.folder / f"node-{next(_numbers)}", rank, of)
    made.time_ns = int((until or at + 10) * 1e9)
    place = {"rank": rank, "world_size": of, "from_process_group": of > 1, "restarts": 0}
    facts = {"started": at, "pid": next(_numbers), "argv": ["train.py", f"--at={at}"]}
    made.writer.add_note(Note.PROCESS, facts | {"environment": environment or {}})
    made.writer.add_note(Note.RANK, place | identity)
    made.writer.add_note(Note.LAUNCH, asdict(recording.launch))
    made.writer.add_note(Note.GROUP + "0", {"ranks": made.world, "backend": "gloo"})
    program(made)
    if made.exits:
        made.event("exit")
    made.writer.commit()
    made.writer.close()


def attempts(folder):
    numbers = open_run(folder / "run").attempts
    return [open_run(folder / "run", number) for number in numbers]


def starts(folder):
    return [[rank.process["started"] for rank in run.ranks.values()] for run in attempts(folder)]


@pytest.fixture
def first_is_faulty(tmp_path):
    recording = launch(tmp_path)
    process(recording, with_nan, at=100)
    process(recording, healthy, at=200)
    recording.finish(0)
    return recording.run


def test_a_fault_of_an_earlier_attempt_fails_the_check(cli, first_is_faulty):
    checked = cli("check", "run")
    assert checked.status == 1
    assert checked.out.startswith("Attempt 0: train.py --at=100\nerror[non-finite] step 1")
    assert "trace replay run --attempt 0 --step 1" in checked.out
    assert checked.out.endswith("1 error in attempt 0, of 2 attempts.\n")
    assert [cli("check", "run", "--attempt", number).status for number in (0, 1)] == [1, 0]
    assert "error[non-finite]" in cli("check", "run", "--follow").out


def test_in_json_and_junit(cli, first_is_faulty):
    answer = json.loads(cli("check", "run", "--format", "json").out)
    assert [(each["rule"], each["attempt"]) for each in answer["findings"]] == [("non-finite", 0)]
    assert [(each["attempt"], each["steps"]) for each in answer["attempts"]] == [(0, 2), (1, 4)]
    assert answer["applied"] == answer["attempts"][1]["applied"]
    suites = ElementTree.fromstring(cli("check", "run", "--format", "junit").out)
    assert [suite.get("failures") for suite in suites] == ["1", "0"]


def test_in_reports(cli, first_is_faulty, tmp_path):
    text = cli("report", "run", "--format", "markdown").out
    assert text.startswith("## 1 error in attempt 0, of 2 attempts")
    assert "### error `non-finite`: step 1" in text
    cli("report", "run")
    page = (tmp_path / "report.html").read_text()
    assert '<header class="error">' in page
    assert "<h1>1 error in attempt 0, of 2 attempts</h1>" in page
    assert "trace report run --attempt 0" in page


def test_in_python(first_is_faulty):
    run = ranktrace.open_run(first_is_faulty)
    assert (run.attempt, run.attempts) == (1, [0, 1])
    verdict = ranktrace.check(run)
    assert (verdict.ok, [finding.attempt for finding in verdict.findings]) == (False, [0])
    assert ranktrace.check(ranktrace.open_run(first_is_faulty, attempt=1)).ok


def test_only_the_default_attempt_is_held_against_a_good_run(cli, tmp_path):
    def another_model(rank):
        rank.weights = {"other.weight": rank.weights["first.weight"][:8].repeat(8)}
        healthy(rank)

    fabricate(tmp_path, another_model)
    fabricate(tmp_path, healthy, attempt=1)
    assert cli("check", "run", "--against", fabricate(tmp_path / "good", healthy).path).status == 0


@pytest.mark.parametrize("name", ["rank0.h5", "rank0.attempt1.h5"])
def test_an_attempt_that_cannot_be_read_is_damage(cli, tmp_path, name):
    for attempt in (0, 1):
        fabricate(tmp_path, healthy, attempt=attempt)
    (tmp_path / "run" / name).write_bytes(b"")
    checked = cli("check", "run")
    assert checked.status == 2
    assert f"run/{name} cannot be read" in checked.err


def test_following_a_job_sees_an_attempt_that_came_and_went(tmp_path):
    recording = launch(tmp_path)
    process(recording, with_nan, at=100)
    process(recording, healthy, at=200)
    follower = LiveChecker(reopener(recording.run), CheckConfig(), all_attempts=True)
    (earlier,) = follower.check_if_due().others
    assert (earlier.run.status, earlier.new_findings[0].rule) == ("complete", "non-finite")
    recording.finish(0)
    (last,) = follower.follow(lambda: False)
    assert (last.others[0].new_findings, len(last.others[0].verdict.alarms)) == ([], 1)


@pytest.mark.parametrize(
    ("programs", "exit_status", "interrupted", "expected"),
    [
        ([killed, healthy], 0, False, ["killed", "complete"]),
        ([healthy, killed], 0, False, ["complete", "killed"]),
        ([killed, raising("bad")], 1, False, ["killed", "crashed"]),
        ([raising("bad"), killed], -15, True, ["crashed", "killed"]),
        ([killed, killed], -11, False, ["killed", "crashed"]),
    ],
)
def test_each_has_its_own_ending(tmp_path, programs, exit_status, interrupted, expected):
    recording = launch(tmp_path)
    for number, program in enumerate(programs):
        process(recording, program, at=100 + 100 * number)
    recording.finish(exit_status, interrupted=interrupted)
    assert [run.status for run in attempts(tmp_path)] == expected


def test_the_command_of_a_requeued_job_speaks_for_its_own_attempt(tmp_path):
    for restarts, exit_status in enumerate([-11, 0]):
        recording = launch(tmp_path)
        process(recording, killed, at=100 + 100 * restarts, restarts=restarts)
        recording.finish(exit_status)
    assert [run.status for run in attempts(tmp_path)] == ["crashed", "complete"]


def test_an_attempt_that_torchrun_restarted_has_crashed(tmp_path):
    recording = launch(tmp_path)
    process(recording, killed, at=100, environment=ELASTIC)
    process(recording, healthy, at=200, environment=ELASTIC, restarts=1)
    recording.finish(0)
    assert [run.status for run in attempts(tmp_path)] == ["crashed", "complete"]


@pytest.mark.parametrize("old_nodes_rank", [0, 1])
@pytest.mark.parametrize("finishing", [(), (0,), (1,), (0, 1), (1, 0)])
def test_a_node_that_joins_trains_with_the_restarted_one(tmp_path, old_nodes_rank, finishing):
    old, new = nodes = launch(tmp_path), launch(tmp_path)
    for node in nodes:  # so that they are seen to have met
        node.launch = replace(node.launch, started=0)
        node.launch.save(node.folder)
    process(old, killed, at=100, environment=ELASTIC)
    process(old, healthy, at=200, rank=old_nodes_rank, of=2, environment=ELASTIC)
    process(new, healthy, at=200, rank=1 - old_nodes_rank, of=2, environment=ELASTIC)
    for number in finishing:
        nodes[number].finish(0)
    assert starts(tmp_path) == [[100], [200, 200]]
    assert [(run.attempt, run.warnings) for run in attempts(tmp_path)] == [(0, []), (1, [])]


def test_ranks_that_lose_each_other_when_a_job_is_scaled_up_have_not_crashed(cli, tmp_path):
    recording = launch(tmp_path)
    for rank, program in enumerate([killed, raising("Connection closed by peer")]):
        process(recording, program, at=100, rank=rank, of=2, environment=ELASTIC)
    for rank in range(3):
        process(recording, healthy, at=200, rank=rank, of=3, environment=ELASTIC)
    recording.finish(0)
    assert [run.status for run in attempts(tmp_path)] == ["killed", "complete"]
    assert cli("check", "run").status == 0


def test_two_nodes_that_finish_their_rank_0_at_once_get_a_name_each(tmp_path):
    run = launch(tmp_path).run
    place = layout.ProcessPlace(run, 0)
    with layout.free_name(run, place) as first, layout.free_name(run, place) as second:
        first.touch()
    with layout.free_name(run, place) as third:
        assert [first.name, second.name, third.name] == ["rank0.h5", *["rank0.attempt1.h5"] * 2]


def test_groups_that_train_at_once_are_told_apart_by_their_stores(cli, tmp_path):
    recording = launch(tmp_path)
    for at, (store, rank) in enumerate([("a", 0), ("b", 1), ("b", 0), ("a", 1)], 100):
        process(recording, healthy, at=at, rank=rank, of=2, store=store)
    recording.finish(0)
    assert starts(tmp_path) == [[100, 103], [102, 101]]
    assert "attempt 1" in cli("diff", "run/rank1.h5", "run/rank0.h5").out


def test_a_rank_does_not_fill_the_place_of_one_that_left_no_trace(tmp_path):
    recording = launch(tmp_path)
    process(recording, raising("bad"), at=100, rank=0, of=2)
    process(recording, healthy, at=200, rank=1, of=2)
    process(recording, healthy, at=201, rank=0, of=2)
    recording.finish(0)
    assert starts(tmp_path) == [[100], [201, 200]]


def test_a_rank_that_died_before_it_joined_its_group_is_no_helper(tmp_path):
    recording = launch(tmp_path)
    failing = lambda rank: rank.event("exception", "OSError", message="no data")  # noqa: E731
    process(recording, failing, at=100, until=100.5, rank=1, of=2, from_process_group=False)
    process(recording, killed, at=102, rank=0, of=2)
    for rank in range(2):
        process(recording, healthy, at=200, rank=rank, of=2, restarts=1)
    recording.finish(0)
    assert starts(tmp_path) == [[102, 100], [200, 200]]


def test_a_process_that_trains_beside_a_process_group_is_an_attempt(tmp_path):
    recording = launch(tmp_path)
    process(recording, with_nan, at=100)
    process(recording, lambda rank: rank.forward(0), at=150)
    for rank in range(2):
        process(recording, healthy, at=200, rank=rank, of=2)
    recording.finish(0)
    assert starts(tmp_path) == [[200, 200], [100]]
    assert open_run(recording.run).attempt == 0
    assert [finding.attempt for finding in ranktrace.check(recording.run).findings] == [1]


def test_a_real_sweep(tmp_path):
    done = trace("record", "-o", "run", PROGRAMS / "sweep.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert ", of 5 attempts." in done.stderr
    runs = attempts(tmp_path)
    endings = sorted((run.step_count, len(run.ranks), run.status) for run in runs)
    assert endings == [
        (2, 1, "killed"),
        (3, 1, "crashed"),
        (4, 1, "complete"),
        (5, 2, "complete"),
        (6, 2, "complete"),
    ]
    assert all(len({rank.step_count for rank in run.ranks.values()}) == 1 for run in runs)
    rules = [each.rule for each in ranktrace.check(tmp_path / "run").findings]
    assert sorted(rules) == ["non-finite", "rank-crashed"]
