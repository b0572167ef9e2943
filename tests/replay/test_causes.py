"""Why a replay is not exact: software or hardware."""

import shutil

import pytest

from tests.commands import PROGRAMS, ask, trace

SCRIPT = PROGRAMS / "unreliable.py"


@pytest.mark.parametrize("flags", [[], pytest.param(["--sharded"], marks=pytest.mark.matrix)])
def test_a_bit_that_flipped_only_in_the_recording_is_pinned_on_its_rank(tmp_path, flags):
    """Under FSDP2 it lies in the other rank's shard."""
    (tmp_path / "log.txt").touch()
    shutil.copy(SCRIPT, tmp_path / "train.py")
    trace("record", "-o", "run", "-n", 2, "train.py", *flags, cwd=tmp_path, FAULTY_RANK="1")
    assert ask("diff", "run", cwd=tmp_path)["equal"]  # the all-reduce gave both the same
    result = ask("replay", "run", "--step", 6, cwd=tmp_path)
    assert not result["exact"]
    assert (result["cause"]["kind"], result["cause"]["blame"]) == ("corruption", [1])
    first = result["first"]
    assert (first["step"], first["rank"], first["name"]) == (5, 0 if flags else 1, "0.weight")


@pytest.mark.matrix
def test_a_nondeterministic_op_is_named_and_the_fault_is_found_anyway(recorded):
    run = recorded(SCRIPT, "--nondeterministic", "--nan", options=("--snapshot-every", 2))
    result = ask("replay", "run", "--step", 6, cwd=run.folder)
    assert (result["exact"], result["fallbacks"], result["from_step"]) == (False, [], 4)
    assert result["cause"]["kind"] == "nondeterminism"
    assert "mine.blur.default in 1 gives different results" in result["cause"]["message"]
    assert (result["fault"]["kind"], result["fault"]["op"]) == ("non-finite", "aten.log.default")
    assert result["match"] == "close"
    assert 0 < result["distance"] < 1e-3


@pytest.mark.matrix
def test_a_number_from_outside_is_not_blamed_on_the_op_that_takes_it(recorded):
    result = ask("replay", "run", "--step", 2, cwd=recorded(SCRIPT, "--clock").folder)
    assert (result["cause"]["kind"], result["fault"]) == ("randomness", None)
    assert "aten.mul.Tensor" in result["cause"]["message"]
