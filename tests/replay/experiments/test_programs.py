"""Each experiment on real programs, faulty and correct: tests/programs/experiments."""

import pytest

from tests.analyzer.rules.marked import programs, selected_beside
from tests.replay.experiments import judging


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
    return judging.verdict_on(program, folder)


@pytest.mark.parametrize("program", list(marked("faulty")))
def test_a_fault_gives_one_finding_at_its_line(verdict, program):
    judging.assert_one_finding_at_its_line(verdict, program)


@pytest.mark.parametrize("program", list(marked("correct")))
def test_a_correct_look_alike_is_silent(verdict, program):
    judging.assert_silent(verdict, program)
