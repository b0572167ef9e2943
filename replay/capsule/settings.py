"""What decides which bits an op returns, besides its arguments."""

import os
import platform
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ranktrace._replay.capsule.torch_private import set_deterministic
from ranktrace._replay.capsule.typed import Malformed
from ranktrace._tracer.runtime.determinism.numerics import SETTINGS

_MOST_THREADS = 1024
_PRECISIONS = ("none", "ieee", "tf32", "bf16")
_DEFAULT_DTYPES = ("float16", "bfloat16", "float32", "float64")
# Libraries read these as they load. A capsule names them, and never sets them.
_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "CUBLAS_WORKSPACE_CONFIG",
    "DNNL_MAX_CPU_ISA",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "NVIDIA_TF32_OVERRIDE",
    "ONEDNN_MAX_CPU_ISA",
)


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    choices: Any = (False, True)


def _recorded(name: str, choices: Any = (False, True)) -> _Setting:
    """One that a trace holds too."""
    return _Setting(*SETTINGS[name], choices)


def _flushes_denormals() -> bool:
    """torch cannot be asked, but the processor's flag applies to Python's floats too."""
    return sys.float_info.min / 2 == 0


_SETTINGS = {
    "grad": _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    "threads": _Setting(torch.get_num_threads, torch.set_num_threads, range(1, _MOST_THREADS + 1)),
    "default_dtype": _recorded("default_dtype", _DEFAULT_DTYPES),
    "deterministic": _Setting(torch.are_deterministic_algorithms_enabled, set_deterministic),
    "flush_denormal": _Setting(_flushes_denormals, torch.set_flush_denormal),
    "onednn": _recorded("onednn"),
    "onednn_matmul": _recorded("onednn_matmul", _PRECISIONS),
    "onednn_conv": _recorded("onednn_conv", _PRECISIONS),
    "onednn_rnn": _recorded("onednn_rnn", _PRECISIONS),
    "cudnn": _recorded("cudnn"),
    "cudnn_benchmark": _recorded("cudnn_benchmark"),
    "cudnn_deterministic": _recorded("cudnn_deterministic"),
    "cuda_matmul": _recorded("matmul_precision", _PRECISIONS),
    "cuda_conv": _recorded("convolution_precision", _PRECISIONS),
    "cuda_rnn": _recorded("rnn_precision", _PRECISIONS),
    "cuda_fp16_reduction": _recorded("fp16_reduction"),
    "cuda_bf16_reduction": _recorded("bf16_reduction"),
    "cuda_fp16_accumulation": _recorded("fp16_accumulation"),
}
_KINDS_OF_PRODUCT = {"conv": "conv", "rnn": "rnn", "mm": "matmul", "attention": "matmul"}


def current_settings() -> dict[str, Any]:
    return {name: setting.get() for name, setting in _SETTINGS.items()}


def apply_settings(settings: dict[str, Any]) -> None:
    """Those that this release does not know are passed over."""
    for name, setting in _SETTINGS.items():
        if name in settings and (value := settings[name]) != (present := setting.get()):
            if type(value) is not type(present) or value not in setting.choices:
                raise Malformed(f"the setting '{name}' has an impossible value")
            setting.set(value)


def shortens_float32(op: str, device: str, settings: dict[str, Any]) -> bool:
    """Whether the settings let an op multiply float32 as TensorFloat-32 or bfloat16."""
    library = "onednn" if device == "cpu" else device
    kinds = (kind for word, kind in _KINDS_OF_PRODUCT.items() if word in op)
    return any(settings.get(f"{library}_{kind}") in ("tf32", "bf16") for kind in kinds)


def describe_machine(device: torch.device) -> dict[str, str]:
    facts = {
        "torch": str(torch.__version__),
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
    }
    return facts | {name: os.environ[name] for name in _VARIABLES if name in os.environ}
