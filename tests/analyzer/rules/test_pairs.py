"""The rules that need a good run, on real programs: tests/programs/pairs."""

import ast
from typing import NamedTuple

import pytest

from analyzer.check import check
from analyzer.opening import open_run
from tests.commands import PROGRAMS

# Two launches of each file, so that `make test` records only the first.
QUICK = ("good", "faulty", "all-other")
THOROUGH = ("good", "faulty-reseeded", "reseeded", "longer", "shorter", "other-data")


class Program(NamedTuple):
    file: str
    ranks: int
    name: str
    rule: str | None
    options: dict
    culprits: set


def programs():
    for path in sorted((PROGRAMS / "pairs").glob("*.py")):
        text = path.read_text()
        body = ast.parse(text).body
        settings = {ast.unparse(n.targets[0]): n.value for n in body if isinstance(n, ast.Assign)}
        lines = enumerate(text.splitlines(), start=1)
        culprits = {number for number, line in lines if line.endswith("# culprit")}
        for node in body:
            for call in getattr(node, "decorator_list", ()):
                if ast.unparse(call).startswith(("changed(", "steady(")):
                    rule = next((ast.literal_eval(each) for each in call.args), None)
                    options = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
                    ranks = ast.literal_eval(settings["RANKS"])
                    yield Program(path.stem, ranks, node.name, rule, options, culprits)


def case(program, trial):
    is_quick = trial in QUICK and "frameworks" not in program.file and "more" not in program.file
    name = f"{program.file}-{program.name}-{trial}"
    return pytest.param(program, trial, id=name, marks=[] if is_quick else [pytest.mark.matrix])


@pytest.fixture
def runs(ran, request, program, trial):
    """The trial and the good run. Only the programs that were selected are run."""
    selected = (getattr(item, "callspec", None) for item in request.session.items)
    chosen = [spec.params.get("program") for spec in selected if spec]
    names = {
        each.name for each in chosen if isinstance(each, Program) and each.file == program.file
    }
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
        for program in programs()
        for trial in ["faulty", "faulty-reseeded"][: 2 - program.options.get("same_seed", False)]
        if program.rule
    ],
)
def test_a_change_gives_one_finding_at_its_step_and_line(runs, program):
    run, good = runs
    alarms = check(run, against=[good]).alarms
    assert [(a.rule, a.step) for a in alarms] == [(program.rule, program.options.get("step", 0))]
    assert program.culprits & {site.location.line for site in alarms[0].sites[:3]}


@pytest.mark.parametrize(
    ("program", "trial"),
    [
        case(program, trial)
        for program in programs()
        for trial in ["all-other", *THOROUGH[2:], *["more-ranks"] * (program.ranks > 1)]
    ],
)
def test_a_second_good_run_is_silent(runs, trial):
    run, good = runs
    assert check(run, against=[good]).alarms == []
    if trial != "all-other":
        assert check(good, against=[run]).alarms == []
