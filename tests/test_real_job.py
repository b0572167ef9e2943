import pytest

from tests.commands import PROGRAMS, ask, evidence, python_on, run

SCRIPT = PROGRAMS / "finetune.py"


@pytest.mark.matrix
def test_fine_tuning_distilgpt2_on_two_ranks(recorded, tmp_path):
    plain = run(*python_on(2), SCRIPT, cwd=tmp_path)
    assert "evidence" in plain.stdout, plain.stderr
    recording = recorded(SCRIPT, ranks=2)
    assert evidence(recording.stdout) == evidence(plain.stdout)

    shown = ask("show", "run", cwd=recording.folder)
    assert (shown["steps"], shown["status"], shown["warnings"]) == (10, "complete", [])
    findings = ask("check", "run", cwd=recording.folder)["findings"]
    assert [finding for finding in findings if finding["severity"] != "info"] == []
    assert ask("diff", "run/rank0", "run/rank1", cwd=recording.folder)["equal"]
    assert ask("replay", "run", "--step", 7, cwd=recording.folder)["exact"]
