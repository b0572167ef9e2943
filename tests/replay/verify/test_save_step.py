"""Which step is replayed for the experiments on what a job saves."""

import pytest

from ranktrace._replay.verify.save_step import steps_of_saves
from tests.fabricate import fabricate

STEPS = 4


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ({}, []),
        ({0: "save_file"}, []),
        ({1: "save_file", 2: "save_file"}, [2]),
        ({1: "save_file", 3: "take_state"}, [1]),
        ({2: "take_state"}, [2]),
        ({2: "save_file", STEPS: "save_tensors"}, [STEPS]),
        ({2: "save_file", STEPS: "take_state"}, [STEPS, 2]),
    ],
)
def test_the_last_save_of_a_trained_model_is_chosen(tmp_path, events, expected):
    def program(rank):
        rank.declare()
        for step in range(STEPS + 1):
            if step in events:
                rank.event(events[step])
            if step < STEPS:
                rank.step(step)

    assert steps_of_saves(fabricate(tmp_path, program)) == expected
