"""An evaluation is compared with what the attempt before its resume trained on."""

import json
from pathlib import Path

PROGRAM = Path(__file__).parents[2] / "programs" / "resplit_jobs.py"


def test_only_the_attempt_that_draws_another_split_is_reported(recorded, cli):
    run = recorded(PROGRAM, "1", "1", "2").run
    findings = json.loads(cli("check", run, "--format", "json").out)["findings"]
    found = [(each["attempt"], each["rule"]) for each in findings if each["severity"] != "info"]
    assert found == [(2, "evaluation-on-training-data")]
