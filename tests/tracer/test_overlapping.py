"""Rules still see what they should where tensors were in flight, and so were not read."""

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run


@pytest.fixture
def run_of(ran):
    return lambda case: open_run(ran("overlapping", ranks=2).folder / case)


def test_a_step_that_a_guard_drops_is_counted_and_harmless(run_of):
    run = run_of("guarded")
    assert run.step_count == 6
    (finding,) = check(run).findings
    assert (finding.rule, finding.step, finding.severity) == ("non-finite", 3, "info")
    assert list(finding.blame) == [1]


def test_a_parameter_that_no_optimizer_holds_shows_in_the_local_gradients(run_of):
    findings = check(run_of("head_left_out")).findings
    assert [finding.rule for finding in findings] == ["parameter-not-optimized"]


def test_only_the_weight_that_is_being_received_is_left_out_and_rules_say_so(run_of):
    run = run_of("late_weights")
    forwards = run.rank(1).of_kind("forward")
    assert [len(each.hashes("weight")) for each in forwards] == [4, 4, 4, 3, 4, 4]
    assert ("Sequential", "0.weight") not in forwards[3].hashes("weight")
    assert forwards[3].outcome["in_flight"] == ["weight"]
    result = check(run)
    assert result.findings == []
    assert ("replicas-diverged", "a part of the weights cannot be read") in result.skipped


def test_one_weight_in_flight_hides_no_fault_in_another(run_of):
    findings = check(run_of("corrupted")).findings
    assert [(each.rule, list(each.tensors)) for each in findings] == [
        ("replicas-diverged", ["2.weight"])
    ]
