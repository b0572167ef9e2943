"""Dry steps through loops that generate, hook into backward, or cannot be faked at all."""

import json
import weakref

import pytest
import torch

from ranktrace._replay.agent.fake_output import CallArguments, FakeOutput
from tests.commands import PROGRAMS

SCRIPT = PROGRAMS / "hard_to_skip.py"


@pytest.fixture
def replayed(recorded, cli):
    def replay(loop):
        run = recorded(SCRIPT, loop, options=("--snapshot-every", 5)).run
        return json.loads(cli("replay", run, "--step", 12, "--format", "json").out)

    return replay


def arguments(*args, **kwargs):
    return CallArguments(args, kwargs)


@pytest.mark.parametrize(
    "loop",
    [
        "generation",
        pytest.param("hooks_on_parameters", marks=pytest.mark.matrix),
        pytest.param("hooks_into_a_list", marks=pytest.mark.matrix),
        pytest.param("transforms", marks=pytest.mark.matrix),
    ],
)
def test_dry_steps_reach_the_snapshot_at_the_first_try(replayed, loop):
    result = replayed(loop)
    assert result["fallbacks"] == []
    assert (result["exact"], result["method"], result["from_step"]) == (True, "dry-steps", 10)


@pytest.mark.matrix
def test_dry_steps_that_crash_say_where_and_are_not_tried_again(replayed):
    result = replayed("insists_on_progress")
    assert (result["exact"], result["method"]) == (True, "rerun")
    assert [each["method"] for each in result["fallbacks"]] == ["dry-steps", "splice"]
    line = SCRIPT.read_text().partition("raise ArithmeticError")[0].count("\n") + 1
    assert result["fallbacks"][0]["reason"] == (
        f"rank 0 raised ArithmeticError in step 3, at train.py:{line}: the gradient has vanished"
    )


def test_a_large_output_is_not_kept_and_its_rows_stay_valid():
    tokens = torch.zeros(8, 64)
    real = torch.randn(8, 64, 1000).softmax(-1)
    storage = weakref.ref(real.untyped_storage())
    pattern = FakeOutput({"probabilities": real}, arguments(tokens), None)
    del real
    assert storage() is None

    fake = pattern.make(arguments(tokens[:3, :50]), {})["probabilities"]
    assert fake.shape == (3, 50, 1000)
    assert torch.allclose(fake.sum(-1), torch.ones(3, 50))


def test_a_size_that_was_equal_by_chance_is_unlearned():
    first = FakeOutput(torch.zeros(2, 5, 5), arguments(torch.zeros(2, 9), keep=5), None)
    second = FakeOutput(torch.zeros(2, 3, 5), arguments(torch.zeros(2, 9), keep=3), first)
    assert second.make(arguments(torch.zeros(4, 9), keep=7), {}).shape == (4, 7, 5)


def test_a_recorded_shape_goes_before_a_guess():
    pattern = FakeOutput(torch.zeros(2, 4, requires_grad=True), arguments(torch.zeros(2, 8)), None)
    fake = pattern.make(arguments(torch.zeros(2, 12)), {"0": [2, 6]})
    assert (fake.shape, fake.requires_grad) == ((2, 6), True)
