"""The recorder's calls to an accelerator's runtime: streams, allocations and copies.

Nothing here makes the host wait for the device. Any call that allocates, copies or asks belongs
inside `working_on`, so that it cannot spoil a graph capture on another thread.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from ranktrace._tracer.launch.background import in_background
from ranktrace._tracer.torch_private.runtime_library import capture_mode_exchanger
from ranktrace._tracer.torch_private.tensors import operators_unobserved

# A non-contiguous tensor is packed on the device before it is copied, at most this much at a time.
_MOST_PACKED_BYTES = 16 << 20
_OLDEST_GPU = (8, 0)  # the lowest compute capability that Triton supports
RELAXED_CAPTURE_MODE = 2  # cudaStreamCaptureModeRelaxed

# The devices that `has_failed` has found dead. What they had not sent by then never arrives.
failed_devices: set[torch.device] = set()

Result = TypeVar("Result")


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
    """Return whether work that this thread gave to the device now would become part of a graph."""
    query = _capture_query(device.type)
    if query is None:
        return False
    try:
        with selected(device):
            return query()
    except RuntimeError:  # the device has failed, which is for the program's own call to report
        return False


def has_failed(device: torch.device) -> bool:
    """Ask whether the device has an error that it cannot recover from, as after an assert."""
    if device not in failed_devices and not is_capturing(device):
        try:
            with working_on(device):
                current_stream(device).query()
        except RuntimeError:
            failed_devices.add(device)
    return device in failed_devices


@contextlib.contextmanager
def ignoring_failure_of(device: torch.device) -> Iterator[None]:
    """Leave the block quietly if it raises because the device has failed.

    The error is the program's, and its next call to the device raises it again.
    """
    try:
        yield
    except RuntimeError:
        if not has_failed(device):
            raise


def selected(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `device` is the current one."""
    if device.index is None or device.index == torch.accelerator.current_device_index():
        return contextlib.nullcontext()
    return torch.accelerator.device_index(device.index)


@contextlib.contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Run operators on a device, unseen by the program and harmless to another thread's capture.

    While one thread captures a graph, an allocation or a query on any other spoils the capture,
    unless that other thread is in the relaxed mode.
    """
    with selected(device), operators_unobserved():
        previous_mode = exchange_capture_mode(RELAXED_CAPTURE_MODE)
        try:
            yield
        finally:
            exchange_capture_mode(previous_mode)


def exchange_capture_mode(mode: int) -> int:
    """Set how strictly this thread heeds graph captures, and return the previous setting."""
    exchange = capture_mode_exchanger()
    value = ctypes.c_int(mode)
    if exchange is not None:
        exchange(ctypes.byref(value))
    return value.value


def current_stream(device: torch.device) -> torch.Stream:
    return torch.accelerator.current_stream(device.index)


def set_stream(stream: torch.Stream) -> None:
    torch.accelerator.set_stream(stream)


def outside_memory_pools(device: torch.device, allocate: Callable[[], Result]) -> Result:
    """Make device tensors that outlast the call, for use on the current stream.

    A CUDA graph's warm-up and `use_mem_pool` send all of a thread's allocations to their own pool,
    where nothing of ours may stay. So `allocate` runs on another thread.
    """
    stream = current_stream(device)

    def allocate_on_stream() -> Result:
        set_stream(stream)
        with working_on(device):
            return allocate()

    return in_background(allocate_on_stream).result()


def allocate_pinned(size: int) -> torch.Tensor:
    """Return `size` bytes of pinned host memory that are never freed.

    Freeing it would record an event. That aborts the process after a device-side assert or a fork,
    and on a capturing stream it makes an event that can never be asked about.
    """
    with torch.inference_mode(False):  # what that mode makes cannot be written outside it
        memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
    return memory


def upload_into(tensor: torch.Tensor, pinned: torch.Tensor) -> None:
    """Queue a copy of pinned host memory into a device tensor."""
    tensor.copy_(pinned, non_blocking=True)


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


@functools.cache
def _capture_query(device_type: str) -> Callable[[], bool] | None:
    return getattr(torch.get_device_module(device_type), "is_current_stream_capturing", None)
