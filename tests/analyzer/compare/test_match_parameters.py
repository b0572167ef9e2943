"""Parameters are paired by name, and renamed ones as far as the caller allows."""

import pytest

from ranktrace._analyzer.compare.match_parameters import Renaming, match_parameters

NET = {"0.weight": (8, 4), "0.bias": (8,), "1.weight": (2, 8)}
WRAPPED = {f"model.net.{name}": shape for name, shape in NET.items()}
WITH_NORM = {"0.weight": (8, 4), "0.bias": (8,), "1.weight": (8,), "2.weight": (2, 8)}


@pytest.mark.parametrize("renaming", Renaming)
def test_equal_names_are_paired(renaming):
    assert match_parameters(NET, NET, renaming) == ({name: name for name in NET}, "", "")


def test_a_prefix_of_either_side_is_found_only_on_request():
    assert match_parameters(WRAPPED, NET, Renaming.NONE).names == {}
    ours = match_parameters(WRAPPED, NET, Renaming.PREFIX)
    assert ours == (dict(zip(NET, WRAPPED, strict=True)), "model.net.", "")
    theirs = match_parameters(NET, WRAPPED, Renaming.PREFIX)
    assert theirs == (dict(zip(WRAPPED, NET, strict=True)), "", "model.net.")


def test_a_layer_whose_index_has_shifted_is_found_by_its_shape():
    assert match_parameters(WITH_NORM, NET, Renaming.NONE).names["1.weight"] == "1.weight"
    assert match_parameters(WITH_NORM, NET, Renaming.ANY).names["1.weight"] == "2.weight"
