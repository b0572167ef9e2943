"""What must hold for the run of a killed job."""

import contextlib
import functools
import io
import json
import zlib
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import h5py

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.stored import stored_steps, tensor_files_of
from ranktrace._cli.main import main
from tests.commands import trace
from tests.stress.running import SNAPSHOT_EVERY, STEPS


def verify(job, reference, with_replay=False):
    """`reference` is the run of a job that was left alone. Returns the steps that were compared."""
    before = state_of(job.run)
    if not job.steps() and (shown := _call("show", job.run)).status:
        assert (shown.status, shown.err.count("\n")) == (2, 1), shown.err
        return 0
    run, good = open_run(job.run), _truth(reference)
    assert run.status != "running"
    assert all(each.startswith("there is no trace of") for each in run.warnings), run.warnings
    for number, truth in good.items():
        reported = job.said(f"rank{number}", "steps")
        if reported or number in run.ranks:
            _verify_rank(run.rank(number), *truth, reported, job.cut_snapshots.get(f"rank{number}"))
    _verify_commands(job, run, reference)
    if with_replay and (step := min(rank.step_count for rank in run.ranks.values())):
        words = ["replay", "run", "--step", step - 1, "--format", "json"]
        done = trace(*words, cwd=job.folder, XDG_STATE_HOME=str(job.folder / "state"))
        assert done.returncode == 0, done.stdout + done.stderr
        assert json.loads(done.stdout)["exact"]
    assert state_of(job.run) == before, "reading has changed the run"
    return sum(rank.step_count for rank in run.ranks.values())


def state_of(folder):
    statuses = {path: path.stat() for path in [folder, *folder.rglob("*")] if folder.exists()}
    return {path: (each.st_size, each.st_ctime_ns) for path, each in statuses.items()}


@functools.cache
def _truth(reference):
    ranks = open_run(reference).ranks.items()
    return {number: (list(map(_hashes, rank.steps)), _snapshots(rank)) for number, rank in ranks}


def _verify_rank(rank, true_steps, true_snapshots, reported, cut_snapshot):
    # A step is committed before the script hears that it has ended.
    assert rank.step_count in (reported, reported + 1), (rank.number, rank.step_count, reported)
    for step in rank.steps:
        ours, theirs = _hashes(step), true_steps[step.number]
        assert ours == theirs if step.number < reported else ours <= theirs, step.number
    ours = _snapshots(rank)
    assert ours.items() <= true_snapshots.items(), f"a snapshot of rank {rank.number} is wrong"
    if rank.ended_well:
        assert rank.step_count == STEPS, f"rank {rank.number} did not end well"
        # A script may end while a thread is still writing one.
        due = set(range(SNAPSHOT_EVERY, cut_snapshot or reported + 1, SNAPSHOT_EVERY))
        assert due <= set(ours), f"rank {rank.number} has lost a snapshot"


def _hashes(step):
    return Counter(
        (event.kind, reading.role, name, tensor.hash)
        for event in step.events
        # Generators differ until all are seeded, and the exit comes early when a peer has died.
        if event.kind not in ("seed", "exit")
        for reading in event.readings
        for name, tensor in reading.tensors().items()
    )


def _snapshots(rank):
    """Those that `trace show` lists."""
    listed = stored_steps(rank).snapshots
    files = [each for each in tensor_files_of(rank) if each.purpose == "snapshot"]
    return {each.step: _digest(each) for each in files if each.step in listed}


def _digest(bundle):
    names = []
    for path in (bundle.path, *bundle.shared_files()):
        with h5py.File(path, locking=False) as file:
            file.visititems(
                lambda name, each: names.append(name) if "dtype" in each.attrs else None
            )
    assert {entry["dataset"] for entry in bundle.read_index()["buffers"]} < set(names)
    return {name: zlib.crc32(bundle.load(name)) for name in names}


def _verify_commands(job, run, reference):
    answers = {
        "show": _call("show", job.run),
        "check": _call("check", job.run, "--format", "json"),
        "diff": _call("diff", job.run, reference),
        "report": _call("report", job.run, "-o", job.folder / "report.html"),
        "export": _call("export", job.run, "-o", job.folder / "tables"),
    }
    if not run.step_count and answers["diff"].status == 2:  # killed before it read any tensor
        assert "have no step and no tensor in common" in answers.pop("diff").err
    was_killed = any(not (rank.exit or rank.exception) for rank in run.ranks.values())
    for name, answer in answers.items():
        said = answer.out + answer.err
        assert answer.status in ((0, 1) if name in ("check", "diff") else (0,)), f"{name}: {said}"
        for rank in run.ranks.values() if was_killed and run.status != "complete" else ():
            assert f"step {rank.step_count}, " in said, f"{name} omits rank {rank.number}: {said}"
    findings = json.loads(answers["check"].out)["findings"]
    for alarm in (each for each in findings if each["severity"] != "info"):
        if run.missing_ranks:  # the victim had recorded nothing, so only its peer can be named
            assert alarm["rule"] == "rank-crashed", alarm
            assert f"no trace of rank {run.missing_ranks[0]}" in alarm["remedy"], alarm
        else:
            assert alarm["rule"] == "rank-died", alarm


def _call(*words):
    """In this process, which saves most of the time."""
    with (
        mock.patch("sys.argv", ["trace", *map(str, words)]),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        try:
            main()
        except SystemExit as ending:
            return SimpleNamespace(status=ending.code or 0, out=out.getvalue(), err=err.getvalue())
