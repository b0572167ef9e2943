"""The tests of CUDA graphs that run on a stand-in too, and those that only a GPU can run."""

import pytest

from tests.tracer.test_cuda_graphs import (  # noqa: F401 - collected here, with this `device_type`
    assert_replays_inside_real_passes,
    recorded_graphs,
    test_a_graphed_step_replays_exactly_from_a_snapshot,
    test_a_nan_in_a_replay_is_found_in_its_step,
    test_a_replayed_step_is_recorded_as_an_eager_one_would_be,
    test_captured_collectives_are_recorded_at_each_replay,
    test_graphed_callables_are_replayed_inside_real_passes,
    test_recording_changes_no_bit_and_waits_for_no_replay,
    train,
)


def test_reduce_overhead_replays_inside_real_passes(train, device_type):  # noqa: F811
    if device_type != "cuda":
        pytest.skip("Inductor makes graphs only on a GPU")
    job = train("compile")
    assert_replays_inside_real_passes(job, first_step=3)
    assert job.evidence == train("compile", is_recorded=False).evidence
