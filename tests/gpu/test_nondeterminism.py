"""Replays of a job that uses a GPU's default kernels, some of which add in no fixed order."""

import json
import math
import shutil
import sys

import pytest
import torch

from ranktrace._analyzer.report.text.terminal import plain_text
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._replay.api import ReplayRequest, run_replay
from ranktrace._replay.attempt.progress import NoProgress
from ranktrace._replay.planning.plan import ReplayOptions
from ranktrace._tracer.runtime.black_box.device_copy import DeviceCopy
from ranktrace._tracer.runtime.tensors.fingerprints import take_fingerprints
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from tests.commands import PROGRAMS, ROOT, evidence, run
from tests.replay.watchers import native_cases
from tests.tracer import weights_before_nan

NAN_STEP = 13


class Starts(NoProgress):
    def __init__(self):
        self.purposes = []

    def begin(self, plan, start, purpose):
        self.purposes.append(purpose)


class Job:
    """It writes no file, and so needs no sandbox."""

    def __init__(self, folder, monkeypatch, program, *arguments, options=(), **variables):
        self.folder = folder
        monkeypatch.setenv("PYTHONPATH", str(ROOT))
        monkeypatch.chdir(folder)
        shutil.copy(PROGRAMS / f"{program}.py", folder / "train.py")
        options = ["-o", "run", "--snapshot-every", 8, *options]
        done = self.trace("record", *options, "train.py", *arguments, **variables)
        assert done.returncode == 0, done.stderr
        assert [gap.details for gap in open_run(folder / "run").rank(0).of_kind("gap")] == []
        if "--nan" in arguments:
            monkeypatch.setenv("CHECKSUM", evidence(done.stdout))

    def trace(self, *words, **variables):
        return run(sys.executable, "-P", "-m", "ranktrace", *words, cwd=self.folder, **variables)

    def ask(self, *words):
        done = self.trace(*words, "--format", "json")
        assert done.returncode in (0, 1), done.stderr
        return json.loads(done.stdout)

    def replay(self, **request):
        """Returns the answer as JSON and as text, and how often the job was started."""
        starts = Starts()
        options = ReplayOptions(protected=False)
        request = ReplayRequest(self.folder / "run", **request, options=options)
        answer = run_replay(request, lambda _plan: None, starts)
        text = plain_text(answer.lines)
        print(text)
        return answer.json, text, len(starts.purposes)


@pytest.fixture
def job(tmp_path, monkeypatch, device_type):
    def record(*flags, program="nondeterministic", **options):
        return Job(tmp_path, monkeypatch, program, device_type, *flags, **options)

    return record


def test_a_nan_that_needs_the_very_same_weights_comes_again(job):
    recorded = job("--nan", LATE="1")
    result, text, starts = recorded.replay()
    assert text.startswith("The finding non-finite came again in the replay.")
    assert (result["step"], result["from_step"], result["recurred"]) == (NAN_STEP, 8, True)
    assert (result["fault"]["kind"], result["fault"]["op"]) == ("non-finite", "aten.log.default")
    assert (result["match"], result["cause"]["kind"], starts) == ("close", "nondeterminism", 2)


def test_the_kernel_copies_once_and_only_after_a_non_finite_reading(gpu, large):
    flat = torch.randn(large(1 << 26, 40_000), dtype=torch.bfloat16, device=gpu.device)
    weights = [flat[3:], flat[:12].view(3, 4).T, torch.randn(5, device=gpu.device)]
    copy = DeviceCopy(gpu.device)
    assert copy.aim_at([NamedTensor("", weight) for weight in weights], math.inf)

    def read_and_update(value):
        values = [torch.ones(2, device=gpu.device), torch.full((2,), value, device=gpu.device)]
        _, (rows,) = take_fingerprints(NamedTensor(str(n), each) for n, each in enumerate(values))
        copy.queue(rows.slot_in_ring(), len(values))
        flat.add_(1)

    read_and_update(1.0)
    gpu.finish()
    assert not copy.is_complete
    expected = [weight.cpu().clone() for weight in weights]
    with gpu.never_waited_for():
        read_and_update(math.inf)
        read_and_update(math.nan)
    gpu.finish()
    assert copy.is_complete
    for kept, weight in zip(copy.copies, expected, strict=True):
        assert torch.equal(kept.tensor, weight)


def test_a_healthy_step_is_close_and_has_no_fault(job):
    recorded = job()
    result, _, starts = recorded.replay(step=14)
    assert (result["match"], result["fallbacks"], result["fault"], starts) == ("close", [], None, 2)
    assert result["cause"]["kind"] == "nondeterminism"
    assert 0 < result["distance"] < result["tolerance"]

    verdict = recorded.ask("verify", "run", "--unprotected")
    assert (verdict["match"], verdict["failure"], verdict["findings"]) == ("close", None, [])


def test_a_capsule_and_its_precision(job, device_type):
    recorded = job(options=["--deterministic"])
    result, _, starts = recorded.replay(step=9, save=recorded.folder / "step.h5", precision=True)
    assert (result["exact"], starts) == (True, 1)
    assert 1e-5 < result["precision"]["errors"]["gradient"] < 0.1
    capsule = recorded.ask("replay", "step.h5")
    assert capsule["exact"], capsule
    assert capsule["results"]["gradient"]["recomputed"] == capsule["results"]["gradient"]["total"]
    if device_type == "cuda":
        assert recorded.ask("replay", "step.h5", "--device", "cpu")["match"] == "close"


def test_without_those_weights_it_says_that_the_nan_is_missing(job):
    recorded = job("--nan", LATE="1")
    (kept,) = recorded.folder.glob("run/**/kept-*.h5")
    kept.unlink()
    result, text, starts = recorded.replay()
    assert text.startswith("The finding non-finite did not come again in the replay.")
    assert (result["recurred"], result["fault"], starts) == (False, None, 2)
    assert result["cause"]["kind"] == "nondeterminism"


def test_a_replay_names_the_triton_kernel(job):
    case = "triton_in_a_function"
    result, _, _ = job(case, program="native_kernels").replay()
    assert (result["exact"], result["fault"]["op"]) == (True, "log_kernel")
    assert result["fault"]["locations"][0]["line"] == native_cases.culprit_line(case)


def test_each_native_nan_is_traced(ran, device_type):
    found = json.loads(ran("native_kernels", device_type).stdout)
    for case, expected in native_cases.EXPECTED.items():
        assert found[case] == [*expected, native_cases.culprit_line(case)], found


def test_the_level_op_has_attention_and_its_backward(job):
    recorded = job(options=["--level", "op", "--steps", "4:5"])
    ops = open_run(recorded.folder / "run").rank(0).steps[4].of_kind("op")
    attention = [op for op in ops if op.subject.startswith("aten._scaled_dot_product")]
    assert [op.details["module"] for op in attention] == ["1", "2", "2", "1"]
    assert ["node" in op.details for op in attention] == [False, False, True, True]
    assert all(op.readings_of("inner_output") for op in attention)


@pytest.mark.parametrize("case", weights_before_nan.KEPT)
def test_the_weights_before_a_nan_are_kept(ran, device_type, case):
    weights_before_nan.assert_kept(ran("weights_before_nan", device_type, case).folder)


def test_an_edit_is_tried_on_the_weights_that_gave_the_nan(job):
    recorded = job("--nan")
    result, _, _ = recorded.replay(edited=True)
    assert (result["fixed"], len(result["remaining"])) == (False, 1)

    (kept,) = recorded.folder.glob("run/**/kept-*.h5")
    kept.unlink()
    result, text, _ = recorded.replay(edited=True)
    assert (result["fixed"], result["remaining"]) == (False, [])
    assert "cannot be judged" in text
