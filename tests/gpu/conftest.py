"""These tests need a GPU, or GPU_STAND_IN=1, with which a CPU and Triton's interpreter play it."""

import os

import pytest
import torch

from ranktrace._tracer.fingerprint.fused.choice import choice_for, decisions
from tests.devices import Gpu, StandIn

IS_STAND_IN = os.environ.get("GPU_STAND_IN") == "1"
if IS_STAND_IN:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported


@pytest.fixture(scope="module", autouse=True)
def device_type():
    if not IS_STAND_IN and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return "cpu" if IS_STAND_IN else "cuda"


@pytest.fixture(scope="module")
def gpu(device_type):
    """The kernel has passed its trial there."""
    with pytest.MonkeyPatch.context() as patch:
        gpu = StandIn(patch.setattr, has_triton=True) if IS_STAND_IN else Gpu()
        choice = choice_for(gpu.device)
        gpu.finish()
        assert not choice.is_self_test_running()
        assert choice.launcher, decisions
        yield gpu
        gpu.finish()


@pytest.fixture
def large(device_type):
    """Chooses the size for a GPU, or the one for the interpreter."""
    return lambda full, small: small if IS_STAND_IN else full
