"""`trace diff --all` lists what differs between ranks and may."""

from dataclasses import replace

from ranktrace._analyzer.compare.divergence import Divergence
from ranktrace._analyzer.diff.entry import diff
from ranktrace._analyzer.diff.ranks.expected import with_expected_differences
from tests.fabricate import healthy


def test_a_step_that_is_a_divergence_gives_way_to_the_next_with_its_distance(make_run):
    run = make_run(healthy, 2)
    forward = run.ranks[0].steps[0].training_forwards[0]
    result = replace(diff(run), divergences=[Divergence(0, forward, "input", "0")])
    expected = {each.kind: each for each in with_expected_differences(result, run).expected}
    assert (expected["input"].step, expected["input"].steps) == (1, 3)
    assert expected["input"].distance > 1  # the ranks' inputs are unrelated
