"""Knows the losses whose memory a pipeline schedule has freed before their backward pass.

Megatron's schedules point a stage's output at one uninitialised element, since backward needs only
its graph. On the last stage that output is the loss.
"""

import torch

from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.tensors.named import NamedTensor

# By the tensor that was freed: the value that it had, or nothing if that is not known.
freed_losses: IdentityMap[torch.Tensor, list[torch.Tensor]] = IdentityMap()


def losses_in(roots: list[NamedTensor]) -> list[NamedTensor]:
    """Return the roots of a backward pass, each freed one with the value that it had."""
    losses = []
    for named in roots:
        kept = freed_losses.get(named.tensor)
        if kept is None:
            losses.append(named)
        else:
            losses += [named._replace(tensor=value) for value in kept]
    return losses
