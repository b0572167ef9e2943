"""Reads and sets torch's global settings that decide which bits come out.

The probe `settings` records them, and replays and capsules put them back.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ranktrace._tracer.fingerprint.dtypes import dtype_name

_backends: Any = torch.backends
_cuda = _backends.cuda
_cudnn = _backends.cudnn
_onednn = _backends.mkldnn
_WORKSPACE_VARIABLE = "CUBLAS_WORKSPACE_CONFIG"


class NumericSetting(NamedTuple):
    """How one setting is read and set. Its values are JSON."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def _attribute(owner: Any, name: str) -> NumericSetting:
    return NumericSetting(
        functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)
    )


def _precision(owner: Any) -> NumericSetting:
    """Use `fp32_precision`, since reading `allow_tf32` raises in a program that has set it."""
    return _attribute(owner, "fp32_precision")


def _split_k(dtype: str) -> NumericSetting:
    """This setting is read by itself, but set as the second half of a pair."""
    name = f"allow_{dtype}_reduced_precision_reduction"
    return NumericSetting(
        functools.partial(getattr, _cuda.matmul, f"{name}_split_k"),
        lambda allowed: setattr(_cuda.matmul, name, (getattr(_cuda.matmul, name), allowed)),
    )


def _library(preferred: Callable[..., Any]) -> NumericSetting:
    return NumericSetting(lambda: preferred().name.lower(), preferred)


def _set_deterministic(wanted: bool) -> None:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(wanted, warn_only=warn_only)


def _set_workspace(value: str) -> None:
    if value:
        os.environ[_WORKSPACE_VARIABLE] = value
    else:
        os.environ.pop(_WORKSPACE_VARIABLE, None)


# Settings are restored in this order, so one that others inherit from, or that resets another,
# comes first.
COMMON_SETTINGS = {
    "deterministic": NumericSetting(torch.are_deterministic_algorithms_enabled, _set_deterministic),
    "default_dtype": NumericSetting(
        lambda: dtype_name(torch.get_default_dtype()),
        lambda name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "fp32_precision": _precision(_backends),
    "onednn": _attribute(_onednn, "enabled"),
    "onednn_matmul": _precision(_onednn.matmul),
    "onednn_conv": _precision(_onednn.conv),
    "onednn_rnn": _precision(_onednn.rnn),
    "flash_attention": NumericSetting(_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    "math_attention": NumericSetting(_cuda.math_sdp_enabled, _cuda.enable_math_sdp),
    "math_attention_reduction": NumericSetting(
        _cuda.fp16_bf16_reduction_math_sdp_allowed, _cuda.allow_fp16_bf16_reduction_math_sdp
    ),
}
GPU_SETTINGS = {
    "cudnn": _attribute(_cudnn, "enabled"),
    "cudnn_deterministic": _attribute(_cudnn, "deterministic"),
    "cudnn_benchmark": _attribute(_cudnn, "benchmark"),
    "cudnn_precision": _precision(_cudnn),
    "matmul_precision": _precision(_cuda.matmul),
    "convolution_precision": _precision(_cudnn.conv),
    "rnn_precision": _precision(_cudnn.rnn),
    "fp16_reduction": _attribute(_cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    "bf16_reduction": _attribute(_cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    "fp16_split_k": _split_k("fp16"),
    "bf16_split_k": _split_k("bf16"),
    "fp16_accumulation": _attribute(_cuda.matmul, "allow_fp16_accumulation"),
    "efficient_attention": NumericSetting(
        _cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp
    ),
    "cudnn_attention": NumericSetting(_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
    "blas_library": _library(_cuda.preferred_blas_library),
    "linalg_library": _library(_cuda.preferred_linalg_library),
    "cublas_workspace": NumericSetting(
        lambda: os.environ.get(_WORKSPACE_VARIABLE, ""), _set_workspace
    ),
}
SETTINGS = COMMON_SETTINGS | GPU_SETTINGS


def read(settings: Mapping[str, NumericSetting]) -> dict[str, Any]:
    """Return the current value of each of these settings."""
    return {name: setting.get() for name, setting in settings.items()}


def restore(recorded: Mapping[str, Any]) -> None:
    """Put recorded values back. What is unchanged, or what this torch refuses, is skipped."""
    current = read(SETTINGS)
    wanted = {name: recorded.get(name, value) for name, value in current.items()}
    changed = {name for name in wanted if wanted[name] != current[name]}
    if not changed:
        return
    # torch's older switches hold state of their own, and reading them raises unless it agrees.
    if changed & {"matmul_precision", "onednn_matmul"}:
        torch.set_float32_matmul_precision(_float32_matmul_precision(wanted))
    if changed & {"convolution_precision", "rnn_precision"}:
        _cudnn.allow_tf32 = wanted["convolution_precision"] == "tf32"
    for name, setting in SETTINGS.items():
        if setting.get() != wanted[name]:
            with contextlib.suppress(RuntimeError):
                setting.set(wanted[name])


def turn_on_determinism() -> None:
    """Make torch choose deterministic algorithms, for `trace record --deterministic`."""
    os.environ.setdefault(_WORKSPACE_VARIABLE, ":4096:8")
    torch.use_deterministic_algorithms(True)
    _cudnn.deterministic = True
    _cudnn.benchmark = False


def _float32_matmul_precision(settings: Mapping[str, Any]) -> str:
    if settings["matmul_precision"] != "tf32":
        return "highest"
    return "medium" if settings["onednn_matmul"] == "bf16" else "high"
