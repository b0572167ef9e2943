"""A good run serves for the same training in another layout: tests/programs/pairs/layouts.py."""

from itertools import permutations

import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run

ALONE, ON_RANKS = ("single", "resumed"), ("ddp", "zero", "fsdp1", "fsdp2", "tensor")


@pytest.fixture
def run_of(ran):
    def find(name):
        is_alone = name.startswith(ALONE)
        done = ran("pairs/layouts", *(ALONE if is_alone else ON_RANKS), ranks=2 - is_alone)
        return open_run(done.folder / name)

    return find


@pytest.mark.parametrize(("name", "good"), list(permutations(ALONE + ON_RANKS, 2)))
def test_another_layout_is_no_fault(run_of, name, good):
    assert check(run_of(name), against=[run_of(good)]).alarms == []


@pytest.mark.parametrize("name", ON_RANKS)
def test_one_process_shows_what_is_frozen_on_ranks(run_of, name):
    (finding,) = check(run_of(f"{name}-frozen"), against=[run_of("single")]).alarms
    assert (finding.rule, finding.tensors) == ("trained-parameters-changed", ["2.weight"])
    assert list(finding.ranks) == [0, 1]
