"""Every private torch API that ranktrace uses, so that a torch release breaks one file."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

_C: Any = torch._C

# Attributes under which torch's own wrappers keep the user's module.
WRAPPED_MODULE_ATTRIBUTES = frozenset(
    {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
)


def hide_from_dynamo(function: Any, *, callees_too: bool) -> None:
    """Like `torch.compiler.disable`, without the seconds that importing Dynamo takes."""
    frames = _C._dynamo.eval_frame
    actions = frames._FrameAction
    callees = actions.SKIP if callees_too else actions.DEFAULT
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(actions.SKIP, callees)
    )


def inside_autograd_engine() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def own_parameters(module: torch.nn.Module) -> Iterable[tuple[str, torch.Tensor | None]]:
    """Direct, because frameworks override the public iterators and those are slow."""
    return module._parameters.items()


def own_buffers(module: torch.nn.Module) -> Iterable[tuple[str, torch.Tensor | None]]:
    return module._buffers.items()


def children(module: torch.nn.Module) -> Iterable[tuple[str, torch.nn.Module | None]]:
    return module._modules.items()


def is_data_parallel_replica(module: torch.nn.Module) -> bool:
    return "_is_replica" in vars(module)


def hook_accumulation_first(parameter: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> None:
    """Run `hook` before the user's own, which may consume the gradient. Does nothing twice."""
    if hook in (parameter._post_accumulate_grad_hooks or {}).values():
        return
    ours = parameter.register_post_accumulate_grad_hook(hook).id
    hooks = parameter._post_accumulate_grad_hooks
    # Autograd follows insertion order, and does not see OrderedDict.move_to_end.
    for key in [key for key in hooks if key != ours]:
        hooks[key] = hooks.pop(key)


def requires_grad_descriptor() -> Any:
    return vars(_C.TensorBase)["requires_grad"]


def data_loader_iterator_class() -> type:
    return torch.utils.data.dataloader._BaseDataLoaderIter


def scaler_scale(scaler: Any) -> torch.Tensor | None:
    """`get_scale()` would wait for the device."""
    scale: torch.Tensor | None = scaler._scale
    return scale


def when_cuda_starts(callback: Callable[[], None]) -> None:
    """Runs before the seeds that the script has set are applied."""
    torch.cuda._lazy_call(callback)


def tap_operator(library: torch.library.Library, name: str, tap: Callable[..., Any]) -> None:
    """Call `tap(run, arguments)` for each call of an operator, also from C++ and compiled code.

    `run()` performs the call; unlike `get_kernel`, it releases the GIL. `arguments` maps
    names to values, defaults included.
    """
    operator = getattr(getattr(torch.ops, library.ns), name).default
    names = [argument.name for argument in operator._schema.arguments]
    defaults = [argument.default_value for argument in operator._schema.arguments]
    below = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)

    def kernel(keys: Any, *args: Any) -> Any:
        arguments = dict(zip(names, [*args, *defaults[len(args) :]], strict=True))
        return tap(lambda: operator.redispatch(keys & below, *args), arguments)

    hide_from_dynamo(kernel, callees_too=True)
    library.impl(name, kernel, "BackendSelect", with_keyset=True)


def group_ranks(group: Any) -> list[int]:
    """Global ranks in group order; empty for a group that torch.distributed did not make."""
    return list(torch.distributed.distributed_c10d._world.pg_group_ranks.get(group, ()))


def ddp_comm_hook(ddp: torch.nn.Module) -> Callable[..., Any] | None:
    return next((hook for hook, _state in vars(ddp).get("_comm_hooks", ())), None)


def dtensor_local(tensor: Any) -> torch.Tensor:
    """`to_local()` would add a node to the autograd graph."""
    local: torch.Tensor = tensor._local_tensor
    return local


def dtensor_spec(tensor: Any) -> Any:
    """Hashable: equal for equal mesh, placements and shape."""
    return tensor._spec


class MetadataUnobserved:
    """While entered, a tensor's shape, strides and address are read without anyone's knowledge.

    This hides from `__torch_function__` and from `torch.jit.trace`, under which sizes are tensors.
    It is a class because a generator would cost more than the reads that it guards.
    """

    __slots__ = ("_no_torch_function", "_tracing_state")

    def __enter__(self) -> None:
        self._no_torch_function = _C.DisableTorchFunction()
        self._no_torch_function.__enter__()
        self._tracing_state = _C._get_tracing_state()
        if self._tracing_state is not None:
            _C._set_tracing_state(None)

    def __exit__(self, *exception: object) -> None:
        if self._tracing_state is not None:
            _C._set_tracing_state(self._tracing_state)
        self._no_torch_function.__exit__(None, None, None)


@contextlib.contextmanager
def operators_unobserved() -> Iterator[None]:
    """While entered, no mode, transform, tracer, autocast or autograd takes part in operators."""
    with (
        MetadataUnobserved(),
        _C._DisableTorchDispatch(),
        _C._DisableFuncTorch(),
        _C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def has_torch_dispatch(tensor: torch.Tensor) -> bool:
    """Whether Python code stands between this tensor and its values, as in DTensor."""
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values as stored. The public accessors refuse an uncoalesced tensor."""
    return tensor._indices(), tensor._values()


def is_wrapped_by_transform(tensor: torch.Tensor) -> bool:
    """Whether vmap, grad or functionalisation made this tensor to stand for another."""
    return _C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)
