"""What autograd's own thread does has the parent, module and line that it has on a CPU.

tests/gpu/test_nccl.py runs the class on a GPU.
"""

import pytest

from ranktrace._analyzer.trace.opening import open_run
from tests.commands import PROGRAMS

LINES = (PROGRAMS / "device_thread.py").read_text().splitlines()


@pytest.fixture
def device_type():
    return "cpu"


def marks_of(event):
    """Return the comments on the program's lines in an event's stack, innermost first."""
    marks = []
    for frame in event.stack:
        if frame.file.endswith("programs/device_thread.py") and "  # " in LINES[frame.line - 1]:
            marks.append(LINES[frame.line - 1].partition("  # ")[2])
    return marks


class TestDeviceThread:
    @pytest.fixture
    def rank_of(self, ran, device_type):
        return lambda name: open_run(ran("device_thread", device_type).folder / name).rank(0)

    @pytest.mark.parametrize("step", [0, 1])
    def test_under_reentrant_checkpointing_each_op_has_its_own_module(self, rank_of, step):
        (backward,) = rank_of("checkpointed").steps[step].of_kind("backward")
        bias_gradients = []
        for op in backward.descendants("op"):
            if op.details.get("node") == "AddmmBackward0" and op.subject.startswith("aten.sum"):
                assert op.thread != backward.thread
                bias_gradients.append((op.details["module"], marks_of(op)))
        expected = [("head", ["head", "backward"])]
        for block in (2, 1, 0):
            expected += [(f"blocks.{block}.{layer}", ["backward"]) for layer in (2, 0)]
        assert bias_gradients == [*expected, ("first", ["first", "backward"])]

    def test_a_collective_under_grad_has_its_parent_and_its_lines(self, rank_of):
        (call,) = rank_of("penalty").steps[1].of_kind("autograd_grad")
        (collective,) = call.descendants("collective")
        assert collective.thread != call.thread
        assert marks_of(collective) == ["in a hook", "grad"]

    def test_a_second_derivative_belongs_to_the_module_of_the_first(self, rank_of):
        (backward,) = rank_of("penalty").steps[0].of_kind("backward")
        modules = {}
        for op in backward.descendants("op"):
            modules.setdefault(op.details.get("node"), set()).add(op.details["module"])
        assert modules["SigmoidBackwardBackward0"] == modules["SigmoidBackward0"] == {"1"}
        assert modules["TanhBackwardBackward0"] == modules["TanhBackward0"] == {"3"}
        assert modules["PowBackward0"] == {""}

    def test_nothing_is_recorded_of_a_backward_pass_that_ranktrace_runs(self, rank_of):
        rank = rank_of("own_backward")
        assert rank.of_kind("optimizer_step")
        assert not rank.of_kind("forward")
        assert not rank.of_kind("backward")
