"""What the cases of tests/programs/weights_before_nan.py must leave, on any device."""

import numpy as np

import ranktrace
from ranktrace._analyzer.trace.kept_tensors import kept_tensors_of
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._replay.planning.weights_before_nan import weights_before_nan

NAN_STEP = 4
KEPT = ["loss", "gradient", "closure", "scaler", "assert", "unfrozen", "moved", "no-kernel-in-time"]
NOT_KEPT = ["healthy", "no-kernel-too-late", "no-snapshots"]


def assert_kept(folder):
    expected = np.load(folder / "expected.npz")
    assert _stored_weights(folder) == set(expected)
    run = ranktrace.open_run(folder / "run")
    for name, weight in expected.items():
        assert np.array_equal(run.tensor(name, step=NAN_STEP, role="weight"), weight), name
    message = weights_before_nan(open_run(folder / "run").rank(0), NAN_STEP)
    assert (message.updates, len(set(message.hashes) - {None})) == (0, len(expected))


def assert_not_kept(folder):
    assert _stored_weights(folder) == set()


def _stored_weights(folder):
    rank = open_run(folder / "run").rank(0)
    assert [gap.details for gap in rank.of_kind("gap")] == []
    return {kept.name for kept in kept_tensors_of(rank) if kept.role == "weight"}
