"""The Triton kernel without a GPU: compiled for two of them, and run in the interpreter."""

import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

from ranktrace._tracer.fingerprint import accelerator, ring
from ranktrace._tracer.fingerprint.deferred import forms_of
from ranktrace._tracer.fingerprint.fused import choice, launcher, table
from ranktrace._tracer.fingerprint.tensors import fingerprint
from tests.commands import ROOT, run
from tests.tracer.fingerprint.support import assert_agree, by_reference, gaussian


def slow(value):
    return pytest.param(value, marks=pytest.mark.matrix)


@pytest.mark.parametrize(
    "name", ["kernel", slow("streams"), slow("training"), slow("device_faults")]
)
def test_the_gpu_tests_pass_on_a_stand_in(name, tmp_path):
    """In a process of its own, since Triton chooses the interpreter as it is imported."""
    words = ["-m", "pytest", "-q", f"--basetemp={tmp_path}", f"tests/gpu/test_{name}.py"]
    done = run(sys.executable, *words, cwd=ROOT, GPU_STAND_IN="1")
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("capability", [slow(80), 90])
def test_it_compiles_once_to_wide_loads_without_spills(
    slow_device, capability, tmp_path, monkeypatch
):
    """Everything is Triton's own but for its driver, which notes the launches."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = mock.Mock()
    driver.get_current_device.return_value = capability
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 48 << 10}
    driver.utils.load_binary.return_value = ("module", "function", 128, 0, 1024)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    device = slow_device.device
    kernel = launcher.KernelLauncher(device)
    for given in ([gaussian(5)], [gaussian(5), gaussian(40_000)]):
        launches, _ = table.plan(forms_of(given, [None] * len(given)), {})
        slot = ring.the_ring.reserve(device, 1000)
        kernel.fill(slot, accelerator.current_stream(device), launches, given)
    first, second = (call.args for call in driver.launcher_cls.return_value.call_args_list)
    assert (first[:3], first[-5], second[:3], second[-5]) == ((1, 1, 1), 1, (3, 1, 1), 2)
    assert (len(first), first[3:6]) == (len(second), second[3:6])

    compiled = kernel._compiled
    assert not compiled.src.constants  # one job is no special case
    assert ".ftz" not in compiled.asm["ptx"]
    assert f".target sm_{capability}" in compiled.asm["ptx"]
    assert re.search(r"ld\.global\.v2\.b64", compiled.asm["ptx"])
    assert compiled.asm["ptx"].count("st.release.sys.global") == 1  # the arrival word
    (cubin := tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin])
    assert b" STACK:0 " in usage


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [("missing", "triton"), ("switched off", "PYTHON_RANKTRACE_TRITON is 0"), ("no GPU", "")],
)
def test_without_the_kernel_torch_gives_the_same_and_the_reason_is_noted_once(
    slow_device, monkeypatch, capfd, obstacle, reason
):
    monkeypatch.setattr(accelerator, "suits_triton", lambda _: True)
    if obstacle == "missing":
        monkeypatch.setitem(sys.modules, "triton", None)
    elif obstacle == "switched off":
        monkeypatch.setenv("PYTHON_RANKTRACE_TRITON", "0")
    choice.decisions.clear()
    for _ in range(2):
        assert_agree(fingerprint([gaussian(70)]).result()[0], by_reference(gaussian(70)))
    ((device, noted),) = choice.decisions
    assert device == "cpu"
    assert noted
    assert reason in noted
    assert capfd.readouterr() == ("", "")


def test_the_interpreter_is_never_given_a_gpus_addresses(monkeypatch):
    pytest.importorskip("triton")  # before the variable is set
    monkeypatch.setattr(accelerator, "suits_triton", lambda _: True)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert choice.KernelChoice(torch.device("cuda", 0)).launcher is None
    assert "interpreter" in choice.decisions[-1][1]
