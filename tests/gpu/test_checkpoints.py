"""A replay on the GPU that starts from the job's own checkpoint, and keeps no output there."""

import json
import shutil
import sys

import pytest
import torch

from ranktrace._replay.agent.fake_output import CallArguments, FakeOutput
from tests.commands import PROGRAMS, ROOT, run


def test_a_job_replays_exactly_from_its_own_checkpoint(tmp_path, device_type):
    def trace(*words):
        command = [sys.executable, "-P", "-m", "ranktrace", *words]
        return run(*command, cwd=tmp_path, PYTHONPATH=str(ROOT))

    shutil.copy(PROGRAMS / "saves_checkpoints.py", tmp_path / "train.py")
    job = [sys.executable, "train.py", "torch_save", f"--{device_type}"]
    done = trace("record", "-o", "run", "--snapshot-every", 0, "--", *job)
    assert done.returncode == 0, done.stderr

    done = trace("replay", "run", "--step", 12, "--format", "json", "--yes")
    if "your files cannot be protected" in done.stderr:
        pytest.skip("a replay starts from a checkpoint only in a sandbox, and there is none here")
    result = json.loads(done.stdout)
    assert (result["exact"], result["from_step"], result["fallbacks"]) == (True, 10, []), result
    assert result["checkpoint"] == [str(tmp_path / "saved" / "10.pt")]


def test_dry_steps_keep_no_output_on_the_device(device_type):
    if device_type != "cuda":
        pytest.skip("only a GPU has memory of its own")
    arguments = CallArguments([torch.zeros(8, 512)], {})
    before = torch.cuda.memory_allocated()
    logits = torch.randn(8, 512, 8192, device="cuda", requires_grad=True)
    size = logits.nbytes
    pattern = FakeOutput({"logits": logits, "loss": logits.mean()}, arguments, None)
    del logits
    assert torch.cuda.memory_allocated() == before

    torch.cuda.reset_peak_memory_stats()
    fake = pattern.make(arguments, {})
    assert (fake["logits"].nbytes, fake["logits"].is_cuda) == (size, True)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * size
