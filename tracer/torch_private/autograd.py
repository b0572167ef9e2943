"""Private torch APIs for the autograd engine's state and the nodes of its graphs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo

_C: Any = torch._C
_REDUCTIONS = {0: "none", 1: "mean", 2: "sum"}  # the values of `at::Reduction`


class PatchableEngine(_C._ImperativeEngine):  # type: ignore[misc]
    """Stands for autograd's engine, whose own `run_backward` cannot be replaced.

    It is a subclass because Dynamo knows the engine by its class. All instances drive one engine.
    """

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        """Run a backward pass. `engine_arguments` has the parameters."""
        return self.inner.run_backward(*args, **kwargs)


hide_from_dynamo(PatchableEngine.run_backward, callees_too=False)


@functools.cache
def patchable_engine() -> PatchableEngine:
    """Return the object whose `run_backward` runs every backward pass from now on.

    `torch.autograd.backward` and `torch.autograd.grad` call it, and so does Megatron directly.
    """
    variable: Any = torch.autograd.Variable
    engine = variable._execution_engine = PatchableEngine(variable._execution_engine)
    return engine


class EngineArguments(NamedTuple):
    """What a call of `run_backward` asks for."""

    roots: Any
    seeds: Any  # the gradients of the roots
    create_graph: bool
    inputs: Any  # empty for all leaves
    writes_grad: bool  # otherwise the gradients are returned, as by `torch.autograd.grad`


def engine_arguments(
    tensors: Any = (),
    grad_tensors: Any = (),
    keep_graph: bool = False,
    create_graph: bool = False,
    inputs: Any = (),
    allow_unreachable: bool = False,
    accumulate_grad: bool = False,
    *_others: Any,
    **_other_keywords: Any,
) -> EngineArguments:
    """Name the arguments of `run_backward`. Whether they are valid is for the engine to say."""
    return EngineArguments(tensors, grad_tensors, create_graph, inputs, accumulate_grad)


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


def has_freed_data(tensor: torch.Tensor) -> bool:
    """Return whether a result's `.data` was replaced by a placeholder of another shape.

    A pipeline does that to save memory, and must then bypass the checks of `backward()`.
    """
    node: Any = tensor.grad_fn
    if node is None or tensor.is_nested:
        return False
    return tuple(node._input_metadata[tensor.output_nr].shape) != tuple(tensor.shape)


def node_reduction(node: Any) -> str | None:
    """Return the `reduction` of a loss function's node, or None for any other node."""
    if not hasattr(type(node), "_saved_reduction"):
        return None
    return _REDUCTIONS.get(node._saved_reduction)
