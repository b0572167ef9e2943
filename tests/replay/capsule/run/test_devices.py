"""Capsules on another machine. There is no GPU here, so a tape is made to look like a GPU's."""

import json

import pytest
import torch

from ranktrace._replay.capsule.run.supervisor import run_capsule
from ranktrace._replay.render.capsule import capsule_json
from ranktrace._tracer.format.errors import TraceError
from tests.replay.capsule.support import SAMPLE, crafting, entries, text_of


@pytest.fixture
def from_a_gpu(taped, tmp_path):
    path = tmp_path / "gpu.h5"
    with crafting(taped("as_if_on_a_gpu"), path) as parts:
        text = json.dumps(parts.index).replace('"cpu"', '"cuda"')
        parts.index = json.loads(text.replace("_flash_attention_for_cpu", "_flash_attention"))
        (forward,) = entries(parts.index, "op", "native_batch_norm.")
        (backward,) = entries(parts.index, "op", "native_batch_norm_backward.")
        gradient, values, *statistics, _, epsilon, _ = backward["args"]
        forward["name"] = "aten.cudnn_batch_norm.default"
        backward["name"] = "aten.cudnn_batch_norm_backward.default"
        backward["args"] = [values, gradient, *statistics, epsilon, values]
    return path


def test_a_gpus_draws_and_own_kernels_become_data_on_the_cpu(from_a_gpu, run):
    result = run(from_a_gpu, device="cpu", precision=True)
    assert result.match in ("exact", "close")
    assert result.distance < 1e-6
    assert {each["op"] for each in capsule_json(result)["as_data"]} == {
        "aten.randn.default",
        "aten.native_dropout.default",
        "aten._scaled_dot_product_flash_attention.default",
        "aten._scaled_dot_product_flash_attention_backward.default",
    }
    assert "4 ops that only cuda can repeat" in text_of(result)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_missing_device_is_named(from_a_gpu, run):
    with pytest.raises(
        TraceError, match="taped on cuda, which this machine lacks; add --device cpu"
    ):
        run(from_a_gpu)
    with pytest.raises(TraceError, match="this machine has no device 'cuda:0'"):
        run(SAMPLE, device="cuda:0")


@pytest.mark.parametrize("device", ["gpu", "meta", ""])
def test_what_is_no_device_is_refused(run, device):
    with pytest.raises(TraceError, match=f"no device.*'{device}'|'{device}' is no device"):
        run(SAMPLE, device=device)


def test_a_kernel_that_mixes_dtypes_only_on_a_gpu_runs_in_float32(taped, run, tmp_path):
    with crafting(taped("gpt2_in_bfloat16"), tmp_path / "gpu.h5") as parts:
        parts.index = index = json.loads(json.dumps(parts.index).replace('"cpu"', '"cuda"'))
        ops = entries(index, "op")
        softmax = entries(index, "op", "aten._log_softmax.")[0]
        casts = [op for op in ops[: ops.index(softmax)] if op["name"] == "aten._to_copy.default"]
        logits = [op for op in casts if index["views"][op["args"][0]["view"]][1] == "bfloat16"][-1]
        halves = index["views"][logits["args"][0]["view"]]
        index["views"].append([*halves[:3], *index["views"][softmax["args"][0]["view"]][3:]])
        softmax["args"] = [{"view": len(index["views"]) - 1}, 1, True]  # half_to_float
        index["entries"] = index["entries"][: index["entries"].index(softmax) + 1]
        for op in ops:  # so that dropout draws again, on the CPU
            for output in op.get("outputs", ()) if "generator" in op else ():
                index["storages"][index["views"][output["view"]][0]][0] = "cpu"
    assert run(tmp_path / "gpu.h5", device="cpu").match == "exact"


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX"
)
def test_another_processor_is_close_and_is_named(taped, monkeypatch, tmp_path):
    """The biases before BatchNorm have gradients of pure noise, which must not count."""
    path = taped("batchnorm")
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in ("replay", "tracer", "analyzer"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the user has one too')")
    result = run_capsule(path, device="cpu", precision=False)
    assert (result.match, result.details.differing > 50) == ("close", True)
    assert "ATEN_CPU_CAPABILITY was unset and is default" in text_of(result)
