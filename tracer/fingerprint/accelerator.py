"""The recorder's calls to an accelerator's runtime: streams, events and pinned copies.

Nothing here makes the host wait for the device.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Hashable

import torch

# A non-contiguous tensor is packed on the device before it is copied, at most this much at a time.
_MOST_PACKED_BYTES = 16 << 20
_OLDEST_GPU = (8, 0)  # the lowest compute capability that Triton supports


@functools.cache
def is_supported(device_type: str) -> bool:
    """Return whether tensors on this type of device can be fingerprinted.

    Lazy devices such as XLA are not torch's accelerator, and MPS has no float64.
    """
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and device_type == accelerator.type and device_type != "mps"


def suits_triton(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= _OLDEST_GPU


def is_capturing(device: torch.device) -> bool:
    """Return whether work given to the device now would become part of a CUDA graph."""
    query = _capture_query(device.type)
    if query is None:
        return False
    with selected(device):
        return query()


def selected(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `device` is the current one."""
    if device.index is None or device.index == torch.accelerator.current_device_index():
        return contextlib.nullcontext()
    return torch.accelerator.device_index(device.index)


def current_stream(device: torch.device) -> Hashable:
    return torch.accelerator.current_stream(device.index)


def pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    """Allocate from torch's pinned cache, which reuses a block only after its copies are done."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


def start_upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Queue a copy to the device through pinned memory, since a pageable copy would block."""
    return pinned_like(tensor).copy_(tensor).to(device, non_blocking=True)


def start_download(tensor: torch.Tensor) -> torch.Tensor:
    """Return a host tensor that will equal `tensor` once the current stream gets this far."""
    pinned = pinned_like(tensor)
    download_into(pinned, tensor)
    return pinned


def download_into(pinned: torch.Tensor, tensor: torch.Tensor) -> None:
    """Queue a copy of a device tensor into pinned host memory."""
    # torch would apply a lazy conjugation or negation on the host, before the bytes have arrived.
    is_lazy = tensor.is_conj() or tensor.is_neg()
    if (tensor.is_contiguous() and not is_lazy) or tensor.nbytes <= _MOST_PACKED_BYTES:
        pinned.copy_(tensor.resolve_conj().resolve_neg() if is_lazy else tensor, non_blocking=True)
    elif len(tensor) == 1:
        download_into(pinned[0], tensor[0])
    else:
        for halves in zip(pinned.chunk(2), tensor.chunk(2), strict=True):
            download_into(*halves)


def record_event(device: torch.device) -> torch.Event:
    return torch.accelerator.current_stream(device.index).record_event()


def has_passed(device: torch.device, event: torch.Event, downloads: object) -> bool:
    """Return whether the device has reached `event`, and so has finished the copies `downloads`."""
    if is_capturing(device):  # even asking would spoil the capture
        return False
    try:
        return event.query()
    except RuntimeError:
        never_free(downloads)
        raise


def never_free(pinned: object) -> None:
    """Leak pinned memory: freeing it calls the runtime, which aborts after a failure or a fork."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pinned))


@functools.cache
def _capture_query(device_type: str) -> Callable[[], bool] | None:
    return getattr(torch.get_device_module(device_type), "is_current_stream_capturing", None)
