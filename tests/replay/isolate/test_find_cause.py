"""Why a replay is not exact: software or hardware."""

import shutil
from types import SimpleNamespace

import pytest

from ranktrace._replay.isolate.find_cause import _environment_changes
from tests.commands import PROGRAMS, ask, trace

SCRIPT = PROGRAMS / "unreliable.py"


@pytest.mark.parametrize("flags", [[], pytest.param(["--sharded"], marks=pytest.mark.matrix)])
def test_a_bit_that_flipped_only_in_the_recording_is_pinned_on_its_rank(tmp_path, flags):
    """Under FSDP2 it lies in the other rank's shard."""
    (tmp_path / "log.txt").touch()
    shutil.copy(SCRIPT, tmp_path / "train.py")
    trace("record", "-o", "run", "-n", 2, "train.py", *flags, cwd=tmp_path, FAULTY_RANK_1="1")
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


@pytest.mark.matrix
def test_a_setting_from_the_environment_is_not_called_corruption(tmp_path):
    """It is read before torch is imported, and acts on one step only."""
    late = "import os\nLATE = float(os.environ.get('LATE_FACTOR', 1))\n"
    script = SCRIPT.read_text().replace(".mean()\n", ".mean() * (LATE if step == 4 else 1)\n")
    (tmp_path / "train.py").write_text(late + script)
    trace("record", "-o", "run", "train.py", cwd=tmp_path, LATE_FACTOR="2")
    cause = ask("replay", "run", "--step", 4, cwd=tmp_path)["cause"]
    assert (cause["kind"], cause["blame"]) == ("unknown", [])
    assert cause["names"] == ["the environment variable LATE_FACTOR (train.py:2)"]
    assert "nondeterminism between two replays" in cause["ruled_out"]


@pytest.mark.matrix
def test_a_variable_that_compiled_code_reads_is_seen(tmp_path):
    compiled = (
        "import os, torch\n"
        "@torch.compile(backend='eager')\n"
        "def scaled(loss): return loss * float(os.environ.get('GAIN', '1'))\n"
    )
    late = "(scaled(loss) if step == 2 else loss).backward()"
    (tmp_path / "train.py").write_text(
        compiled + SCRIPT.read_text().replace("loss.backward()", late)
    )
    trace("record", "-o", "run", "train.py", cwd=tmp_path, GAIN="2")
    cause = ask("replay", "run", "--step", 2, cwd=tmp_path)["cause"]
    assert (cause["kind"], cause["names"]) == (
        "unknown",
        ["the environment variable GAIN (train.py:3)"],
    )


def test_changes_of_the_environment_are_named_in_the_recorded_order():
    packages = ["torch", "python", "numpy", "triton", "transformers", "accelerate", "peft"]

    def ranks_with(version):
        versions = dict.fromkeys(packages, version)
        return {
            0: SimpleNamespace(process={}, versions=versions, launch=None, of_kind=lambda _: [])
        }

    plan = SimpleNamespace(run=SimpleNamespace(ranks=ranks_with("1")))
    attempt = SimpleNamespace(plan=plan, replayed_ranks=ranks_with("2"))
    assert _environment_changes(attempt) == [f"{name} was 1 and is 2" for name in packages]
