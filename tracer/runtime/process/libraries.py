"""The versions of the GPU's libraries that decide which bits come out."""

import contextlib
import ctypes
import os
import re
import sys
from pathlib import Path

import torch

# Packages that bring kernels of their own. Frameworks import them only when a model needs them.
_KERNEL_PACKAGES = (
    "bitsandbytes",
    "flash_attn",
    "flash_attn_3",
    "megatron.core",
    "torchao",
    "transformer_engine",
    "triton",
    "xformers",
)
_DRIVER_FILE = re.compile(r"libcuda\.so\.([0-9]+(?:\.[0-9]+)+)")


def kernel_package_versions() -> dict[str, str]:
    """Return the versions of the packages with kernels that the program has imported so far."""
    versions = {}
    for name in _KERNEL_PACKAGES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    return versions


def cuda_versions() -> dict[str, str]:
    """Return the versions of NVIDIA's libraries. CUDA must be initialised.

    Each loaded library is asked itself, since LD_LIBRARY_PATH or LD_PRELOAD may have brought in
    another than torch was built with. None of these calls touches a device.
    """
    # A MIG slice or an MPS share has fewer, and kernels split their sums by this number.
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return {"multiprocessors": str(properties.multi_processor_count), **loaded_library_versions()}


def loaded_library_versions() -> dict[str, str]:
    """Return the versions of the driver, cuBLAS, cuDNN and NCCL, as far as they are loaded."""
    versions = {}
    for path in _loaded_files():
        name = os.path.basename(path)
        with contextlib.suppress(OSError, AttributeError):  # deleted since, or another library
            if match := _DRIVER_FILE.fullmatch(name):
                versions["NVIDIA driver"] = match[1]
            elif name.startswith("libcublasLt.so"):
                versions["cuBLAS"] = _dotted(_loaded(path).cublasLtGetVersion())
            # Not libcudnn itself: it would load this part, and abort the process if that fails.
            elif name.startswith("libcudnn_graph.so"):
                versions["cuDNN"] = _dotted(_loaded(path).cudnnGetVersion())
            elif name.startswith("libnccl.so"):
                number = ctypes.c_int()
                _loaded(path).ncclGetVersion(ctypes.byref(number))
                versions["NCCL"] = _dotted(number.value)
    return versions


def _loaded_files() -> list[str]:
    try:
        mappings = Path("/proc/self/maps").read_bytes()
    except OSError:
        return []
    return sorted(map(os.fsdecode, set(re.findall(rb" (/.*\.so.*)", mappings))))


def _loaded(path: str) -> ctypes.CDLL:
    return ctypes.CDLL(path, os.RTLD_NOLOAD)


def _dotted(number: int) -> str:
    """Turn 22809 into 2.28.9."""
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"
