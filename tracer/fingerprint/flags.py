"""Tells how far a device's stream has got, through flags that it sets in pinned memory.

Unlike an event, a flag is read without calling the runtime. So any thread may read it, also while
another captures a graph or is stuck inside the driver.
"""

import functools
import threading
from collections.abc import Callable, Hashable

import torch

from ranktrace._tracer.fingerprint import accelerator
from ranktrace._tracer.torch_private.tensors import operators_unobserved

SLOTS = 8192


class StreamFlags:
    """A ring buffer of flags. A slot is used again once the device has set it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = 0
        # What inference mode makes cannot be written outside it.
        with torch.inference_mode(False), operators_unobserved():
            ones = torch.ones(SLOTS, dtype=torch.int32, device="cpu")
            self._ring = accelerator.pinned_like(ones).copy_(ones)
            self._words = self._ring.numpy()
        accelerator.never_free(self._ring)

    def queue(self, device: torch.device) -> Callable[[], bool] | None:
        """Queue the setting of a flag on the current stream.

        Return a function that says whether the stream has got there, or None if the ring is full.
        """
        with self._lock:
            number, slot = self._count, self._count % SLOTS
            if not self._words[slot]:
                return None
            self._count += 1
            self._words[slot] = 0
        try:
            with operators_unobserved():
                one = _one(device, accelerator.current_stream(device))
                accelerator.download_into(self._ring[slot], one)
        except BaseException:
            self._words[slot] = 1
            raise
        return lambda: bool(self._words[slot]) or self._count > number + SLOTS


@functools.lru_cache(maxsize=128)
def _one(device: torch.device, _stream: Hashable) -> torch.Tensor:
    """Return a 1 on the device. Each stream has its own, so that none waits for another."""
    return torch.ones((), dtype=torch.int32, device=device)
