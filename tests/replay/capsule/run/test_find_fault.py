import pytest

from ranktrace._replay.render.capsule import capsule_json
from tests.replay.capsule.support import HEALTHY, crafting, entries, line_marked, parts_of, text_of


def test_a_nan_is_traced_to_its_op_and_not_to_the_mask_before_it(taped, run):
    result = run(taped("not_a_number"))
    fault = capsule_json(result)["fault"]
    assert (fault["op"], fault["kind"], fault["rank"]) == ("aten.log.default", "non-finite", 0)
    assert fault["locations"][0]["line"] == line_marked("logarithm")
    assert fault["inputs"][0]["min"] < 0
    assert "torch.log(hidden + next(offsets))" in text_of(result)


@pytest.mark.parametrize("name", ["spoilt_ddp", "spoilt_fsdp2"])
def test_a_nan_is_followed_through_a_collective(taped, run, name):
    theirs, own = (capsule_json(run(taped(name, rank)))["fault"] for rank in (0, 1))
    assert (own["rank"], own["locations"][0]["line"]) == (1, line_marked("root"))
    assert own["backward"] in ("SqrtBackward0", "MulBackward0")
    assert theirs["op"].startswith("c10d.")
    assert "came out of" in theirs["message"]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_step_has_no_fault(taped, run, name):
    assert run(taped(name)).fault is None


def test_an_overflow_that_a_scaler_expects_is_no_fault(taped, run):
    path = taped("overflowing_under_a_scaler")
    assert any(mark.get("spoilt") for mark in entries(parts_of(path).index, "mark"))
    assert run(path).fault is None


def test_a_crashed_step_raises_at_the_same_op(taped, run):
    result = run(taped("crashing"))
    fault, exception = (capsule_json(result)[key] for key in ("fault", "exception"))
    assert (fault["op"], fault["kind"]) == ("aten.nll_loss_forward.default", "exception")
    assert fault["locations"][0]["line"] == line_marked("label")
    assert (fault["inputs"][1]["max"], exception["raised_again"]) == (4, True)
    assert "IndexError: Target 4 is out of bounds" in text_of(result)


def test_an_op_that_no_longer_raises_is_a_difference(taped, run, tmp_path):
    with crafting(taped("crashing"), tmp_path / "mended.h5") as parts:
        (labels,) = entries(parts.index, "op", "aten.full.")
        labels["args"][1] = 3
        del labels["outputs"][0]["fingerprint"]
    result = run(tmp_path / "mended.h5")
    assert (result.match, result.fault, result.details.exception.raised_again) == (
        "different",
        None,
        None,
    )
    assert "did not raise" in text_of(result)
