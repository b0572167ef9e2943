"""Private torch APIs for the autograd engine's state and the nodes of its graphs."""

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C
_REDUCTIONS = {0: "none", 1: "mean", 2: "sum"}  # the values of `at::Reduction`


def inside_autograd_engine() -> bool:
    """Return whether this thread is running a backward pass."""
    return bool(_C._current_graph_task_id() != -1)


def hook_accumulation_first(parameter: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> None:
    """Register a post-accumulate hook ahead of the user's own, which may consume the gradient.

    A hook that is registered already is left as it is.
    """
    if hook in (parameter._post_accumulate_grad_hooks or {}).values():
        return
    ours = parameter.register_post_accumulate_grad_hook(hook).id
    hooks = parameter._post_accumulate_grad_hooks
    # Autograd follows insertion order, and does not see OrderedDict.move_to_end.
    others = [key for key in hooks if key != ours]
    for key in others:
        hooks[key] = hooks.pop(key)


def requires_grad_descriptor() -> Any:
    """Return the C descriptor that gets and sets `Tensor.requires_grad`."""
    return vars(_C.TensorBase)["requires_grad"]


def node_sequence_number(node: Any) -> int:
    """Return the number that a node got from the thread that created it."""
    return int(node._sequence_nr())


def last_sequence_number() -> int:
    """Return the sequence number of the node that this thread created last."""
    return int(_C._autograd._get_sequence_nr()) - 1


def current_backward_node() -> Any:
    """Return the node that the engine is running on this thread, or None."""
    return _C._current_autograd_node()


def node_output_shape(node: Any, output: int) -> list[int]:
    """Return the shape of one result of a node's forward op.

    The list is empty where torch does not say, as for nested tensors.
    """
    try:
        shape = list(getattr(node, "_input_metadata", ())[output].shape)
    except (IndexError, RuntimeError, TypeError):
        return []
    return shape if all(type(size) is int for size in shape) else []


def node_reduction(node: Any) -> str | None:
    """Return the `reduction` of a loss function's node, or None for any other node."""
    if not hasattr(type(node), "_saved_reduction"):
        return None
    return _REDUCTIONS.get(node._saved_reduction)
