"""A GPU, and a CPU that stands in for one, with what tests ask of either."""

import contextlib

import torch

from ranktrace._tracer.fingerprint import accelerator, tensors
from ranktrace._tracer.fingerprint.fused import choice
from ranktrace._tracer.torch_private import tensors as torch_private


class Gpu:
    device, backend = torch.device("cuda", 0), "nccl"

    def finish(self):
        torch.cuda.synchronize()

    def keep_busy(self):
        """For a second or two."""
        torch.cuda._sleep(3_000_000_000)

    def side_stream(self):
        return torch.cuda.stream(torch.cuda.Stream())

    @contextlib.contextmanager
    def never_waited_for(self):
        """torch's debug mode misses a wait for an event or inside the driver. A busy GPU won't."""
        self.keep_busy()
        woken = torch.cuda.current_stream().record_event()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not woken.query(), "the host waited for the GPU"

    def captured(self, work):
        """Returns what does the work again."""
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        return graph.replay

    def extra_memory(self, work):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before


class StandIn:
    """Makes CPU tensors take a device's path. While it is busy, downloads hold rubbish."""

    device, backend = torch.device("cpu"), "gloo"

    def __init__(self, patch=setattr, *, has_triton=False):
        self.capturing = self.is_busy = False
        self.waits = 0
        self._downloads = []

        self._unobserved = torch_private.operators_unobserved
        self._download_into = accelerator.download_into
        patch(torch.Tensor, "is_cpu", property(lambda _: False))
        patch(tensors, "is_on_host", lambda _: False)
        patch(choice, "_choices", {})
        patch(accelerator, "is_supported", lambda _: True)
        patch(accelerator, "suits_triton", lambda _: has_triton)
        patch(accelerator, "is_capturing", lambda _: self.capturing)
        patch(accelerator, "current_stream", lambda _: 0)
        patch(accelerator, "record_event", lambda _: self)
        patch(accelerator, "pinned_like", lambda like: torch.ones(like.shape, dtype=like.dtype))
        patch(accelerator, "download_into", self._download)

    def _download(self, pinned, tensor):
        assert not self.capturing
        self._downloads.append((pinned, tensor.clone(memory_format=torch.contiguous_format)))
        if not self.is_busy:
            self.finish()

    def query(self):
        assert not self.capturing
        return not self._downloads

    def synchronize(self):
        self.waits += bool(self._downloads)
        self.finish()

    def finish(self, count=None):
        """All downloads, or so many of them."""
        self.is_busy &= count is not None
        due, self._downloads[:count] = self._downloads[:count], []
        with self._unobserved():  # a real device finishes without running an operator
            for target, source in due:
                self._download_into(target.data, source)

    def keep_busy(self):
        self.is_busy = True

    def side_stream(self):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def never_waited_for(self):
        self.keep_busy()
        waits = self.waits
        yield
        assert self.waits == waits

    def captured(self, work):
        self.capturing = True
        try:
            work()
        finally:
            self.capturing = False
        return work

    def extra_memory(self, work):
        """At most: the largest allocation stands for the peak."""
        with torch.profiler.profile(profile_memory=True) as profile:
            work()
        return max((event.self_cpu_memory_usage for event in profile.events()), default=0)
