"""Each rule on real programs in other styles than the corpus's: tests/programs/variants."""

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.check.finding import Severity
from ranktrace._analyzer.rules import rule_named
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.workers.executor import Executor
from tests.analyzer.rules.marked import programs, selected_beside


def variants(mark):
    for program in programs("variants", mark):
        marks = [pytest.mark.matrix] * ("frameworks" in program.file)
        yield pytest.param(program, id=f"{program.file}-{program.name}", marks=marks)


@pytest.fixture
def verdict(ran, request, program):
    names = selected_beside(program, request)
    folder = ran(f"variants/{program.file}", *names, ranks=program.ranks).folder
    run = open_run(folder / program.name)
    assert run.warnings == []
    verdict = check(open_run(run.path), executor=Executor(1))
    assert verdict == check(run)
    return verdict


@pytest.mark.parametrize("program", list(variants("faulty")))
def test_a_fault_gives_one_finding_at_its_step_and_line(verdict, program):
    (rule,), options = program.rules, program.options
    found = [each for each in verdict.findings if each.rule == rule or each.is_alarm]
    assert [(each.rule, each.step) for each in found] == [(rule, options["step"])]
    (finding,) = found
    if "severity" in options:
        assert finding.severity == options["severity"]
    else:
        assert finding.is_alarm or rule_named(rule).severity == Severity.INFO
    assert program.culprits & {site.location.line for site in finding.sites[:3]}
    assert options.get("remedy", "") in finding.remedy
    assert list(finding.blame) == options.get("blame", [])


@pytest.mark.parametrize("program", list(variants("correct")))
def test_a_correct_look_alike_is_silent(verdict, program):
    assert [each for each in verdict.findings if each.is_alarm or each.rule in program.rules] == []
