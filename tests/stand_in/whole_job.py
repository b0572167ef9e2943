"""Importing this puts a whole program on an awkward stand-in, but for what stays on the host."""

import sys

import torch

from tests.devices import StandIn, is_generator_state

# These parts of the recorder look at a dataset, a sampler's indices, and an optimizer's counters
# and learning rates. A real job has those on the host.
_READERS_OF_HOST_TENSORS = (
    "ranktrace._tracer.probes.checkpoints",
    "ranktrace._tracer.probes.data",
    "ranktrace._tracer.runtime.samples.stored_data",
    "ranktrace._tracer.runtime.steps.optimizer_step",
)


def _is_cpu(tensor):
    asker = sys._getframe(1).f_globals.get("__name__", "")
    if asker in _READERS_OF_HOST_TENSORS or not asker.startswith("ranktrace."):
        return True
    return is_generator_state(tensor)


StandIn().become_awkward()
torch.Tensor.is_cpu = property(_is_cpu)
