from contextlib import nullcontext

import pytest

from tests.analyzer.training.rate_curves import cosine, line
from tests.fabricate import lines


def scheduled(advances, *, steps=4, before=0, framework=False, rate=lambda at: 1 / at, **details):
    """`advances(step)` is how often the scheduler advances after that step's update."""

    def program(rank):
        position = 0

        def advance(times):
            nonlocal position
            wrapper = rank.call("framework_scheduler_step", "Accelerated", 13, per_process=True)
            with wrapper if framework else nullcontext():
                for _ in range(times):
                    position += 1
                    with rank.call("scheduler_step", "LambdaLR", 13, **details) as call:
                        call.outcome = {"position": position, "lr": [rate(position)]}

        if before:
            rank.event("checkpoint_load", "Net")
            advance(before)
        for number in range(steps):
            rank.step(number, lr=rate(max(position, 1)))
            advance(advances(number))

    return program


def test_once_for_each_process(findings):
    (finding,) = findings(scheduled(lambda step: 8, framework=True))
    assert (finding.rule, finding.severity, finding.step) == ("scheduler-too-fast", "warning", 1)
    assert "8 times" in finding.message
    assert "step_scheduler_with_optimizer=False" in finding.remedy
    assert lines(finding) == [13]


def test_once_for_each_micro_batch(findings):
    (finding,) = findings(scheduled(lambda step: 3))
    assert finding.message == "The scheduler advances 3 times for each update."


@pytest.mark.parametrize(
    ("rate", "horizon", "severities"),
    [
        (cosine(48), 48, []),
        (cosine(48, floor=0.3), None, []),
        (line(48, floor=0.1), None, []),
        (line(45), None, []),  # the loader was padded
        (lambda at: 1.0, None, []),
        (cosine(12), 12, ["warning"]),
        (cosine(12), None, ["warning"]),
        (cosine(16), None, ["warning"]),  # falls, rises, and is at its low again at the end
        (line(12, floor=0.1), None, ["warning"]),
        (lambda at: min(1, at / 6), None, ["warning"]),
        (lambda at: 0.1 ** (at // 10), None, ["warning"]),
        (lambda at: min(1, at / 8), 8, ["info"]),
        (lambda at: 0.1 ** (at // 20), None, ["info"]),
        (cosine(1000), None, ["info"]),  # the run stops early
    ],
)
def test_twelve_updates_on_four_processes(findings, rate, horizon, severities):
    program = scheduled(lambda step: 4, steps=12, framework=True, rate=rate, horizon=horizon)
    assert [f.severity for f in findings(program) if f.rule == "scheduler-too-fast"] == severities


def test_a_schedule_of_micro_batches_that_ends_with_the_run_is_a_note(findings):
    program = scheduled(lambda step: 4, steps=12, rate=cosine(48))
    assert [finding.severity for finding in findings(program)] == ["info"]


def test_catching_up_and_explicit_positions_are_silent(findings):
    assert findings(scheduled(lambda step: 1, before=50)) == []
    assert findings(scheduled(lambda step: 50 if step == 2 else 1)) == []
    assert findings(scheduled(lambda step: 4, has_argument=True)) == []


def never_advanced(rate, *, ends):
    def program(rank):
        details = {"class": "LambdaLR", "horizon": None, "period": None, "constant": False}
        rank.event("scheduler_attached", "SGD", 6, **details)
        for number in range(24):
            rank.forward(number)
            rank.backward(number)
            groups = [{"lr": rate, "initial_lr": 0.1}]
            with rank.call("optimizer_step", "SGD", 12, groups=groups):
                rank.gradients = {}
        rank.exits = ends

    return program


@pytest.mark.parametrize(
    ("rate", "ends", "severities"),
    [(0.1, True, ["info"]), (0.1, False, []), (0.01, False, ["info"])],
)
def test_a_scheduler_that_has_not_advanced_may_still_do_so(findings, rate, ends, severities):
    found = findings(never_advanced(rate, ends=ends))
    assert [each.severity for each in found if each.rule == "schedule-stalled"] == severities


def updating_in_backward(rate_at_step):
    def program(rank):
        for number in range(3):
            rank.forward(number)
            with rank.call("framework_backward", "accelerator.backward", 11):
                rank.backward(number)
                rank.update(lr=0.5 / (number + 1))
            groups = [{"lr": rate_at_step(number)}]
            with rank.call("optimizer_step", "Wrapper", 14, wrapper=True, groups=groups):
                pass

    return program


def test_a_rate_set_for_a_step_that_does_nothing(findings):
    (finding,) = findings(updating_in_backward(lambda number: 0.5 / (number + 2)))
    assert (finding.rule, finding.step) == ("hyperparameter-set-after-update", 0)
    assert lines(finding) == [11, 14]
    assert "lr = 0.5" in finding.message
    assert "3 of 3 updates" in finding.consequence


def test_an_update_inside_backward_is_fine_as_such(findings):
    assert findings(updating_in_backward(lambda number: 0.5 / (number + 1))) == []
