"""The op that a replay singles out, and what can be done there."""

import shutil
import subprocess

import pytest

import ranktrace
from tests.commands import PROGRAMS, TRACE, ask, environment, trace
from tests.corpus.cases import Case

SQRT = "sqrt_at_zero_nan_in_backward"


def test_a_nan_in_backward_is_traced_to_its_forward_line(recorded_case):
    result = ranktrace.replay(recorded_case(SQRT).run)
    fault = result.fault
    assert (result.step, result.exact) == (5, True)
    assert (fault.op, fault.module, fault.rank) == ("aten.div.Tensor", "distance", 0)
    assert fault.locations[0].line == min(Case.named(SQRT).culprits)
    assert "0 to 4.245           1 zero" in str(result)


@pytest.mark.matrix
def test_a_write_that_reached_one_rank_is_the_fault(recorded):
    done = recorded(PROGRAMS / "unreliable.py", "--stray", ranks=2)
    fault = ask("replay", "run", cwd=done.folder)["fault"]
    assert (fault["kind"], fault["op"], fault["rank"]) == ("divergence", "aten.clamp_.default", 1)
    source = (PROGRAMS / "unreliable.py").read_text().splitlines()
    assert "clamp_" in source[fault["locations"][0]["line"] - 1]


def test_any_other_finding_gets_the_ops_on_its_tensors(recorded_case):
    done = recorded_case("layers_in_plain_list")
    result = ask("replay", "run", cwd=done.folder)
    fault = result["fault"]
    assert fault["kind"] == "touch"
    assert {each["tensor"] for each in fault["touches"]} <= set(result["findings"][0]["tensors"])
    assert not [t for t in fault["touches"] if (t["part"], t["action"]) == ("value", "write")]


@pytest.mark.matrix
def test_against_another_run_the_first_differing_op_is_the_fault(recorded_case):
    runs = [
        recorded_case("softmax_before_cross_entropy", *flags).run for flags in ([], ["--fixed"])
    ]
    result = ranktrace.replay(runs[0], against=runs[1])
    assert (result.step, result.fault.op) == (0, "aten._softmax.default")


def test_the_debugger_stops_in_the_users_frame_at_the_faulty_op(recorded_case):
    done = subprocess.run(
        [TRACE, "replay", "run", "--pdb"],
        cwd=recorded_case(SQRT).folder,
        env=environment(),
        input="p 'minimum', op_inputs[1].min().item()\np 'target', len(target)\nnext\nquit\n",
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for expected in (
        "-> loss.backward()",
        "('minimum', 0.0)",
        "('target', 16)",
        "-> optimizer.step()",
    ):
        assert expected in done.stderr


@pytest.mark.parametrize("is_cured", [True, pytest.param(False, marks=pytest.mark.matrix)])
def test_an_edit_is_tried_from_the_recorded_state(tmp_path, is_cured):
    script = tmp_path / "train.py"
    shutil.copy(Case.named(SQRT).path, script)
    trace("record", "-o", "run", "train.py", cwd=tmp_path)
    # With another rate, steps 0 to 4 would be other steps too.
    edited = script.read_text().replace("lr=1e-2", "lr=2e-2")
    script.write_text(edited.replace("if FIXED", f"if {is_cured}"))
    result = ask("replay", "run", "--edited", "-o", "tried", cwd=tmp_path)
    assert (result["fixed"], result["from_step"], result["notes"]) == (is_cured, 5, [])
    assert [each["rule"] for each in result["remaining"]] == ([] if is_cured else ["non-finite"])
    first = ask("diff", "run", "tried", "--exact", cwd=tmp_path)["first"]
    assert first["step"] == 5
    assert first["kind"] == ("output" if is_cured else "hyperparameter")


@pytest.mark.matrix
def test_one_ranks_nan_is_followed_through_a_reduce_scatter(recorded):
    fault = ranktrace.replay(
        recorded(PROGRAMS / "unreliable.py", "--sharded", "--sqrt", ranks=2).run
    ).fault
    assert (fault.op, fault.module, fault.rank) == ("aten.div.Tensor", "1", 1)


@pytest.mark.matrix
def test_an_edit_that_fails_in_another_way_is_no_fix(tmp_path):
    script = tmp_path / "train.py"
    shutil.copy(PROGRAMS / "writes_files.py", script)
    trace("record", "-o", "run", "train.py", "--crash", cwd=tmp_path)
    script.write_text(
        script.read_text().replace('raise ValueError("no such label")', "sys.exit(3)")
    )
    done = trace("replay", "run", "--edited", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert "is gone" not in done.stdout


@pytest.mark.matrix
def test_a_nan_in_a_fused_kernel_is_found_without_compilation(tmp_path):
    compiled = Case.named(SQRT).path.read_text().replace("Siamese()", "torch.compile(Siamese())")
    (tmp_path / "train.py").write_text(compiled)
    trace("record", "-o", "run", "train.py", cwd=tmp_path)
    result = ask("replay", "run", cwd=tmp_path)
    fault = result["fault"]
    assert (result["exact"], fault["op"], fault["module"]) == (True, "aten.div.Tensor", "distance")
    assert any("without torch.compile" in note for note in result["notes"])
