"""Runs tests/programs/megatron_lm on a CPU or a GPU, and says what must hold of its recordings."""

import json
import re
import shutil
import sys

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.training.step_metrics import quick_step_metrics
from tests.commands import PROGRAMS, ROOT, despite_gloo_exit_race, python_on, run

PROGRAM = PROGRAMS / "megatron_lm"
STEPS, FAULTY_STEP = 12, 6
LAYOUTS = {
    "data": "--overlap --fusion",
    "tensor": "--split tensor",
    "pipeline": "--split pipeline --interleave --overlap",
    "expert": "--split expert",
}


class ForkedJob:
    """Recorded by `ranktrace.record()`, in processes that need not import torch."""

    def __init__(self, forker, folder, device, flags, ranks=2):
        self.words = [PROGRAM / "train.py", device, *flags.split()]

        def record():
            shutil.rmtree(folder / "run", ignore_errors=True)
            return forker.run(*self.words, cwd=folder, ranks=ranks, record_into="run")

        self.take(despite_gloo_exit_race(record), folder, ranks)

    def take(self, done, folder, ranks):
        assert done.returncode == 0, done.stderr
        self.stdout = done.stdout
        self.run = open_run(folder / "run")
        assert (self.run.step_count, len(self.run.ranks), self.run.warnings) == (STEPS, ranks, [])
        assert [
            gap.details for rank in self.run.ranks.values() for gap in rank.of_kind("gap")
        ] == []

    @property
    def alarms(self):
        return check(self.run).alarms

    def assert_shows_what_megatron_prints(self):
        """Losses, skipped steps, and the norm over all ranks before clipping."""
        last_rank = self.run.rank(len(self.run.ranks) - 1)
        printed = re.findall(r"step \d+ loss (\S+) norm (\S+)", self.stdout)
        assert len(printed) == STEPS
        for step, (loss, norm) in zip(last_rank.steps, printed, strict=False):
            metrics = quick_step_metrics(last_rank, step)
            assert metrics.loss == pytest.approx(float(loss), rel=1e-5)
            assert [update.skipped for update in step.updates] == [norm == "None"]
            if norm != "None":
                assert metrics.gradient_norm_before_clipping == pytest.approx(float(norm), rel=1e-5)
                assert metrics.learning_rate > 0

    def assert_blames_the_last_rank_for_a_nan(self):
        (finding,) = self.alarms
        assert (finding.rule, finding.step) == ("non-finite", FAULTY_STEP)
        assert (finding.ranks, finding.blame) == ([0, 1], [1])


class LaunchedJob(ForkedJob):
    """Recorded by `trace record` from the checkout, so that it can be replayed."""

    def __init__(self, folder, device, flags, ranks=2):
        self.folder = folder
        shutil.copytree(PROGRAM, folder, dirs_exist_ok=True)
        command = [*python_on(ranks), "train.py", device, *flags.split()]
        options = ["-o", "run", "--force", "--snapshot-every", 4]
        done = despite_gloo_exit_race(lambda: self.trace("record", *options, "--", *command))
        self.take(done, folder, ranks)

    def trace(self, *words):
        command = [sys.executable, "-P", "-m", "ranktrace", *words]
        return run(*command, cwd=self.folder, PYTHONPATH=str(ROOT))

    def assert_replays_from_a_snapshot(self, *options):
        done = self.trace("replay", "run", "--step", 10, "--format", "json", *options)
        assert done.returncode == 0, done.stdout + done.stderr
        result = json.loads(done.stdout)
        assert (result["exact"], result["from_step"], result["fallbacks"]) == (True, 8, []), result
