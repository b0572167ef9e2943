"""Scores every case of the corpus, by the measures of `make corpus` but for the replays."""

import pytest

from tests.corpus.cases import all_cases
from tests.corpus.quick import QuickTrial

pytestmark = pytest.mark.matrix


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_every_measure_holds(case, tmp_path, request):
    trial = QuickTrial(case, tmp_path / case.name, request.getfixturevalue)
    trial.measure(replay=False)
    assert trial.measures == dict.fromkeys(case.measures(replay=False), True)
