import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.report.rules_page import rules_page
from ranktrace._analyzer.rules import all_rules
from tests.analyzer.rules.marked import programs
from tests.analyzer.rules.test_collective import CLOSED, enter, fail, stand_still
from tests.commands import ROOT
from tests.fabricate import bypassed, healthy


@pytest.mark.parametrize("rule", all_rules(), ids=lambda rule: rule.name)
def test_a_rule_has_its_file_and_its_documentation(rule):
    module = rule.name.replace("-", "_")
    assert rule.check.__module__ == f"ranktrace._analyzer.rules.{module}"
    for part in ("**Why it matters.**", "**Fix.**", "**Not reported.**"):
        assert part in rule.documentation
    categories = set(Category) if rule.needs_good_run else set()
    assert {each.name for each in all_rules()} | categories >= set(rule.explained_by)


def test_every_rule_has_a_faulty_program_that_it_must_find():
    """test_variants.py and test_pairs.py run these programs, and expect just that rule."""
    faulty = [*programs("variants", "faulty"), *programs("pairs", "changed")]
    found_by_name = {program.rules[0] for program in faulty}
    assert {rule.name for rule in all_rules()} - found_by_name == set(FAILING_JOBS)


def hang(rank):
    healthy(rank, 2)
    if rank.number == 0:
        enter(rank, "gloo")
    stand_still(rank, 700)


def crash(rank):
    healthy(rank, 2)
    if rank.number == 1:
        fail(rank, "no such column", "KeyError")


def death(rank):
    healthy(rank, 2)
    rank.exits = False
    if rank.number == 0:
        enter(rank, "gloo")
        fail(rank, CLOSED)


# The programs of one file share a launch, which a job that fails would end.
FAILING_JOBS = {"collective-hang": hang, "rank-crashed": crash, "rank-died": death}


@pytest.mark.parametrize("name", FAILING_JOBS)
def test_a_failing_job_is_found_by_its_rule(findings, name):
    (finding,) = findings(FAILING_JOBS[name], 2, exit_status=1)
    assert (finding.rule, list(finding.blame)) == (name, [1])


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
