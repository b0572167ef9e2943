"""What decides the bits, besides the tensors, is as it was in the recording."""

import shutil

import torch

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._replay.agent.snapshot import set_global_generators
from ranktrace._tracer.runtime.determinism.rng import generator_states
from tests.commands import PROGRAMS, ask, trace


def test_settings_from_an_unrecorded_variable_are_restored(tmp_path):
    shutil.copy(PROGRAMS / "tuned.py", tmp_path / "train.py")
    trace("record", "-o", "run", "--snapshot-every", 5, "train.py", cwd=tmp_path, TUNED="1")
    result = ask("replay", "run", "--step", 6, "-o", "again", cwd=tmp_path)
    assert (result["exact"], result["from_step"], result["fallbacks"]) == (True, 5, [])
    then, now = (open_run(tmp_path / run).rank(0).of_kind("settings") for run in ("run", "again"))
    assert [(each.step, each.details["flash_attention"]) for each in then] == [
        (0, True),
        (4, False),
    ]
    assert (now[-1].step, now[-1].details) == (5, then[-1].details)
    chosen = [
        now[-1].details[n] for n in ("matmul_precision", "cudnn_benchmark", "cublas_workspace")
    ]
    assert chosen == ["tf32", True, ":4096:8"]


def test_the_generator_of_each_gpu_that_drew_is_restored(monkeypatch):
    class Generator(torch.Generator):
        def get_offset(self):
            return self.initial_seed()

    generators = [Generator().manual_seed(seed) for seed in (0, 1, 2)]
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    states = generator_states()
    assert {name for name in states if "cuda" in name} == {"cuda", "cuda:2"}
    first = [torch.rand(1, generator=each).item() for each in generators[1:]]
    set_global_generators(states)
    assert [torch.rand(1, generator=each).item() for each in generators[1:]] == first
