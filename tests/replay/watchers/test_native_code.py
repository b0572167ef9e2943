"""A NaN from outside the dispatcher, as from a Triton kernel or an extension."""

import json
import shutil

import pytest

from tests.commands import ask, trace
from tests.replay.watchers.native_cases import EXPECTED, SCRIPT, culprit_line


@pytest.mark.parametrize("case", EXPECTED)
def test_the_origin(ran, case):
    found = json.loads(ran("native_kernels", "cpu").stdout)
    assert found[case] == [*EXPECTED[case], culprit_line(case)]


@pytest.mark.matrix
def test_a_replay_names_the_function(recorded):
    result = ask("replay", "run", cwd=recorded(SCRIPT, "cpu", "a_function").folder)
    fault = result["fault"]
    assert (result["exact"], result["recurred"], fault["op"]) == (True, True, "Log.forward")
    assert fault["locations"][0]["line"] == culprit_line("a_function")
    assert (fault["inputs"][0]["nan"], fault["output"]["nan"] > 0) == (0, True)


@pytest.mark.matrix
def test_uninitialised_memory_is_found_although_it_is_finite_in_the_replay(tmp_path):
    case = "garbage_in_the_recording"
    shutil.copy(SCRIPT, tmp_path / "train.py")
    trace("record", "-o", "run", "train.py", "cpu", case, cwd=tmp_path, UNLUCKY="1")
    result = ask("replay", "run", cwd=tmp_path)
    fault = result["fault"]
    assert (result["recurred"], fault["op"]) == (False, "aten.empty_like.default")
    assert fault["locations"][0]["line"] == culprit_line(case)
    assert result["cause"]["kind"] == "unknown"
