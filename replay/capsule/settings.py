"""What decides which bits an op returns, besides its arguments."""

import functools
import os
import platform
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .torch_private import set_deterministic
from .typed import Malformed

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


def _attribute(owner: Any, name: str, choices: Any = (False, True)) -> _Setting:
    return _Setting(lambda: getattr(owner, name), functools.partial(setattr, owner, name), choices)


def _precision(owner: Any) -> _Setting:
    return _attribute(owner, "fp32_precision", _PRECISIONS)


def _flushes_denormals() -> bool:
    """torch cannot be asked, but the processor's flag applies to Python's floats too."""
    return sys.float_info.min / 2 == 0


_backends: Any = torch.backends
_matmul, _cudnn, _onednn = _backends.cuda.matmul, _backends.cudnn, _backends.mkldnn
_SETTINGS = {
    "grad": _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    "threads": _Setting(torch.get_num_threads, torch.set_num_threads, range(1, _MOST_THREADS + 1)),
    "default_dtype": _Setting(
        lambda: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda name: torch.set_default_dtype(getattr(torch, name)),
        _DEFAULT_DTYPES,
    ),
    "deterministic": _Setting(torch.are_deterministic_algorithms_enabled, set_deterministic),
    "flush_denormal": _Setting(_flushes_denormals, torch.set_flush_denormal),
    "onednn": _attribute(_onednn, "enabled"),
    "onednn_matmul": _precision(_onednn.matmul),
    "onednn_conv": _precision(_onednn.conv),
    "onednn_rnn": _precision(_onednn.rnn),
    "cudnn": _attribute(_cudnn, "enabled"),
    "cudnn_benchmark": _attribute(_cudnn, "benchmark"),
    "cudnn_deterministic": _attribute(_cudnn, "deterministic"),
    "cuda_matmul": _precision(_matmul),
    "cuda_conv": _precision(_cudnn.conv),
    "cuda_rnn": _precision(_cudnn.rnn),
    "cuda_fp16_reduction": _attribute(_matmul, "allow_fp16_reduced_precision_reduction"),
    "cuda_bf16_reduction": _attribute(_matmul, "allow_bf16_reduced_precision_reduction"),
    "cuda_fp16_accumulation": _attribute(_matmul, "allow_fp16_accumulation"),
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
