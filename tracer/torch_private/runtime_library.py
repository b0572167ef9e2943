"""Functions of the CUDA or HIP runtime that torch has loaded, but does not offer in Python."""

import ctypes
import functools
from collections.abc import Callable

import torch

_EXCHANGE_CAPTURE_MODE = (
    "cudaThreadExchangeStreamCaptureMode",
    "hipThreadExchangeStreamCaptureMode",
)


@functools.cache
def capture_mode_exchanger() -> Callable[..., int] | None:
    """Return the runtime's function that swaps a thread's capture mode, if torch has a runtime."""
    # A search in torch's extension module goes on through the libraries that it was linked with.
    extension = ctypes.PyDLL(torch._C.__file__)
    for name in _EXCHANGE_CAPTURE_MODE:
        function: Callable[..., int] | None = getattr(extension, name, None)
        if function is not None:
            return function
    return None
