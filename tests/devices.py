"""A GPU, and a CPU that stands in for one, with what tests ask of either.

`Gpu` and `StandIn` have the same methods, and a stand-in has a few more. On its own it makes CPU
tensors take a device's path through the recorder. `become_awkward` adds the rest of what a real
device does, and tests/stand_in/ has each part for a test that wants only one.
"""

import contextlib

import torch

from ranktrace._tracer.fingerprint import accelerator, downloads, ring, tensors
from ranktrace._tracer.fingerprint.fused import choice
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved
from tests.stand_in import kernel, weights_kernel
from tests.stand_in.backward_thread import run_backward_on_a_thread
from tests.stand_in.nccl import disguise_gloo_as_nccl
from tests.stand_in.runtime import Runtime

_LAG_SECONDS = 0.005  # longer than a probe takes, so that results arrive several events later
# The dtypes and shapes of the states of torch's and NumPy's generators.
_GENERATOR_STATES = ((torch.uint8, torch.get_rng_state().shape), (torch.uint32, (624,)))


def is_generator_state(tensor):
    """These lie on the host in any job, and can still be copied after its device has failed."""
    with MetadataUnobserved():
        return not tensor.is_nested and (tensor.dtype, tensor.shape) in _GENERATOR_STATES


class Gpu:
    device, backend = torch.device("cuda", 0), "nccl"

    def become_awkward(self):
        """It is that by nature."""

    def finish(self):
        torch.cuda.synchronize()

    def keep_busy(self):
        """The current stream, for a second or two."""
        torch.cuda._sleep(3_000_000_000)

    def fail(self):
        """Queue a device-side assert, after which the process can no longer use the device."""
        torch._assert_async(torch.zeros((), dtype=torch.bool, device=self.device))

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
        """Returns what does the work again. Raises if any thread has spoiled the capture."""
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        return graph.replay

    def extra_memory(self, work):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before

    def left_in_pool(self, work):
        """The bytes that stay allocated in a memory pool to which this thread's allocations go."""
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            work()
        return sum(segment["allocated_size"] for segment in pool.snapshot())


class StandIn:
    """Makes CPU tensors take a device's path. What a stream has not yet sent holds rubbish.

    The C kernel plays Triton's. With `has_triton` that runs itself, which needs TRITON_INTERPRET=1.
    With `has_kernel=False` the device is one that Triton does not support.
    """

    device, backend = torch.device("cpu"), "gloo"

    def __init__(self, patch=setattr, *, has_triton=False, has_kernel=True):
        self._patch = patch
        self.runtime = Runtime(patch)
        patch(torch.Tensor, "is_cpu", property(is_generator_state))
        patch(tensors, "is_on_host", lambda _: False)
        patch(accelerator, "is_supported", lambda _: True)
        patch(accelerator, "suits_triton", lambda _: has_kernel)
        patch(accelerator, "failed_devices", set())
        patch(choice, "_choices", {})
        patch(ring, "the_ring", ring.Ring())
        patch(ring, "_ones", {})
        patch(downloads, "_pool", downloads._BlockPool())
        if has_triton:
            kernel.queue_the_interpreters_stores(patch, self.runtime)
        elif has_kernel:
            kernel.let_c_play_triton(patch, self.runtime)
        weights_kernel.play(patch, self.runtime, has_triton=has_triton)

    def become_awkward(self):
        """Backward runs on its own thread, gloo behaves as NCCL does, and every result is late."""
        run_backward_on_a_thread(self._patch, self.runtime)
        disguise_gloo_as_nccl(self._patch)
        self.runtime.lag_by(_LAG_SECONDS)

    @property
    def capturing(self):
        """Whether the current stream is capturing a graph."""
        return self.runtime.stream.is_capturing

    @capturing.setter
    def capturing(self, is_capturing):
        self.runtime.stream.is_capturing = is_capturing

    @property
    def waits(self):
        """How often the recorder has waited for a stream."""
        return self.runtime.waits

    def finish(self, count=None):
        """All that the streams have queued, or only so many copies and launches."""
        self.runtime.finish(count)

    def keep_busy(self):
        """The current stream, until `finish`."""
        self.runtime.stream.is_busy = True

    def fail(self):
        """Queue a device-side assert. Once the stream is there, every call to the device raises."""
        self.runtime.queue_assert()

    def side_stream(self):
        return self.runtime.on_new_stream()

    @contextlib.contextmanager
    def never_waited_for(self):
        self.keep_busy()
        waits = self.waits
        yield
        assert self.waits == waits

    def captured(self, work):
        with self.runtime.capture():
            work()
        return work

    def extra_memory(self, work):
        """At most: the largest allocation stands for the peak."""
        with torch.profiler.profile(profile_memory=True) as profile:
            work()
        return max((event.self_cpu_memory_usage for event in profile.events()), default=0)

    def left_in_pool(self, work):
        """The profiler sees the allocations of this thread alone, as a memory pool does."""
        with torch.profiler.profile(profile_memory=True) as profile:
            work()
        events = profile.profiler.kineto_results.events()
        return sum(event.nbytes() for event in events if event.name() == "[memory]")
