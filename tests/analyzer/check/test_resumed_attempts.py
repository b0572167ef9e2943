"""A resume is compared with the attempt that saved its checkpoint."""

import json
from pathlib import Path

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run

PROGRAM = Path(__file__).parents[2] / "programs" / "restarted_jobs.py"
EXPECTED = {
    "none": [],
    "head": ["resume-with-wrong-state"],
    "rate": ["resume-without-scheduler-state"],
    "data": ["resume-loses-place-in-data"],
    "optimizer": ["resume-without-optimizer-state"],
}


@pytest.fixture
def run(recorded):
    return recorded(PROGRAM, *EXPECTED).run


def test_each_mistake_is_found_in_the_attempt_that_resumes(run, cli):
    findings = json.loads(cli("check", run, "--format", "json").out)["findings"]
    alarms = [(each["attempt"], each["rule"]) for each in findings if each["severity"] != "info"]
    expected = []
    for job, rules in enumerate(EXPECTED.values()):
        expected += [(2 * job + 1, rule) for rule in rules]
    assert sorted(alarms) == expected


def test_an_attempt_that_is_checked_alone_still_knows_the_one_before(run):
    (alarm,) = check(open_run(run, 7)).alarms
    assert alarm.message == (
        "Training goes on from step 3 of attempt 6, but with the data of step 2 of attempt 6, "
        "which is 2 batches back."
    )


def test_the_rules_are_skipped_where_nothing_is_resumed(run):
    rules = {"resume-with-wrong-state", "resume-loses-place-in-data", "rate-jumps-on-resume"}
    assert rules <= {skipped.rule for skipped in check(open_run(run, 0)).skipped}
    assert rules <= set(check(open_run(run, 1)).applied)
