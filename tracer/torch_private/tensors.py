"""Every private torch API that ranktrace uses, so that a torch release breaks one file."""

import contextlib
import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C
_C10D: Any = getattr(torch.distributed, "distributed_c10d", None)

# Attributes under which torch's own wrappers keep the user's module.
COMPILED = "_orig_mod"
WRAPPED_MODULE_ATTRIBUTES = frozenset(
    {COMPILED, "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
)
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"  # a module's dictionaries
DROPOUT_CLASS = torch.nn.modules.dropout._DropoutNd
NORMALISATION_CLASS = torch.nn.modules.batchnorm._NormBase
CONVERT_TENSORS = "_apply"  # the method of a module behind `to` and its kin
LOADER_ITERATOR = torch.utils.data.dataloader._BaseDataLoaderIter
NEXT_INDEX, RESTART_PASS = "_next_index", "_reset"  # its methods
BUILD_OPTIMIZER_STATE = "_init_optim_state"  # of torch.distributed.checkpoint.state_dict
# The halves of `clip_grad_norm_`, in its module.
MEASURE_GRADIENTS, SCALE_GRADIENTS = "_get_total_norm", "_clip_grads_with_norm_"
SCALER_OPTIMIZER_STATES = "_per_optimizer_states"  # of a GradScaler, by each optimizer's id
SCHEDULER_PARTS, MILESTONES = "_schedulers", "_milestones"  # of a scheduler that chains others
# Methods of a pipeline stage, by version.
PIPELINE_SHAPE_INFERENCE = ("_shape_inference", "_forward_metadata_inference")


# Staying unseen


def hide_from_dynamo(function: Any, *, callees_too: bool) -> None:
    """Like `torch.compiler.disable`, without the seconds that importing Dynamo takes."""
    frames = _C._dynamo.eval_frame
    actions = frames._FrameAction
    callees = actions.SKIP if callees_too else actions.DEFAULT
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(actions.SKIP, callees)
    )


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


# Tensors


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def times_written(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def storage_key(tensor: torch.Tensor) -> int:
    """The same for all views of one storage, for as long as that lives."""
    return int(tensor.untyped_storage()._cdata)


def pin_storage_key(tensor: torch.Tensor) -> StorageWeakRef:
    """Keeps a `storage_key` from being used again, but none of the storage's memory."""
    return StorageWeakRef(tensor.untyped_storage())


def has_torch_dispatch(tensor: torch.Tensor) -> bool:
    """Whether Python code stands between this tensor and its values, as in DTensor."""
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


def is_wrapper_subclass(kind: type) -> bool:
    return kind.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl  # type: ignore[attr-defined]


def is_wrapped_by_transform(tensor: torch.Tensor) -> bool:
    """Whether vmap, grad or functionalisation made this tensor to stand for another."""
    return _C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values as stored. The public accessors refuse an uncoalesced tensor."""
    return tensor._indices(), tensor._values()


# Modules


def own_parameters(module: torch.nn.Module) -> Iterable[tuple[str, torch.Tensor | None]]:
    """Direct, because frameworks override the public iterators and those are slow."""
    return module._parameters.items()


def own_buffers(module: torch.nn.Module) -> Iterable[tuple[str, torch.Tensor | None]]:
    return module._buffers.items()


def children(module: torch.nn.Module) -> Iterable[tuple[str, torch.nn.Module | None]]:
    return module._modules.items()


def children_by_name(module: torch.nn.Module) -> Any:
    return module._modules


def module_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Those of its parameters, buffers and children."""
    tables = (vars(module).get(name) for name in (PARAMETERS, BUFFERS, CHILDREN))
    return [table for table in tables if isinstance(table, dict)]


def is_data_parallel_replica(module: torch.nn.Module) -> bool:
    return "_is_replica" in vars(module)


# Autograd


def inside_autograd_engine() -> bool:
    return bool(_C._current_graph_task_id() != -1)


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


def node_sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def last_sequence_number() -> int:
    """Of the autograd node that this thread made last."""
    return int(_C._autograd._get_sequence_nr()) - 1


def current_backward_node() -> Any:
    return _C._current_autograd_node()


def node_output_shape(node: Any, output: int) -> list[int]:
    """Of a result of its forward op. Empty where torch does not say, as for nested tensors."""
    try:
        shape = list(getattr(node, "_input_metadata", ())[output].shape)
    except (IndexError, RuntimeError, TypeError):
        return []
    return shape if all(type(size) is int for size in shape) else []


def node_reduction(node: Any) -> str | None:
    """Of the node of a loss function."""
    if not hasattr(type(node), "_saved_reduction"):
        return None
    return {0: "none", 1: "mean", 2: "sum"}.get(node._saved_reduction)


# Loaders


def is_sampler_length_explicit(sampler: torch.utils.data.RandomSampler) -> bool:
    return sampler._num_samples is not None


def own_fetcher(iterator: object) -> Any:
    """What reads and collates a loader's samples, if that happens in this process."""
    return vars(iterator).get("_dataset_fetcher")


def skip_indices(iterator: Any, count: int) -> None:
    """Advance a pass over a loader by so many batches, without loading them."""
    next(itertools.islice(iterator._sampler_iter, count, count), None)


# Compilation, mixed precision and CUDA


def has_compiled() -> bool:
    utils = sys.modules.get("torch._dynamo.utils")
    return bool(utils and utils.counters["stats"]["unique_graphs"])


def autocast_depth() -> int:
    """How many autocast regions are open on this thread, enabled or not."""
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def scaler_scale(scaler: Any) -> torch.Tensor | None:
    """`get_scale()` would wait for the device."""
    scale: torch.Tensor | None = scaler._scale
    return scale


def when_cuda_starts(callback: Callable[[], None]) -> None:
    """Runs before the seeds that the script has set are applied."""
    torch.cuda._lazy_call(callback)


# The dispatcher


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


@functools.cache
def written_arguments(operator: Any) -> frozenset[int | str]:
    """Both their positions and their names."""
    arguments = enumerate(operator._schema.arguments if hasattr(operator, "_schema") else ())
    written = [
        (at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write
    ]
    return frozenset(key for pair in written for key in pair)


class DispatchMode(TorchDispatchMode):
    """A mode under which `torch.compile` still compiles, where it would silently run eagerly."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would import Dynamo; use `hide_from_dynamo`


def has_dispatch_mode(mode: DispatchMode) -> bool:
    depth = _C._len_torch_dispatch_stack()
    return any(_C._get_dispatch_stack_at(index) is mode for index in range(depth))


def set_lowest_dispatch_mode(mode: DispatchMode, present: bool) -> None:
    """Below the user's own modes, so that each of those still pops itself."""
    modes = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
    for each in [mode] * present + [each for each in reversed(modes) if each is not mode]:
        _C._push_on_torch_dispatch_stack(each)


class ModeSubstitute:
    """Shows a dispatch mode its operators while the mode itself is off.

    It is the fallback of a dispatch key that lies next to the modes' own and that torch leaves
    unused. Unlike a mode it does not make C++ take every tensor for a subclass. It cannot replace
    the mode throughout, because compiled functions guard on the thread's keys.
    """

    _KEY, _ENTRY = _C._parse_dispatch_key("Fake"), _C.DispatchKey.PythonTLSSnapshot

    def __init__(self, mode: DispatchMode) -> None:
        self._mode = mode
        self._key, python = _C.DispatchKeySet(self._KEY), _C.DispatchKeySet(_C.DispatchKey.Python)
        self._inner_keys = _C._dispatch_keyset_full_after(self._ENTRY) - python
        below_modes = _C._dispatch_keyset_full_after(_C.DispatchKey.Python) | python
        self._done_keys = (_C._dispatch_keyset_full() - below_modes) | self._key
        self._libraries = [torch.library.Library(name, "IMPL") for name in ("_", "aten")]
        self._libraries[0].fallback(self._dispatch, "Fake")

    @classmethod
    def is_available(cls) -> bool:
        return cls._KEY is not None and not _C._dispatch_has_backend_fallback(cls._KEY)

    def intercept(self, operator: Any, kernel: Callable[..., Any]) -> None:
        """Call `kernel(run, args)` above autograd, whenever a mode or a subclass is about.

        `run(substituted)` performs the call.
        """
        original = torch.library.get_kernel(operator, self._ENTRY)

        def entry(keys: Any, *args: Any, **kwargs: Any) -> Any:
            def run(substituted: bool) -> Any:
                if not substituted or not self.take_over():
                    return original.call_boxed(keys, *args, **kwargs)
                try:
                    inner = (keys & self._inner_keys) | self._key
                    return operator.redispatch(inner, *args, **kwargs)
                finally:
                    _C._dispatch_tls_set_dispatch_key_included(self._KEY, False)
                    set_lowest_dispatch_mode(self._mode, True)

            return kernel(run, args)

        hide_from_dynamo(entry, callees_too=True)
        self._libraries[1].impl(operator, entry, self._ENTRY.name, with_keyset=True)

    def take_over(self) -> bool:
        """On this thread, unless another mode is on too. Autograd undoes it after each node."""
        if _C._len_torch_dispatch_stack() != 1 or not has_dispatch_mode(self._mode):
            return False
        set_lowest_dispatch_mode(self._mode, False)
        _C._dispatch_tls_set_dispatch_key_included(self._KEY, True)
        return True

    def _dispatch(self, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _C._ExcludeDispatchKeyGuard(self._done_keys):
            return self._mode.__torch_dispatch__(operator, (), args, kwargs)  # type: ignore[no-untyped-call]


hide_from_dynamo(ModeSubstitute._dispatch, callees_too=True)


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def is_faking() -> bool:
    """Whether ops now run for their shapes alone, as when DTensor plans one."""
    keys = _C._TorchDispatchModeKey
    return _C._len_torch_dispatch_stack() > 0 and any(
        _C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.FUNCTIONAL, keys.PROXY)
    )


# Process groups


def has_process_group() -> bool:
    """`is_initialized` takes five calls to say so, and this is asked at every event."""
    return _C10D is not None and _C10D._world.default_pg is not None


def group_ranks(group: Any) -> list[int]:
    """Global ranks in group order; empty for a group that torch.distributed did not make."""
    return list(torch.distributed.distributed_c10d._world.pg_group_ranks.get(group, ()))


def fake_process_groups(rendezvous: Callable[..., Any], on_joining: Callable[[int], None]) -> None:
    """From now on groups talk to nobody, though they go by the backend that was asked for."""
    c10d: Any = torch.distributed.distributed_c10d
    make = c10d._new_process_group_helper

    def fake(size: int, rank: int, ranks: list[int], backend: str, *args: Any, **given: Any) -> Any:
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
        if not ranks:
            on_joining(rank)
        given |= {"backend_options": None, "device_id": None}
        group, store = make(size, rank, ranks, c10d.Backend.FAKE, *args, **given)
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = (backend, store)
        return group, store

    c10d._new_process_group_helper = fake
    c10d.rendezvous = vars(torch.distributed)["rendezvous"] = rendezvous


def completed_work(results: list[torch.Tensor]) -> Any:
    """As an operator of c10d returns it."""
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(results)
    return _C._distributed_c10d._create_work_from_future(future).boxed()


# DDP, DTensor and FSDP


def ddp_comm_hook(ddp: torch.nn.Module) -> Callable[..., Any] | None:
    return next((hook for hook, _state in vars(ddp).get("_comm_hooks", ())), None)


def dtensor_local(tensor: Any) -> torch.Tensor | None:
    """None while a collective may be writing it. `to_local()` would add an autograd node."""
    local: torch.Tensor = tensor._local_tensor
    if type(local).__name__ == "AsyncCollectiveTensor":
        return vars(local)["elem"] if vars(local).get("completed") else None
    return local


def dtensor_spec(tensor: Any) -> Any:
    """Hashable: equal for equal mesh, placements and shape."""
    return tensor._spec


class FlatPart(NamedTuple):
    """One of the user's parameters inside a flat one."""

    name: str
    shape: torch.Size
    whole_offset: int  # in the gathered flat parameter
    offset: int  # in this rank's shard of it
    length: int  # of what that shard holds
    start: int  # the index of that in the user's parameter


class FlatLayout(NamedTuple):
    attribute: str  # under which the module holds the flat parameter
    shard_size: int
    parts: list[FlatPart]
    originals: list[torch.Tensor]  # with `use_orig_params`


def fsdp_handle(wrapper: Any) -> Any:
    return wrapper._handle


def fsdp_layout(handle: Any) -> FlatLayout:
    flat = handle.flat_param
    sizes = zip(flat._numels_with_padding, flat._is_padding_mask, strict=True)
    offsets, total = [], 0
    for size, is_padding in sizes:
        offsets += [] if is_padding else [total]
        total += size
    parts = []
    for name, shape, at, shard in zip(
        flat._fqns, flat._shapes, offsets, flat._shard_param_infos, strict=True
    ):
        own = ".".join(word for word in name.split(".") if word not in WRAPPED_MODULE_ATTRIBUTES)
        place = (shard.offset_in_shard, shard.numel_in_shard, shard.intra_param_start_idx)
        parts.append(FlatPart(own, shape, at, *(place if shard.in_shard else (0, 0, 0))))
    return FlatLayout("_flat_param", flat._sharded_size.numel(), parts, flat._params or [])


def fsdp_replica_ranks(wrapper: Any) -> list[int]:
    """The ranks that hold the same shard: all if it does not shard, or some if it is hybrid."""
    if not wrapper._handle.uses_sharded_strategy and wrapper.world_size > 1:
        return group_ranks(wrapper.process_group)
    return group_ranks(getattr(wrapper, "_inter_node_pg", None))
