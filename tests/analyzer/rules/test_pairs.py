"""The rules that need a good run, on real programs: tests/programs/pairs."""

import pytest

from ranktrace._analyzer.check.config import CheckConfig
from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.rules import all_rules
from ranktrace._analyzer.trace.opening import open_run
from tests.analyzer.rules.marked import programs, selected_beside

# Two launches of each file, so that `make test` records only the first.
QUICK = ("good", "faulty", "all-other")
THOROUGH = ("good", "faulty-reseeded", "reseeded", "longer", "shorter", "other-data")


def case(program, trial):
    is_quick = trial in QUICK and "frameworks" not in program.file and "more" not in program.file
    name = f"{program.file}-{program.name}-{trial}"
    return pytest.param(program, trial, id=name, marks=[] if is_quick else [pytest.mark.matrix])


@pytest.fixture
def runs(ran, request, program, trial):
    """The trial and the good run."""
    names = selected_beside(program, request)
    if trial == "more-ranks":
        good = ran(f"pairs/{program.file}", *sorted(names), *THOROUGH, ranks=program.ranks)
        more = ran(f"pairs/{program.file}", *sorted(names), "good", ranks=program.ranks + 1)
        return [open_run(each.folder / program.name / "good") for each in (more, good)]
    trials = QUICK if trial in QUICK else THOROUGH
    folder = ran(f"pairs/{program.file}", *sorted(names), *trials, ranks=program.ranks).folder
    return [open_run(folder / program.name / each) for each in (trial, "good")]


@pytest.mark.parametrize(
    ("program", "trial"),
    [
        case(program, trial)
        for program in programs("pairs", "changed")
        for trial in ["faulty", "faulty-reseeded"][: 2 - program.options.get("same_seed", False)]
    ],
)
def test_a_change_gives_one_finding_at_its_step_and_line(runs, program):
    run, good = runs
    alarms = check(run, against=[good]).alarms
    if cause := program.options.get("cause"):
        assert [(a.rule, a.step) for a in alarms] == [cause]
        others = [rule.name for rule in all_rules() if rule.name != cause[0]]
        alarms = check(run, CheckConfig(select=others), against=[good]).alarms
    assert [(a.rule, a.step) for a in alarms] == [(*program.rules, program.options.get("step", 0))]
    assert program.culprits & {site.location.line for site in alarms[0].sites[:3]}


@pytest.mark.parametrize(
    ("program", "trial"),
    [
        case(program, trial)
        for program in programs("pairs", "changed", "steady")
        for trial in ["all-other", *THOROUGH[2:], *["more-ranks"] * (program.ranks > 1)]
    ],
)
def test_a_second_good_run_is_silent(runs, trial):
    run, good = runs
    assert check(run, against=[good]).alarms == []
    if trial != "all-other":
        assert check(good, against=[run]).alarms == []
