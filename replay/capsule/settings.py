"""The settings of torch that decide which bits an op returns, and a description of the machine.

A capsule stores the settings for each op, and running it restores them.
"""

import os
import platform
import sys
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch

from ranktrace._replay.capsule.index import MalformedCapsule
from ranktrace._replay.capsule.torch_private import set_deterministic
from ranktrace._tracer.runtime.determinism.numerics import SETTINGS

# A crafted capsule must not start threads without end.
_MAX_THREADS = 1024
_BOOLEANS = (False, True)
_PRECISIONS = ("none", "ieee", "tf32", "bf16")
_DEFAULT_DTYPES = ("float16", "bfloat16", "float32", "float64")
# Libraries read these as they load. A capsule names them, and never sets them.
_MACHINE_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "CUBLAS_WORKSPACE_CONFIG",
    "DNNL_MAX_CPU_ISA",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "NVIDIA_TF32_OVERRIDE",
    "ONEDNN_MAX_CPU_ISA",
)
# Which of a library's precision settings applies to an op, by a part of the op's name.
_PRODUCT_KINDS = {"conv": "conv", "rnn": "rnn", "mm": "matmul", "attention": "matmul"}


class _TapedSetting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    choices: Container[Any] = _BOOLEANS


def _from_trace(name: str, choices: Container[Any] = _BOOLEANS) -> _TapedSetting:
    """Return the accessors of a setting that the recorder reads too, under this name."""
    return _TapedSetting(*SETTINGS[name], choices)


def _flushes_denormals() -> bool:
    """torch cannot be asked, but the processor's flag applies to Python's floats too."""
    return sys.float_info.min / 2 == 0


# By their names in a capsule.
_SETTINGS = {
    "grad": _TapedSetting(torch.is_grad_enabled, torch.set_grad_enabled),
    "threads": _TapedSetting(
        torch.get_num_threads, torch.set_num_threads, range(1, _MAX_THREADS + 1)
    ),
    "default_dtype": _from_trace("default_dtype", _DEFAULT_DTYPES),
    "deterministic": _TapedSetting(torch.are_deterministic_algorithms_enabled, set_deterministic),
    "flush_denormal": _TapedSetting(_flushes_denormals, torch.set_flush_denormal),
    "onednn": _from_trace("onednn"),
    "onednn_matmul": _from_trace("onednn_matmul", _PRECISIONS),
    "onednn_conv": _from_trace("onednn_conv", _PRECISIONS),
    "onednn_rnn": _from_trace("onednn_rnn", _PRECISIONS),
    "cudnn": _from_trace("cudnn"),
    "cudnn_benchmark": _from_trace("cudnn_benchmark"),
    "cudnn_deterministic": _from_trace("cudnn_deterministic"),
    "cuda_matmul": _from_trace("matmul_precision", _PRECISIONS),
    "cuda_conv": _from_trace("convolution_precision", _PRECISIONS),
    "cuda_rnn": _from_trace("rnn_precision", _PRECISIONS),
    "cuda_fp16_reduction": _from_trace("fp16_reduction"),
    "cuda_bf16_reduction": _from_trace("bf16_reduction"),
    "cuda_fp16_accumulation": _from_trace("fp16_accumulation"),
}


def current_op_settings() -> dict[str, Any]:
    """Return the settings that are in force now."""
    return {name: setting.get() for name, setting in _SETTINGS.items()}


def apply_op_settings(settings: dict[str, Any]) -> None:
    """Put a capsule's settings in force. Those that this release does not know are ignored."""
    for name, setting in _SETTINGS.items():
        if name not in settings:
            continue
        wanted = settings[name]
        present = setting.get()
        if wanted == present:
            continue
        if type(wanted) is not type(present) or wanted not in setting.choices:
            raise MalformedCapsule(f"the setting '{name}' has an impossible value")
        setting.set(wanted)


def shortens_float32(op_name: str, device_type: str, settings: dict[str, Any]) -> bool:
    """Whether the settings let an op multiply float32 as TensorFloat-32 or bfloat16."""
    library = "onednn" if device_type == "cpu" else device_type
    kinds = [kind for part, kind in _PRODUCT_KINDS.items() if part in op_name]
    return any(settings.get(f"{library}_{kind}") in ("tf32", "bf16") for kind in kinds)


def describe_machine(device: torch.device) -> dict[str, str]:
    """Return what can change an op's bits and cannot be restored, to explain an inexact run."""
    machine = {
        "torch": str(torch.__version__),
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
    }
    return machine | {name: os.environ[name] for name in _MACHINE_VARIABLES if name in os.environ}
