"""No findings never means that nothing could be seen."""

import json

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.check.gaps import PROBES_THAT_NO_RULE_READS
from ranktrace._analyzer.check.rule import Probe
from ranktrace._analyzer.rules import all_rules
from ranktrace._analyzer.trace.opening import open_run
from tests.analyzer.rules.test_every_rule import bypassed
from tests.commands import ROOT


@pytest.fixture
def folder(ran):
    return ran("unseen").folder


def rules_of(findings):
    return [finding.rule for finding in findings]


def test_texts_are_judged_and_only_their_hashes_are_stored(folder):
    verdict = check(open_run(folder / "texts"))
    assert verdict.findings == []
    assert "same-batch-every-step" in verdict.applied
    tables = open_run(folder / "texts").ranks[0].file
    stored = [tables.text(row) for row in range(tables.tables.length("texts"))]
    assert "text" in stored
    assert not any("secret words 001" in each for each in stored)


def test_strings_count_in_a_diff_only_once_a_tensor_differs(folder, cli):
    assert cli("diff", folder / "texts", folder / "texts_again").status == 0  # another folder
    answer = cli("diff", folder / "texts", folder / "other_texts", "--format", "json")
    first = json.loads(answer.out)["first"]
    assert (first["step"], first["kind"], first["name"]) == (0, "batch", "text")


def test_what_cannot_be_read_is_a_stated_gap_and_no_alarm(folder, cli):
    done = cli("check", folder / "unreadable_batches", "--format", "json")
    answer = json.loads(done.out)
    assert (done.status, answer["findings"]) == (0, [])
    assert "list_iterator" in answer["warnings"][0]
    reasons = {each["rule"]: each["reason"] for each in answer["skipped"]}
    assert "cannot be read" in reasons["same-batch-every-step"]
    assert "gradients-not-cleared" in answer["applied"]
    assert cli("check", folder / "unreadable_batches").out.startswith("The trace has a gap.")


def test_rules_on_values_are_not_applied_where_none_was_read(folder):
    verdict = check(open_run(folder / "paused_throughout"))
    assert (verdict.findings, verdict.withheld) == ([], [])
    blind = {"non-finite", "gradients-not-cleared", "update-has-no-effect"}
    assert blind <= dict(verdict.skipped).keys()


def test_a_failed_probe_affects_only_the_rules_that_go_by_it(folder):
    verdict = check(open_run(folder / "loader_probe_fails"))
    assert rules_of(verdict.findings) == ["gradients-not-cleared", "activation-applied-twice"]
    assert "gap" in dict(verdict.skipped)["same-batch-every-step"]
    assert "non-finite" in verdict.applied

    verdict = check(open_run(folder / "forward_probe_fails"))
    assert rules_of(verdict.findings) == ["gradients-not-cleared", "activation-applied-twice"]
    assert "gap" in dict(verdict.skipped)["non-finite"]


def bypassed_with_a_gap(rank):
    rank.event("gap", cause="a probe failed", probe="collectives")
    bypassed(rank)


def test_a_withheld_alarm_is_in_the_headline_and_the_status_is_not_0(make_run, cli):
    path = make_run(bypassed_with_a_gap, 2).path
    done = cli("check", path)
    assert done.status == 2
    assert "1 withheld finding" in done.out.splitlines()[0]
    assert "No findings" not in done.out
    assert "error[ddp-wrapper-bypassed]" in done.out
    answer = json.loads(cli("check", path, "--format", "json").out)
    assert [each["rule"] for each in answer["withheld"]] == ["ddp-wrapper-bypassed"]
    assert 'errors="1"' in cli("check", path, "--format", "junit").out


def test_the_table_of_evidence_has_every_probe():
    probes = {path.stem for path in (ROOT / "tracer/probes").glob("[a-z]*.py")}
    assert probes <= set(Probe) | PROBES_THAT_NO_RULE_READS
    assert all(rule.also_reads <= set(Probe) for rule in all_rules())
