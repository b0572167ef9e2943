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


def test_the_profile_hook_gives_way_to_a_debugger_and_to_dynamo(seen):
    assert seen["hook beside a debugger"] is None
    assert seen["hook once interrupted"] == [None, None]


def test_no_patch_outlasts_the_first_steps(seen):
    assert seen["patched"] == ["Tensor.data", "torch.distributed._broadcast_coalesced"]
    assert seen["left"] == []
