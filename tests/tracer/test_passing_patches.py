"""The recorder wraps some of torch only while it has something to watch."""

import json

import pytest


@pytest.fixture
def seen(ran):
    return json.loads(ran("passing_patches").stdout)


def test_the_profile_hook_is_given_back_and_never_taken_from_a_profiler(seen):
    assert seen["constructor is followed"]
    assert seen["hook after an exception"] is None
    assert seen["profiler keeps its hook"]


def test_no_patch_outlasts_the_first_steps(seen):
    assert {"Tensor.data", "Tensor.lerp_", "Module.__getattr__"} <= set(seen["patched"])
    assert seen["left"] == []
