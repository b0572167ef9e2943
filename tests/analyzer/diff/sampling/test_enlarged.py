"""The benchmarks' runs must be what they claim to be."""

import numpy as np
import pytest

from benchmarks.enlarge import enlarged
from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.diff.entry import diff
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._tracer.format.vocabulary import Kind, Role

pytestmark = pytest.mark.matrix

RANKS, STEPS = 11, 40


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("enlarged")


def test_it_is_healthy_and_as_varied_as_a_real_run(cache):
    run = open_run(enlarged(cache, "mlp", RANKS, STEPS))
    assert (run.step_count, len(run.ranks), run.warnings) == (STEPS, RANKS, [])
    assert (check(run).findings, diff(run).equal) == ([], True)
    backwards = [rank.of_kind(Kind.BACKWARD) for rank in run.ranks.values()]
    for role, distinct in ((Role.LOCAL_GRADIENT, RANKS * STEPS), (Role.GRADIENT, STEPS)):
        assert len({call.rollups(role) for calls in backwards for call in calls}) == distinct
    assert len({tuple(call.end_seq for call in calls) for calls in backwards}) == RANKS

    def sketch(calls, role):
        return next(iter(calls[30].tensors(role).values())).fingerprint["sketch"]

    mean = np.mean([sketch(calls, Role.LOCAL_GRADIENT) for calls in backwards], axis=0)
    assert mean == pytest.approx(sketch(backwards[0], Role.GRADIENT), abs=1e-6)


def test_a_planted_flip_is_found(cache):
    run = enlarged(cache, "mlp", RANKS, STEPS, flip=(9, 25))
    for executor in (None, Executor(jobs=1)):
        found = diff(run, executor=executor)
        assert (found.first.step, found.first.name, found.explanation.blame) == (
            25,
            "3.weight",
            [9],
        )
