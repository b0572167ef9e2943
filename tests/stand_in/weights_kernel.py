"""The launches of the kernel that keeps the weights before a NaN, on a stand-in."""

import ctypes

import numpy as np
import torch

from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.runtime.black_box.device_copy import DeviceCopy


def play(patch, runtime, *, has_triton):
    """The copy is made at once. That it is complete arrives in the stream's order."""
    launch = DeviceCopy._launch if has_triton else _do_as_the_kernel

    def launch_on_copies(self, ring, start, row_count, table):
        ring_then = torch.from_numpy(runtime.once_queue_is_done(ring))
        table_then = runtime.once_queue_is_done(table)
        launch(self, ring_then, start, row_count, torch.from_numpy(table_then))
        stores = [(table.data_ptr(), table_then[0].tobytes())] if table_then[0] else []
        runtime.queue_stores(stores)

    patch(DeviceCopy, "_launch", launch_on_copies)


def _do_as_the_kernel(_copy, ring, start, row_count, table):
    rows = np.frombuffer(ring.numpy(), FINGERPRINT, row_count, start)
    words = table.numpy()
    if rows["nonfinite"].any() and not words[0]:
        for source, target, length in words[2 : 2 + 3 * words[1]].reshape(-1, 3).tolist():
            ctypes.memmove(target, source, 8 * length)
        words[0] = 1
