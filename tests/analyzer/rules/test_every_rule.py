import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.report.rules_page import rules_page
from ranktrace._analyzer.rules import all_rules
from tests.commands import PROGRAMS, ROOT
from tests.fabricate import bypassed, healthy


@pytest.mark.parametrize("rule", all_rules(), ids=lambda rule: rule.name)
def test_a_rule_has_its_file_its_documentation_and_its_test(rule):
    module = rule.name.replace("-", "_")
    assert rule.check.__module__ == f"ranktrace._analyzer.rules.{module}"
    for part in ("**Why it matters.**", "**Fix.**", "**Not reported.**"):
        assert part in rule.documentation
    categories = set(Category) if rule.needs_good_run else set()
    assert {each.name for each in all_rules()} | categories >= set(rule.explained_by)
    folders = (ROOT / "tests/analyzer/rules", PROGRAMS / "variants", PROGRAMS / "pairs")
    tests = "".join(path.read_text() for folder in folders for path in folder.glob("*.py"))
    assert f'"{rule.name}"' in tests


def test_the_manual_is_current():
    assert (ROOT / "docs/rules.md").read_text() == rules_page(), "run `make docs`"


def test_every_rule_is_either_applied_or_skipped_with_a_reason(make_run):
    verdict = check(make_run(healthy))
    assert not verdict.findings
    assert sorted(verdict.applied + [name for name, _ in verdict.skipped]) == [
        rule.name for rule in all_rules()
    ]
    assert "DistributedDataParallel" in dict(verdict.skipped)["ddp-wrapper-bypassed"]


def test_a_finding_that_rests_on_a_gap_is_withheld(make_run):
    def program(rank):
        rank.event("gap", cause="a probe failed")
        bypassed(rank)

    verdict = check(make_run(program, 2))
    assert not verdict.findings
    assert "gap" in dict(verdict.skipped)["ddp-wrapper-bypassed"]
