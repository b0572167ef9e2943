"""Holds the outcome of a program of tests/programs/experiments against its mark."""

from tests.experimenting import results_of, verdict_of


def verdict_on(program, folder):
    results = results_of(folder / program.name)
    for result in results:
        for outcome in result.outcomes.values():
            assert not outcome.traceback, outcome.traceback
    verdict = verdict_of(folder / program.name, results)
    assert not verdict.shortfall
    return verdict


def assert_one_finding_at_its_line(verdict, program):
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


def assert_silent(verdict, program):
    assert verdict.alarms == []
    reasons = dict(verdict.skipped)
    for name in program.rules:
        if "skipped" in program.options:
            assert program.options["skipped"] in reasons[name]
        else:
            assert name in verdict.applied, reasons.get(name)
