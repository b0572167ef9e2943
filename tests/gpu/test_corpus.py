"""The corpus's single-process programs score on a GPU as they do on a CPU."""

from dataclasses import replace

import pytest

from tests.corpus.cases import all_cases
from tests.corpus.quick import QuickTrial
from tests.gpu.porting import for_gpu

CASES = [case for case in all_cases() if case.facts["ranks"] == 1 and "spawns" not in case.facts]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_measure_holds(case, tmp_path, request):
    # Another name keeps it apart from the recordings that other tests share.
    ported = replace(case, path=tmp_path / "ported.py", program=for_gpu(case.program))
    trial = QuickTrial(ported, tmp_path / case.name, request.getfixturevalue)
    trial.measure(replay=False)
    assert trial.measures == dict.fromkeys(case.measures(replay=False), True)
