"""Each rule on real programs in other styles than the corpus's: tests/programs/variants."""

import ast
from typing import NamedTuple

import pytest

from analyzer.check import check
from analyzer.executor import Executor
from analyzer.opening import open_run
from tests.commands import PROGRAMS


class Variant(NamedTuple):
    file: str
    ranks: int
    name: str
    rules: list
    options: dict
    culprits: set


def variants(mark):
    for path in sorted((PROGRAMS / "variants").glob("*.py")):
        text = path.read_text()
        body = ast.parse(text).body
        settings = {ast.unparse(n.targets[0]): n.value for n in body if isinstance(n, ast.Assign)}
        lines = enumerate(text.splitlines(), start=1)
        culprits = {number for number, line in lines if line.endswith("# culprit")}
        for node in body:
            for call in getattr(node, "decorator_list", ()):
                if ast.unparse(call).startswith(f"{mark}("):
                    ranks = ast.literal_eval(settings["RANKS"])
                    rules = [ast.literal_eval(each) for each in call.args]
                    options = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
                    variant = Variant(path.stem, ranks, node.name, rules, options, culprits)
                    marks = [pytest.mark.matrix] * ("frameworks" in path.stem)
                    yield pytest.param(variant, id=f"{path.stem}-{node.name}", marks=marks)


@pytest.fixture
def verdict(ran, request, variant):
    """Only the programs that were selected are run."""
    selected = (getattr(item, "callspec", None) for item in request.session.items)
    chosen = [spec.params.get("variant") for spec in selected if spec]
    names = [each.name for each in chosen if each and each.file == variant.file]
    folder = ran(f"variants/{variant.file}", *names, ranks=variant.ranks).folder
    run = open_run(folder / variant.name)
    assert run.warnings == []
    verdict = check(open_run(run.path), executor=Executor(1))
    assert verdict == check(run)
    return verdict


@pytest.mark.parametrize("variant", list(variants("faulty")))
def test_a_fault_gives_one_finding_at_its_step_and_line(verdict, variant):
    (rule,), options = variant.rules, variant.options
    found = [each for each in verdict.findings if each.rule == rule or each.is_alarm]
    assert [(each.rule, each.step) for each in found] == [(rule, options["step"])]
    (finding,) = found
    assert finding.severity == options["severity"] if "severity" in options else finding.is_alarm
    assert variant.culprits & {site.location.line for site in finding.sites[:3]}
    assert list(finding.blame) == options.get("blame", list(finding.blame))


@pytest.mark.parametrize("variant", list(variants("correct")))
def test_a_correct_look_alike_is_silent(verdict, variant):
    assert [each for each in verdict.findings if each.is_alarm or each.rule in variant.rules] == []
