"""All that fingerprints ask of an accelerator's runtime."""

import functools

import torch


@functools.cache
def is_supported(device_type: str) -> bool:
    """Lazy devices such as XLA are not torch's accelerator, and MPS has no float64."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and device_type == accelerator.type != "mps"


def is_capturing(device: torch.device) -> bool:
    """Whether work given to the device now would become part of a graph."""
    module = torch.get_device_module(device)
    if not hasattr(module, "is_current_stream_capturing"):
        return False
    with torch.accelerator.device_index(device.index):
        return bool(module.is_current_stream_capturing())


def start_download(tensor: torch.Tensor) -> torch.Tensor:
    """A host tensor that will equal `tensor` once the current stream gets this far."""
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor, non_blocking=True)


def record_event(device: torch.device) -> torch.Event:
    return torch.accelerator.current_stream(device).record_event()
