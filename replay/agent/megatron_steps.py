"""Gets Megatron-Core through dry steps, in which none of its hooks runs.

Its DDP starts and awaits collectives from the hooks of forward and backward, and its pipeline
schedules send on the gradient that backward leaves in a stage's input.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from ranktrace._tracer.adapters import megatron_ddp, megatron_schedules

# Takes an owner, the name of its function, and a substitute that is given the original first.
Patcher = Callable[[Any, str, Callable[..., Any]], None]


def patch_megatron(
    patch: Patcher, is_dry: Callable[[], bool], is_graph_fake: Callable[[], bool]
) -> None:
    """Patch those parts of Megatron that the program has imported."""

    def start_gather(original: Any, /, *args: Any, **kwargs: Any) -> None:
        if not is_dry():  # a module that really runs gathers by its own hooks
            original(*args, **kwargs)

    def start_reduction(original: Any, /, *args: Any, **kwargs: Any) -> None:
        if not is_graph_fake():
            original(*args, **kwargs)

    def finish_reduction(original: Any, group: Any, /, *args: Any, **kwargs: Any) -> None:
        if is_graph_fake():
            group.param_gather_dispatched = False  # as the original does, for the next gather
        else:
            original(group, *args, **kwargs)

    def backward_step(original: Any, /, input_tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if is_graph_fake():
            for tensor in input_tensor if isinstance(input_tensor, list) else [input_tensor]:
                if tensor is not None:
                    tensor.grad = torch.zeros_like(tensor)
        return original(input_tensor, *args, **kwargs)

    if megatron_ddp.MODULE in sys.modules:
        group_class = megatron_ddp.bucket_group_class()
        patch(group_class, "start_param_sync", start_gather)
        patch(group_class, "start_grad_sync", start_reduction)
        patch(group_class, "finish_grad_sync", finish_reduction)
    if schedules := sys.modules.get(megatron_schedules.MODULE):
        patch(schedules, "backward_step", backward_step)
