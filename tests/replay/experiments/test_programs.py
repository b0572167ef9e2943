"""Each experiment on real programs, faulty and correct: tests/programs/experiments."""

import pytest

from tests.analyzer.rules.marked import programs, selected_beside
from tests.experimenting import results_of, verdict_of


def marked(mark):
    for program in programs("experiments", mark):
        marks = [pytest.mark.matrix] * ("frameworks" in program.file)
        yield pytest.param(program, id=f"{program.file}-{program.name}", marks=marks)


@pytest.fixture
def verdict(ran, request, program):
    names = selected_beside(program, request)
    folder = ran(f"experiments/{program.file}", *names, ranks=program.ranks).folder
    failure = folder / f"{program.name}.failure"
    assert not failure.exists(), failure.read_text()
    results = results_of(folder / program.name)
    for result in results:
        for outcome in result.outcomes.values():
            assert not outcome.traceback, outcome.traceback
    verdict = verdict_of(folder / program.name, results)
    assert not verdict.shortfall
    return verdict


@pytest.mark.parametrize("program", list(marked("faulty")))
def test_a_fault_gives_one_finding_at_its_line(verdict, program):
    (name,), options = program.rules, program.options
    found = [each for each in verdict.findings if each.rule == name or each.is_alarm]
    assert [each.rule for each in found] == [name], (found, verdict.skipped)
    (finding,) = found
    if "severity" in options:
        assert finding.severity == options["severity"]
    else:
        assert finding.is_alarm
    assert program.culprits & {site.location.line for site in finding.sites[:3]}
    assert options.get("says", "") in finding.message


@pytest.mark.parametrize("program", list(marked("correct")))
def test_a_correct_look_alike_is_silent(verdict, program):
    assert verdict.alarms == []
    reasons = dict(verdict.skipped)
    for name in program.rules:
        if "skipped" in program.options:
            assert program.options["skipped"] in reasons[name]
        else:
            assert name in verdict.applied, reasons.get(name)
