from contextlib import nullcontext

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
            rank.step(number)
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


def test_a_stretched_schedule_is_a_note_unless_it_warms_up(findings):
    stretched = {"framework": True, "horizon": 8}
    assert [f.severity for f in findings(scheduled(lambda step: 2, **stretched))] == ["info"]
    warming = scheduled(lambda step: 2, rate=lambda at: min(at, 10 - at), **stretched)
    assert [finding.severity for finding in findings(warming)] == ["warning"]


def test_catching_up_and_explicit_positions_are_silent(findings):
    assert findings(scheduled(lambda step: 1, before=50)) == []
    assert findings(scheduled(lambda step: 50 if step == 2 else 1)) == []
    assert findings(scheduled(lambda step: 4, has_argument=True)) == []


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
