"""All that the recorder asks of an accelerator's runtime. Nothing here makes the host wait."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Hashable

import torch

# A tensor with gaps or in another order is packed on the device, so much of it at a time.
_MOST_PACKED_BYTES = 16 << 20
_OLDEST_GPU = (8, 0)  # that Triton supports


@functools.cache
def is_supported(device_type: str) -> bool:
    """Lazy devices such as XLA are not torch's accelerator, and MPS has no float64."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and device_type == accelerator.type != "mps"


def suits_triton(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= _OLDEST_GPU


def is_capturing(device: torch.device) -> bool:
    """Whether work given to the device now would become part of a graph."""
    if (ask := _capture_query(device.type)) is None:
        return False
    with selected(device):
        return ask()


def selected(device: torch.device) -> contextlib.AbstractContextManager[None]:
    if device.index is None or device.index == torch.accelerator.current_device_index():
        return contextlib.nullcontext()
    return torch.accelerator.device_index(device.index)


def current_stream(device: torch.device) -> Hashable:
    return torch.accelerator.current_stream(device.index)


def pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    """From torch's cache, which hands a block out again only after the copies that use it."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


def start_upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from pageable memory would wait for the stream."""
    return pinned_like(tensor).copy_(tensor).to(device, non_blocking=True)


def start_download(tensor: torch.Tensor) -> torch.Tensor:
    """A host tensor that will equal `tensor` once the current stream gets this far."""
    download_into(pinned := pinned_like(tensor), tensor)
    return pinned


def download_into(pinned: torch.Tensor, tensor: torch.Tensor) -> None:
    # torch would apply these bits on the host, before the bytes have arrived.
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
    """Whether the device has got to the event, and so has sent `downloads`."""
    if is_capturing(device):  # even asking would spoil the capture
        return False
    try:
        return event.query()
    except RuntimeError:
        never_free(downloads)
        raise


def never_free(pinned: object) -> None:
    """Freeing pinned memory calls the runtime, and aborts if that has failed or was forked."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pinned))


@functools.cache
def _capture_query(device_type: str) -> Callable[[], bool] | None:
    return getattr(torch.get_device_module(device_type), "is_current_stream_capturing", None)
