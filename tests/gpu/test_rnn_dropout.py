"""cuDNN's state for dropout in RNNs, which lies outside torch's generators."""

import json
import sys

import pytest
import torch

from ranktrace._tracer.torch_private.cudnn import rnn_dropout_state, set_rnn_dropout_state
from tests.commands import PROGRAMS, ROOT, run


def test_the_state_is_read_without_a_draw_and_brings_back_the_masks(device_type):
    if device_type != "cuda":
        pytest.skip("a CPU has no such state")
    device = torch.device("cuda", 0)
    model = torch.nn.LSTM(8, 8, num_layers=2, dropout=0.5).to(device)
    inputs = torch.randn(5, 4, 8, device=device)
    model(inputs)
    generator = torch.cuda.get_rng_state()
    state = rnn_dropout_state(device).clone()
    assert torch.equal(torch.cuda.get_rng_state(), generator)
    expected, _ = model(inputs)

    torch.cuda.set_rng_state(generator)
    assert not torch.equal(model(inputs)[0], expected)
    torch.cuda.set_rng_state(generator)
    set_rnn_dropout_state(device, state)
    assert torch.equal(model(inputs)[0], expected)
    assert torch.equal(torch.cuda.get_rng_state(), generator)


def test_a_step_replays_from_a_snapshot(tmp_path, device_type):
    def trace(*words):
        command = [sys.executable, "-P", "-m", "ranktrace", *words]
        done = run(*command, cwd=tmp_path, PYTHONPATH=str(ROOT))
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    trace("record", "-o", "run", "--snapshot-every", 4, PROGRAMS / "lstm.py", device_type)
    result = json.loads(trace("replay", "run", "--step", 10, "--unprotected", "--format", "json"))
    assert (result["exact"], result["from_step"], result["fallbacks"]) == (True, 8, []), result
