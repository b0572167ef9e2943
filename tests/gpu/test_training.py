"""Whole jobs, recorded and replayed from the checkout, with nothing installed."""

import json
import shutil
import sys

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.distributed.hangs.device_queue import is_queued, progress_of
from ranktrace._analyzer.trace.opening import open_run
from tests.commands import PROGRAMS, ROOT, despite_gloo_exit_race, evidence, python_on, run

STEPS = 12


class Job:
    def __init__(self, folder, device_type, *flags, ranks=1, **variables):
        self.folder, self.device_type = folder, device_type
        shutil.copy(PROGRAMS / "on_device.py", folder / "train.py")
        self.command = [*python_on(ranks), "train.py", device_type, *flags]
        options = ["-o", "run", "--force", "--snapshot-every", 4]
        self.done = despite_gloo_exit_race(
            lambda: self.trace("record", *options, "--", *self.command, **variables)
        )
        assert self.done.returncode == 0, self.done.stderr
        self.run = open_run(folder / "run")
        assert (self.run.step_count, len(self.run.ranks)) == (STEPS, ranks)
        for rank in self.run.ranks.values():
            assert [gap.details for gap in rank.of_kind("gap")] == []
            assert all(
                update.readings_of("updated_weight") for update in rank.of_kind("optimizer_step")
            )
            if device_type == "cuda":
                assert rank.file.note("device:cuda:0") == {"kernel": "triton"}
        assert [each.message for each in check(self.run).findings if each.severity != "info"] == []

    def start(self, *words, **variables):
        variables |= {"PYTHONPATH": str(ROOT), "NCCL_SOCKET_IFNAME": "lo"}
        return run(*words, cwd=self.folder, **variables)

    def trace(self, *words, **variables):
        return self.start(sys.executable, "-P", "-m", "ranktrace", *words, **variables)

    def ask(self, *words):
        options = ["--format", "json", *(["--yes"] if words[0] == "replay" else [])]
        done = self.trace(*words, *options)
        if done.returncode == 2 and "--unprotected" in done.stderr:  # this machine has no sandbox
            done = self.trace(*words, *options, "--unprotected")
        assert done.returncode in (0, 1), done.stderr
        return json.loads(done.stdout)

    def assert_changes_no_bit(self):
        assert evidence(self.start(*self.command).stdout) == evidence(self.done.stdout)

    def assert_replays_from_a_snapshot(self):
        result = self.ask("replay", "run", "--step", 10)
        assert (result["exact"], result["from_step"], result["fallbacks"]) == (True, 8, []), result


@pytest.fixture
def job(tmp_path, device_type):
    return lambda *flags, **options: Job(tmp_path, device_type, *flags, **options)


def test_one_process_is_never_made_to_wait_and_captures_its_graph(job):
    recorded = job("--graph", QUIET="1")
    recorded.assert_changes_no_bit()
    rank = recorded.run.rank(0)
    assert [each.details["step"] for each in rank.of_kind("snapshot")] == [4, 8, 12]
    assert all(each.value("loss") > 0 for each in rank.of_kind("backward"))


def test_replay_restores_the_generator_and_tf32(job, device_type):
    recorded = job(HASTY="1")
    rank = recorded.run.rank(0)
    assert rank.of_kind("settings")[0].details["matmul_precision"] == "tf32"
    generator = ("", "cuda" if device_type == "cuda" else "torch")
    states = [each.column("rng_after", "hash")[generator] for each in rank.of_kind("forward")]
    assert len(set(states)) == STEPS
    recorded.assert_replays_from_a_snapshot()


def test_one_rank_of_nccl_has_each_collective_seen_to_its_end(job, device_type):
    recorded = job("--one-rank", QUIET="1")
    recorded.assert_changes_no_bit()
    rank = recorded.run.rank(0)
    calls = [each for each in rank.of_kind("collective") if 2 <= each.step <= 6]
    assert sum(each.subject == "all_reduce" for each in calls) == 5 * 3
    assert {is_queued(each) for each in calls} == {device_type == "cuda"}
    progress = progress_of(rank)
    assert all(progress[each.seq][0] == "done" for each in calls if is_queued(each))
    recorded.assert_replays_from_a_snapshot()


def test_fsdp_with_its_own_streams(job):
    job("--one-rank", "--fsdp").assert_changes_no_bit()


def test_two_gloo_ranks_share_the_device(job):
    recorded = job(ranks=2)
    assert recorded.ask("diff", "run")["equal"]
    recorded.assert_replays_from_a_snapshot()


def test_amp(job):
    recorded = job("--amp")
    recorded.assert_changes_no_bit()
    assert {each.details["autocast"] for each in recorded.run.rank(0).of_kind("forward")} != {None}
    recorded.assert_replays_from_a_snapshot()


def test_compile(job):
    job("--compile").assert_changes_no_bit()
