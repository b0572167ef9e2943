import pytest

from ranktrace._replay.render.precision import precision_json
from tests.replay.capsule.support import HEALTHY, ON_RANKS, line_marked, text_of


def flagged_lines(result):
    lines = precision_json(result.details)["lines"]
    return [each["locations"][0]["line"] for each in lines if each["flagged"]]


def test_planted_cancellations_rank_first(taped, run):
    result = run(taped("cancelling"), precision=True)
    assert flagged_lines(result) == [line_marked("variance"), line_marked("growth")]
    worst = precision_json(result.details)["lines"][0]
    assert (worst["op"], worst["dtype"], worst["backward"]) == ("aten.sub.Tensor", "float32", None)
    assert 5.5 < worst["digits"] < 7  # 300 squared, over a variance of 0.03
    assert result.details.precision.errors["loss"] > 1e-3
    assert "2 lines lose much accuracy" in text_of(result)
    assert "variance = shifted.square().mean(0)" in text_of(result)


def test_small_elements_that_are_spoilt_count_only_once_they_matter(taped, run):
    assert flagged_lines(run(taped("saturating"), precision=True)) == [line_marked("complement")]


def test_an_underflow_in_float16_is_flagged(taped, run):
    assert flagged_lines(run(taped("underflowing"), precision=True)) == [line_marked("underflow")]


@pytest.mark.parametrize("name", [*HEALTHY, *ON_RANKS, "not_a_number"])
def test_the_shadow_flags_nothing_else_and_changes_no_bit(taped, run, name):
    result = run(taped(name), precision=True)
    assert (flagged_lines(result), result.match) == ([], "exact")
    assert result.details.precision.shadowed > result.details.ops / 2


@pytest.mark.parametrize(
    ("name", "least", "most"), [("gpt2", 1e-8, 1e-6), ("gpt2_in_bfloat16", 1e-3, 3e-2)]
)
def test_the_gradients_error_is_that_of_their_dtype(taped, run, name, least, most):
    assert least < run(taped(name), precision=True).details.precision.errors["gradient"] < most


def test_an_op_without_a_float64_kernel_is_named(taped, run):
    assert "float64 kernel: aten.mkldnn_rnn_layer" in text_of(run(taped("lstm"), precision=True))
