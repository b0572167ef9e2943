"""Real frameworks under `trace record`."""

import numpy as np
import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run
from tests.commands import PROGRAMS, evidence, python_on, run
from tests.corpus.cases import Case

pytestmark = pytest.mark.matrix

STAGES = ("ddp", "1", "2", "3")


@pytest.mark.parametrize(
    "name", ["accelerate_accumulate", "hf_trainer_causal_lm", "lightning_ddp", "peft_lora"]
)
def test_same_bits_right_steps_and_no_alarm(recorded_case, tmp_path, name):
    case, recording = Case.named(name), recorded_case(name, options=("--level", "op"))
    plain = run(*python_on(case.facts["ranks"]), case.path, cwd=tmp_path)
    assert evidence(recording.stdout) == evidence(plain.stdout)
    trace = open_run(recording.run)
    assert (trace.step_count, trace.warnings) == (case.facts["steps"], [])
    assert [
        f for f in check(trace).alarms if f.category not in case.facts.get("tolerate", [])
    ] == []


def test_deepspeed_keeps_its_bits(recorded, ran):
    recording = recorded(PROGRAMS / "zero.py", *STAGES, ranks=2)
    assert evidence(recording.stdout) == evidence(ran("zero", *STAGES, ranks=2).stdout)
    trace = open_run(recording.run)
    assert (trace.step_count, trace.warnings, check(trace).alarms) == (8, [], [])


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_slices_of_zeros_gradients_add_up_to_those_of_ddp(recorded, stage):
    trace = open_run(recorded(PROGRAMS / "zero.py", *STAGES, ranks=2).run)

    def sketches(rank, step):
        (update,) = trace.rank(rank).steps[step].updates
        tensors = update.inner_steps[0].tensors("applied_gradient")
        return {name: each.fingerprint["sketch"] for (_, name), each in tensors.items()}

    shards = [sketches(rank, 2 * stage) for rank in (0, 1)]
    assert len(sketches(0, 0)) == 4
    for name, whole in sketches(0, 0).items():
        np.testing.assert_allclose(sum(each.get(name, 0) for each in shards), whole, atol=1e-6)
