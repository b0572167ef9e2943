"""The corpus scores the same on a stand-in that is as awkward as a GPU."""

from dataclasses import replace

import pytest

from tests.commands import ROOT
from tests.corpus.cases import all_cases
from tests.corpus.quick import QuickTrial

pytestmark = pytest.mark.matrix
# It shares the program's first line, so that the others keep their numbers.
_PRELUDE = f"__import__('sys').path.append({str(ROOT)!r}); import tests.stand_in.whole_job; "


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_every_measure_holds(case, tmp_path, request):
    # Another name keeps it apart from the recordings that other tests share.
    moved = replace(case, path=tmp_path / "on_stand_in.py", program=_PRELUDE + case.program)
    trial = QuickTrial(moved, tmp_path / case.name, request.getfixturevalue)
    trial.measure(replay=False)
    assert trial.measures == dict.fromkeys(case.measures(replay=False), True)
