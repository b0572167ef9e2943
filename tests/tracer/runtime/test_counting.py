import pytest

from tracer.runtime.counting import StepCounter


@pytest.mark.parametrize(
    ("optimizers", "expected"),
    [
        ("AAAA", [1, 2, 3, 4]),
        ("DGDGDG", [1, 1, 1, 2, 2, 3]),  # only the first round ends too early
        ("AABB", [1, 2, 3, 4]),  # a resume
    ],
)
def test_steps_are_counted_as_they_end(optimizers, expected):
    counter, counts = StepCounter(), []
    for optimizer in optimizers:
        counter.update(optimizer)
        counts.append(counter.steps)
    assert counts == expected
