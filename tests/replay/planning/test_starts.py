"""How long each start is expected to take, and which of them need `--full`."""

import pytest

import ranktrace
from ranktrace._replay.planning import starts
from ranktrace._replay.planning.plan import ReplayOptions, make_plan
from ranktrace._replay.planning.starts import RankSnapshot, estimate_start
from ranktrace._replay.result import ReplayMethod
from ranktrace._tracer.format.vocabulary import Note
from tests.commands import PROGRAMS

SECOND = 10**9
HOUR = 3600


def job(*, on_gpu=False, has_loader=True, step_seconds=60, batch_seconds=1):
    """Twenty steps whose time lies between the calls, as when `loss.item()` waits for a GPU."""

    def program(rank):
        if on_gpu:
            rank.writer.add_note(Note.DEVICE + "cuda:0", {"kernel": "triton"})
        if has_loader:
            rank.event("loader_pass", "DataLoader", length=100)
        for number in range(20):
            if has_loader:
                with rank.call("batch", "DataLoader"):
                    rank.time_ns += batch_seconds * SECOND
            rank.step(number)
            rank.time_ns += step_seconds * SECOND

    return program


@pytest.fixture
def planned(make_run, tmp_path):
    """The plan for step 19, and a snapshot before step 18."""

    def plan(program, **launched):
        run = make_run(program, cwd=str(tmp_path), **launched)
        for event in run.rank(0).events:
            event.predicted_step = event.step
        seq = run.rank(0).steps[18].events[0].seq
        return make_plan(run, 19, None, ReplayOptions()), {0: RankSnapshot(tmp_path, seq, 18, 18)}

    return plan


def test_dry_steps_on_a_gpu_take_as_long_as_the_batches(planned):
    plan, snapshots = planned(job(on_gpu=True))
    dry = estimate_start(plan, ReplayMethod.DRY_STEPS, snapshots)
    splice = estimate_start(plan, ReplayMethod.SPLICE, snapshots)
    assert dry.seconds - splice.seconds == pytest.approx(15, abs=0.5)
    assert starts.is_affordable(plan, dry)


def test_dry_steps_on_a_cpu_take_all_the_time_between_calls(planned):
    plan, snapshots = planned(job())
    dry = estimate_start(plan, ReplayMethod.DRY_STEPS, snapshots)
    assert dry.seconds == pytest.approx(19 * 61, abs=2)


@pytest.mark.parametrize(("has_loader", "first"), [(True, "splice"), (False, "dry-steps")])
def test_a_splice_goes_first_only_with_a_loader(planned, monkeypatch, has_loader, first):
    plan, snapshots = planned(job(has_loader=has_loader))
    monkeypatch.setattr(starts, "_usable_snapshots", lambda _: iter([snapshots]))
    assert starts.candidate_starts(plan)[0].method == first


def test_hours_in_a_queue_are_no_part_of_a_rerun(planned):
    plan, _ = planned(job(step_seconds=0), started=1e9 - 5 * HOUR)
    assert estimate_start(plan, ReplayMethod.RERUN, {}).seconds == pytest.approx(20, abs=1)


@pytest.fixture
def long_run(make_run, tmp_path):
    """If it is ever started, it leaves a file."""
    command = ["touch", str(tmp_path / "started")]
    yield make_run(job(step_seconds=HOUR), cwd=str(tmp_path), command=command).path
    assert not (tmp_path / "started").exists()


REFUSAL = "from the start, takes about 19.0 hours; --full allows that"


@pytest.mark.parametrize("command", ["replay", "verify"])
def test_the_first_start_needs_full_too(long_run, cli, command):
    done = cli(command, long_run, "--step", 19, "--yes", "--unprotected")
    assert done.status == 2
    assert REFUSAL in " ".join((done.out + done.err).split())


def test_the_python_api_needs_full_too(long_run):
    with pytest.raises(ranktrace.TraceError, match=REFUSAL):
        ranktrace.replay(long_run, step=19, yes=True, unprotected=True)


@pytest.mark.matrix
def test_dry_steps_that_prove_slower_than_estimated_are_given_up(recorded, cli, monkeypatch):
    run = recorded(PROGRAMS / "hard_to_skip.py", "slow_data", options=("--snapshot-every", 10)).run
    monkeypatch.setattr(starts, "LONGEST_START_SECONDS", 1)
    monkeypatch.setattr(starts, "seconds_to_rerun", lambda *_: HOUR)
    monkeypatch.setattr(starts, "seconds_saved", lambda _, way, __: HOUR * (way == "dry-steps"))
    done = cli("replay", run, "--step", 12)
    assert done.status == 2
    assert "reached by dry steps, takes about" in " ".join(done.err.split())
