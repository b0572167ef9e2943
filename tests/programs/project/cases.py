"""A project's own tests, with the fixture. Those named `fails` must fail."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

import analyzer
import ranktrace
import replay
import tracer


def train(steps=4, lr=0.1, clears=True, dtype=torch.float32, scale=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 2)).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    states = [nn.utils.parameters_to_vector(model.parameters()).detach()]
    for _ in range(steps):
        if clears:
            optimizer.zero_grad()
        (scale * model(torch.randn(8, 16, dtype=dtype))).square().mean().backward()
        optimizer.step()
        states.append(nn.utils.parameters_to_vector(model.parameters()).detach())
    return model, states


def test_healthy(training_trace):
    with training_trace.record():
        train()
    training_trace.assert_no_findings()
    assert [module.OWNER for module in (analyzer, replay, tracer)] == ["the user"] * 3


def test_fails_on_a_finding(training_trace):
    with training_trace.record():
        train(clears=False)
    training_trace.assert_no_findings()


def test_fails_without_training(training_trace):
    with training_trace.record():
        nn.Linear(2, 2)(torch.ones(2))
    training_trace.assert_no_findings()


def test_fails_without_a_model(training_trace):
    with training_trace.record():
        pass


def test_fails_without_a_recording(training_trace):
    training_trace.assert_no_findings()


def test_fails_without_a_stored_run(training_trace):
    with training_trace.record():
        train()
    training_trace.assert_matches("stored")


def test_storing_twice(tmp_path):
    storing = ranktrace.TrainingTrace(tmp_path, update=True)
    for lr in (0.5, 0.1):
        with storing.record():
            train(lr=lr)
        storing.assert_matches("stored")
    with pytest.raises(AssertionError, match="is not a run, so it is not replaced"):
        storing.assert_matches(".")


def test_matching(training_trace):
    with training_trace.record():
        train()
    training_trace.assert_matches("stored")


def test_matching_within_a_tolerance(training_trace):
    with training_trace.record():
        train(scale=1.000001)
    training_trace.assert_matches("stored", rtol=1e-3)
    with pytest.raises(AssertionError, match="part ways"):
        training_trace.assert_matches("stored")


def test_fails_on_a_change(training_trace):
    with training_trace.record():
        train(lr=0.2)
    training_trace.assert_matches("stored")


def test_fails_on_fewer_steps(training_trace):
    with training_trace.record():
        train(steps=3)
    training_trace.assert_matches("stored")


def test_kept_tensors_are_the_real_ones(training_trace):
    with training_trace.record(keep="weights,grads,activations"):
        model, _ = train(dtype=torch.bfloat16)
    run, layer = training_trace.run, model[2]
    assert np.array_equal(
        run.tensor("2.weight", step=3, role="updated_weight"), layer.weight.detach().float()
    )
    assert np.array_equal(run.tensor("2.bias", step=3, role="gradient"), layer.bias.grad.float())
    assert np.array_equal(run.tensor("2", step=3), run.tensor("output", step=3))


def test_the_update_ratio_is_near_the_true_one(training_trace):
    with training_trace.record():
        _, states = train()
    true = [float((new - old).norm() / old.norm()) for old, new in pairwise(states)]
    assert list(training_trace.run.steps().update_ratio[:4]) == pytest.approx(true, rel=0.3)


def test_a_sharded_script(training_trace):
    training_trace.record_script("sharded.py", "true.npy", ranks=2, options=["--keep", "weights"])
    training_trace.assert_no_findings()
    run, true = training_trace.run, np.load("true.npy")
    assert np.array_equal(run.tensor("0.weight", step=2, role="updated_weight"), true[2])
    assert np.array_equal(
        run.tensor("0.weight", step=2, role="updated_weight", rank=1), true[2][17:]
    )
    assert (run.steps(step=range(1, 3)).update_ratio > 0).all()


def test_fails_with_its_script(training_trace, tmp_path):
    (tmp_path / "broken.py").write_text("raise SystemExit('no data here')")
    training_trace.record_script(tmp_path / "broken.py")


def test_fails_when_its_script_hangs(training_trace, tmp_path):
    (tmp_path / "stuck.py").write_text("import time; time.sleep(600)")
    training_trace.record_script(tmp_path / "stuck.py", timeout=1)
