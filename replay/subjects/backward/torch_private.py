"""The private torch APIs that only the tape uses, so that a torch release breaks only this file."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._functorch import eager_transforms
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd.function import _SingleLevelFunction
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from ranktrace._tracer.torch_private.dynamo import has_compiled, hide_from_dynamo

_C: Any = torch._C

# The function through which `torch.func.grad` and `grad_and_value` run, and its module.
TRANSFORMS_MODULE = eager_transforms
GRAD_TRANSFORM = "grad_and_value_impl"


@dataclass(frozen=True)
class OperatorSchema:
    """What the tape needs to know of an operator."""

    name: str  # without the underscore of an op that works in place
    namespace: str
    names: tuple[str, ...]  # of its arguments
    defaults: dict[str, Any]
    keyword_only: frozenset[str]
    written: tuple[str, ...]
    out_arguments: frozenset[str]
    is_view: bool
    is_random: bool


@functools.cache
def schema_of(operator: Any) -> OperatorSchema | None:
    """Return an operator's schema. A higher-order operator, such as `cond`, has none."""
    if not isinstance(operator, torch._ops.OpOverload):
        return None
    arguments = operator._schema.arguments
    name = operator.overloadpacket.__name__
    return OperatorSchema(
        name=name if name.endswith("__") else name.removesuffix("_"),
        namespace=operator.namespace,
        names=tuple(each.name for each in arguments),
        defaults={each.name: each.default_value for each in arguments if each.has_default_value()},
        keyword_only=frozenset(each.name for each in arguments if each.kwarg_only),
        written=tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write),
        out_arguments=frozenset(each.name for each in arguments if each.is_out),
        is_view=operator.is_view or torch.Tag.inplace_view in operator.tags,
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
    )


def intercept_function_calls(around: Callable[..., Any]) -> None:
    """Have `around(function, apply, args)` make each call of a custom autograd Function.

    This goes below `Function.apply`, so it also sees an `op = Fn.apply` that was bound earlier.
    """

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        real = super(_SingleLevelFunction, cls).apply
        if not issubclass(cls, torch.autograd.Function):  # a transform of torch.func made it
            return real(*args, **kwargs)
        return around(cls, functools.partial(real, **kwargs), args)

    hide_from_dynamo(apply, callees_too=False)
    _SingleLevelFunction.apply = classmethod(apply)  # type: ignore[attr-defined]


def node_among(outputs: list[torch.Tensor], function: Any) -> Any:
    """Return the autograd node that a call of a custom Function has given its outputs, or None."""
    nodes = (output.grad_fn for output in outputs)
    return next((node for node in nodes if isinstance(node, function._backward_cls)), None)


def hook_gradient_first(leaf: torch.Tensor, hook: Callable[..., None]) -> RemovableHandle:
    """Register a gradient hook ahead of the program's own, which may change the gradient."""
    handle: RemovableHandle = leaf.register_hook(hook)
    hooks: Any = leaf._backward_hooks
    # Autograd follows insertion order, and does not see OrderedDict.move_to_end.
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the plain tensors inside a wrapper such as DTensor, or else the tensor itself."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    found = []
    for name in tensor.__tensor_flatten__()[0]:
        inner = getattr(tensor, name)
        if isinstance(inner, torch.Tensor):
            found += inner_tensors(inner)
    return found


def wraps_other_values(tensor: torch.Tensor) -> bool:
    """Return whether a tensor holds shards or quantised values, and is not just awaited."""
    is_wrapper = is_traceable_wrapper_subclass(tensor)
    return is_wrapper and type(tensor).__name__ != "AsyncCollectiveTensor"


def is_flat_parameter(tensor: torch.Tensor) -> bool:
    """Return whether this is a parameter in which FSDP has joined several of the program's."""
    return bool(getattr(tensor, "_is_flat_param", False))


def runs_compiled_code() -> bool:
    """Return whether `torch.compile` has compiled something, and is not told to run eagerly."""
    if not has_compiled():
        return False
    return bool(sys.modules["torch._dynamo.eval_frame"]._stance.stance != "force_eager")


def are_transforms_active() -> bool:
    """Return whether this code runs inside a transform of `torch.func`."""
    return bool(_C._are_functorch_transforms_active())


def transforms_off() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which ops run as if no transform of `torch.func` were active."""
    if are_transforms_active():
        return temporarily_clear_interpreter_stack()
    return contextlib.nullcontext()


def differentiated_arguments(argnums: int | tuple[int, ...], args: Any) -> list[torch.Tensor]:
    """Return the plain tensors by which `torch.func.grad` is to differentiate."""
    chosen = [args[argnums]] if isinstance(argnums, int) else [args[each] for each in argnums]
    return [
        inner_tensors(leaf)[0] for leaf in tree_leaves(chosen) if isinstance(leaf, torch.Tensor)
    ]


def is_inside_checkpoint() -> bool:
    """Return whether this is a run of a checkpoint that is not reentrant, the first or second."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return bool(hooks) and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def checkpoint_frame() -> FrameType | None:
    """Return the innermost frame of torch's checkpointing on this thread."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        frame = frame.f_back
    return frame


def storage_behind(pin: Any) -> torch.UntypedStorage | None:
    """Return the storage that a `StorageWeakRef` refers to, unless it has been freed."""
    storage: torch.UntypedStorage | None = torch.UntypedStorage._new_with_weak_ptr(pin.cdata)
    return storage


def process_group_of(arguments: dict[str, Any]) -> Any:
    """Return the process group among the arguments of a collective's operator."""
    if "process_group" in arguments:
        return dist.ProcessGroup.unbox(arguments["process_group"])
    group = arguments["group_name"]
    c10d: Any = dist.distributed_c10d
    return c10d._resolve_process_group(group) if isinstance(group, str) else group


def reduction_of(arguments: dict[str, Any]) -> str:
    """Return the reduction among the arguments of a collective's operator, such as "sum"."""
    reduction = arguments["reduce_op"]
    if isinstance(reduction, str):
        return reduction.lower()
    return str(dist.ReduceOp.RedOpType(reduction.op()).name).lower()


def key_of_storage(storage: torch.UntypedStorage) -> int:
    """Return the `storage_key` of the tensors in a storage."""
    return int(storage._cdata)


def makes_batches(iterator: Any) -> bool:
    """Return whether a DataLoader's iterator collates samples, and does not just pass items on."""
    return bool(iterator._auto_collation)


def backward_function_of(function: Any) -> Callable[..., Any]:
    """Return a Function's backward, or the one that was registered for the custom op inside it."""
    backward: Callable[..., Any] = function.backward
    while backward.__module__ == "torch._library.autograd":
        enclosed = inspect.getclosurevars(backward).nonlocals
        backward = (
            enclosed["info"]._backward_fn if "info" in enclosed else enclosed["orig_backward"]
        )
    return backward
