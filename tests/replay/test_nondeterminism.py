"""The answer for a job whose replays differ. The traces are fabricated, and so are the attempts."""

import sys

import numpy as np
import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.report.text.terminal import plain_text
from ranktrace._replay import fallback
from ranktrace._replay.attempt.process import CommandOutcome
from ranktrace._replay.attempt.runner import ReplayAttempt
from ranktrace._replay.mailbox import Mailbox
from ranktrace._replay.nondeterminism import has_only_drifted
from ranktrace._replay.planning.plan import ReplayOptions, make_plan
from ranktrace._replay.planning.starts import ReplayStart
from ranktrace._replay.recorded import replay_recorded
from ranktrace._replay.render.recorded import recorded_json, recorded_lines
from ranktrace._replay.result import ReplayMethod
from ranktrace._tracer.format.reading.reader import Reading
from tests.commands import ROOT, run
from tests.fabricate import MODEL, noise

STEP = 4
STARTS_ON_OFFER = 3


def job(errors=(), *, seed=0, dtype="bfloat16", has_nan=False, is_gpu=True, steps=STEP + 1):
    """`errors` has, for the first steps, the relative size of the noise in the gradients."""

    def program(rank):
        rank.exits = steps > STEP + 1  # a replay is killed
        if is_gpu:
            rank.writer.add_note("device:cuda:0", {"kernel": "triton"})
        rank.event("settings", deterministic=False)
        for step in range(steps):
            rank.forward(step, autocast=None if dtype == "float32" else dtype)
            error = errors[step] if step < len(errors) else 0
            is_nan = has_nan and step >= STEP
            with rank.call("backward", line=11) as call:
                call.read("loss", {"0": np.nan if is_nan else 1.0})
                rank.gradients = rank.local_gradients(step)
                for name in rank.gradients:
                    rank.gradients[name] += np.nan if is_nan else error * noise(seed, step, name)
                call.read("gradient", rank.gradients, MODEL)
            rank.update(lr=1e-3)

    return program


class Runner:
    """Each attempt gets the trace of `program(n)`, where n counts the attempts."""

    def __init__(self, folder, make_run, program):
        self.folder, self.seconds, self.dead_ends, self.attempts = folder, 0.0, [], []
        self._make_run, self._program = make_run, program

    def attempt(self, plan, start, watch, _purpose=""):
        number = len(self.attempts) + 1
        mailbox = Mailbox(self.folder / f"attempt{number}" / "mail")
        trace = self._make_run(self._program(number))
        outcome = CommandOutcome([], None, [], 0.0)
        self.attempts.append(ReplayAttempt(plan, start, watch, outcome, trace, mailbox))
        return self.attempts[-1]


@pytest.fixture
def replay(tmp_path, make_run, monkeypatch):
    starts = [ReplayStart(ReplayMethod.RERUN, seconds) for seconds in range(STARTS_ON_OFFER)]
    monkeypatch.setattr(fallback, "candidate_starts", lambda _plan: list(starts))

    def call(recording, replayed):
        recorded = make_run(recording, cwd=str(tmp_path))
        plan = make_plan(recorded, STEP, None, ReplayOptions())
        findings = [each for each in check(recorded).findings if each.step == STEP]
        runner = Runner(tmp_path, make_run, replayed)
        result = replay_recorded(runner, plan, findings)
        answer = recorded_json(result)
        answer["text"] = plain_text(recorded_lines(result))
        answer["attempts"] = runner.attempts
        answer["until"] = [attempt.plan.step for attempt in runner.attempts]
        return answer

    return call


@pytest.mark.parametrize(("dtype", "match"), [("bfloat16", "close"), ("float32", "different")])
def test_what_is_close_goes_by_the_dtype(replay, dtype, match):
    """Two replays agree, so only the dtype can excuse a distance of 0.5%."""
    errors = [1e-4, 5e-3]
    answer = replay(job(dtype=dtype, steps=7), lambda _: job(errors, dtype=dtype))
    assert answer["match"] == match
    assert answer["cause"]["kind"] != "corruption"


def test_rounding_needs_one_short_repeat_and_blames_no_op(replay):
    answer = replay(job(steps=7), lambda n: job([0, 1e-3, 5e-3], seed=n))
    assert (answer["match"], answer["until"], answer["fault"]) == ("close", [STEP, 1], None)
    assert (answer["cause"]["kind"], answer["between_replays"]) == ("nondeterminism", None)


def test_drift_beyond_the_dtype_is_close_if_two_replays_are_as_far_apart(replay):
    answer = replay(job(steps=7), lambda n: job([1e-3, 0.02, 0.1], seed=n))
    assert (answer["match"], answer["until"]) == ("close", [STEP, STEP])
    assert 0.05 < answer["distance"] < answer["tolerance"] <= 0.5
    assert answer["between_replays"] == pytest.approx(0.14, rel=0.5)
    assert has_only_drifted(answer["attempts"][0])


def test_rounding_does_not_hide_a_difference_that_both_replays_have(replay):
    def program(number):
        def wrong_from_step_2(rank):
            usual = rank.local_gradients
            rank.local_gradients = lambda step: usual(step if step < 2 else -step)
            job([1e-3], seed=number)(rank)

        return wrong_from_step_2

    answer = replay(job(steps=7), program)
    assert (answer["match"], answer["cause"]["kind"]) == ("different", "unknown")
    assert len(answer["fallbacks"]) == STARTS_ON_OFFER - 1


@pytest.mark.parametrize("is_gpu", [True, False])
def test_only_a_job_whose_replays_must_be_exact_is_tested_for_corruption(replay, is_gpu):
    answer = replay(job([0, 0, 0.3], is_gpu=is_gpu, steps=7), lambda _: job(is_gpu=is_gpu))
    assert any(attempt.watch.inputs for attempt in answer["attempts"]) != is_gpu
    assert answer["cause"]["kind"] == "unknown"


def test_a_difference_whose_detail_was_dropped_is_not_chased(replay, monkeypatch):
    monkeypatch.setattr(Reading, "has_detail", False)
    answer = replay(job(steps=7), lambda n: job([1e-3], seed=n))
    assert (answer["match"], answer["until"]) == ("different", [STEP])
    assert "--max-size dropped" in answer["cause"]["message"]


def test_a_nan_that_comes_again_is_said_first_and_is_close(replay):
    answer = replay(job(has_nan=True, steps=7), lambda n: job([1e-3], seed=n, has_nan=True))
    assert answer["text"].startswith("The finding non-finite came again in the replay.")
    assert (answer["recurred"], answer["findings"][0]["recurred"]) == (True, True)
    assert (answer["match"], answer["until"]) == ("close", [STEP, 0])


def test_so_is_one_that_does_not_and_no_slower_start_is_tried(replay):
    answer = replay(job(has_nan=True, steps=7), lambda n: job([1e-3], seed=n))
    assert answer["text"].startswith("The finding non-finite did not come again in the replay.")
    assert (answer["recurred"], answer["match"], answer["fault"]) == (False, "different", None)
    assert (answer["cause"]["kind"], answer["until"]) == ("nondeterminism", [STEP, 0])


@pytest.mark.matrix
def test_the_gpu_tests_pass_on_a_stand_in(tmp_path):
    words = ["-m", "pytest", "-q", f"--basetemp={tmp_path}", "tests/gpu/test_nondeterminism.py"]
    done = run(sys.executable, *words, cwd=ROOT, GPU_STAND_IN="1")
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout
