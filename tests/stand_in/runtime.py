"""Plays the CUDA runtime beneath `accelerator`. Work is done at once, and its results come late."""

import _thread
import contextlib
import ctypes
import os
import threading
import time
from collections import deque
from typing import NamedTuple

import numpy as np
import torch

from ranktrace._tracer.fingerprint import accelerator, host
from ranktrace._tracer.torch_private.tensors import operators_unobserved

ASSERT_MESSAGE = "CUDA error: device-side assert triggered"
_GLOBAL_CAPTURE_MODE = 0
_RUBBISH = 0xA5
_ALIGNMENT = 512


class Stream:
    def __init__(self, runtime):
        self.is_busy = self.is_capturing = False
        self._runtime = runtime

    def query(self):
        self._runtime.make_unsafe_call("a query")
        return not self._runtime.has_work(self)

    def synchronize(self):
        self._runtime.make_unsafe_call("a wait")
        self._runtime.waits += self._runtime.has_work(self)
        self._runtime.finish()


class _Work(NamedTuple):
    stream: Stream
    due: float
    stores: list[tuple[int, bytes]] | None  # addresses and their new bytes; None for an assert


class Runtime:
    def __init__(self, patch):
        self.waits = 0
        self.calls = 0  # of any kind, so that a test can see that there were none
        self.pinned_bytes = 0
        self.has_failed = False
        self._streams = [Stream(self)]
        self._thread = threading.local()
        self._queue = deque()
        self._lock = threading.RLock()
        self._lag = 0
        self._spoilers = []
        self._pinned = []
        patch(accelerator, "current_stream", lambda _: self.stream)
        patch(accelerator, "set_stream", self.set_stream)
        patch(accelerator, "_capture_query", lambda _: self._is_capturing)
        patch(accelerator, "exchange_capture_mode", self._exchange_capture_mode)
        patch(accelerator, "allocate_pinned", self._allocate_pinned)
        patch(accelerator, "download_into", self._download)

    @property
    def stream(self):
        """The current stream, of which each thread has its own."""
        return getattr(self._thread, "stream", self._streams[0])

    def set_stream(self, stream):
        self._thread.stream = stream

    @contextlib.contextmanager
    def on_new_stream(self):
        previous = self.stream
        self._streams.append(Stream(self))
        self.set_stream(self._streams[-1])
        try:
            yield
        finally:
            self.set_stream(previous)

    @contextlib.contextmanager
    def capture(self):
        """As `torch.cuda.graph` does: on a new stream, and in the mode that binds all threads."""
        with self.on_new_stream():
            self.stream.is_capturing = True
            try:
                yield
            finally:
                self.stream.is_capturing = False
        spoilers, self._spoilers = self._spoilers, []
        if spoilers:
            raise RuntimeError(f"the capture was spoiled by {spoilers[0]}")

    def lag_by(self, seconds):
        """From now on a thread delivers each result, this long after it was queued."""

        def deliver():
            while True:
                time.sleep(seconds)
                self._deliver_what_is_due()

        self._lag = seconds
        _thread.start_new_thread(deliver, ())
        os.register_at_fork(after_in_child=self._stop_lagging)

    def queue_stores(self, stores):
        """Queue a copy or a launch that writes to pinned memory."""
        self._make_call()
        if self.stream.is_capturing:
            self._spoil("work of the recorder's, which would run in every replay")
        with self._lock:
            self._queue.append(_Work(self.stream, time.monotonic() + self._lag, stores))
        if not self._lag and not self.stream.is_busy:
            self._deliver_what_is_due()

    def once_queue_is_done(self, pinned):
        """Return a copy of pinned memory, as the next launch will find it."""
        with self._lock:
            memory = pinned.numpy().copy()
            for work in self._queue:
                for address, data in work.stores or ():
                    first = address - pinned.data_ptr()
                    if 0 <= first < memory.nbytes:
                        ctypes.memmove(memory.ctypes.data + first, data, len(data))
        return memory

    def queue_assert(self):
        self.queue_stores(None)

    def has_work(self, stream):
        with self._lock:
            return any(work.stream is stream for work in self._queue)

    def finish(self, count=None):
        with self._lock:
            if count is None:
                count = len(self._queue)
                for stream in self._streams:
                    stream.is_busy = False
            for _ in range(min(count, len(self._queue))):
                self._do(self._queue.popleft())
        if self.has_failed:
            raise RuntimeError(ASSERT_MESSAGE)

    def make_unsafe_call(self, what):
        """Make a call of the kind that CUDA forbids while any thread captures."""
        self._make_call()
        mode = getattr(self._thread, "mode", _GLOBAL_CAPTURE_MODE)
        is_forbidden = mode != accelerator.RELAXED_CAPTURE_MODE or self.stream.is_capturing
        if is_forbidden and any(stream.is_capturing for stream in self._streams):
            self._spoil(what)

    def _stop_lagging(self):
        self._lag, self._lock = 0, threading.RLock()

    def _make_call(self):
        self.calls += 1
        if self.has_failed:
            raise RuntimeError(ASSERT_MESSAGE)

    def _spoil(self, what):
        self._spoilers.append(what)
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def _deliver_what_is_due(self):
        with self._lock:
            now = time.monotonic()
            for _ in range(len(self._queue)):
                work = self._queue.popleft()
                if work.stream.is_busy or work.due > now:
                    self._queue.append(work)
                else:
                    self._do(work)

    def _do(self, work):
        if work.stores is None:
            self.has_failed = True
        if not self.has_failed:
            for address, data in work.stores:
                ctypes.memmove(address, data, len(data))

    def _is_capturing(self):
        self._make_call()
        return self.stream.is_capturing

    def _exchange_capture_mode(self, mode):
        previous = getattr(self._thread, "mode", _GLOBAL_CAPTURE_MODE)
        self._thread.mode = mode
        return previous

    def _allocate_pinned(self, size):
        """From NumPy, so that torch's profiler does not take it for the device's memory."""
        self.make_unsafe_call("an allocation of pinned memory")
        self.pinned_bytes += size
        memory = np.full(size + _ALIGNMENT, _RUBBISH, np.uint8)
        self._pinned.append(memory)
        first = -memory.ctypes.data % _ALIGNMENT
        with torch.inference_mode(False):
            return torch.from_numpy(memory[first : first + size])

    def _download(self, pinned, tensor):
        assert pinned.is_contiguous()
        assert (pinned.dtype, pinned.shape) == (tensor.dtype, tensor.shape)
        with operators_unobserved():
            data = host.raw_view(tensor.resolve_conj().resolve_neg()).tobytes()
            self.queue_stores([(pinned.data_ptr(), data)])
