"""The private APIs of Dynamo, TorchScript, DDP, FSDP and autograd that this folder needs."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_compiling

from ranktrace._tracer.launch.startup.import_hooks import when_imported
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo

_C: Any = torch._C
_GRAPH_PREFIX = "__compiled_fn_"  # of the globals in which Dynamo keeps compiled graphs

Function = Callable[..., Any]
# What `torch.compile` makes of its options. Called with a function, it compiles that.
DynamoContext = Any


# Dynamo


def wrap_compiled_functions(wrap: Callable[[Function, DynamoContext], Function]) -> None:
    """Replace each function that `torch.compile` will make, also for a module, by `wrap`'s.

    The replacement must have copied the function's attributes, as `functools.wraps` does.
    """

    def patch(eval_frame: Any) -> None:
        original = eval_frame.OptimizeContext.__call__

        def call(context: Any, function: Any) -> Any:
            compiled = original(context, function)
            if isinstance(function, torch.nn.Module | type) or _is_called_by_operator():
                return compiled  # the methods of a module or class come here one by one
            wrapper: Any = wrap(compiled, context)
            wrapper._torchdynamo_wrapper_id = id(wrapper)
            wrapper.__wrapped__ = compiled.__wrapped__  # Lightning unwraps once for a signature
            return wrapper

        eval_frame.OptimizeContext.__call__ = call

    when_imported("torch._dynamo.eval_frame", patch)


def _is_called_by_operator() -> bool:
    """Operators such as `torch.cond` and `flex_attention` compile themselves in eager mode too."""
    module = str(sys._getframe(2).f_globals.get("__name__"))
    if module == "torch":  # `torch.compile`
        module = str(sys._getframe(3).f_globals.get("__name__"))
    return module.startswith(("torch._higher_order_ops", "torch.nn.attention"))


def compile_callees(context: DynamoContext, function: Function) -> Function:
    """Return `function` as it runs when compiled code calls it after a graph break."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    hide_from_dynamo(call, callees_too=False)
    compiled: Function = super(type(context), context).__call__(call)
    return compiled


def source_of(compiled: Any) -> Any:
    """Return the function, method or module that a function of `torch.compile` runs."""
    source = compiled._torchdynamo_orig_callable
    if getattr(source, "__name__", "") in ("_call_impl", "_wrapped_call_impl"):
        return getattr(source, "__self__", source)
    return getattr(source, "__wrapped__", source)


def is_compilation_off() -> bool:
    """Return whether compiled functions now run eagerly, by a stance or a setting."""
    dynamo: Any = sys.modules["torch._dynamo"]
    return bool(dynamo.eval_frame._stance.stance == "force_eager" or dynamo.config.disable)


def uses_cuda_graphs(context: DynamoContext) -> bool:
    """Return whether compiled code keeps its results in memory that its next call overwrites."""
    settings = context.compiler_config or {}
    return torch.cuda.is_initialized() and bool(settings.get("triton.cudagraphs"))


@contextlib.contextmanager
def graphs_run_inside(
    context: Callable[[], contextlib.AbstractContextManager[Any]],
) -> Iterator[None]:
    """Enter `context` around each of Dynamo's graphs. Around a whole call, it would fail guards."""

    def run(graph: Function, *args: Any) -> Any:
        with context():
            return graph(*args)

    hide_from_dynamo(run, callees_too=True)
    graphs = []
    for module in list(sys.modules.values()):
        namespace = vars(module) if type(module) is ModuleType else {}
        graphs += [(namespace, k, v) for k, v in namespace.items() if k.startswith(_GRAPH_PREFIX)]
    for namespace, name, graph in graphs:
        namespace[name] = functools.partial(run, graph)
    try:
        yield
    finally:
        for namespace, name, graph in graphs:
            namespace[name] = graph


# DDP and FSDP

# Is given the module inside a wrapper, the function that is to run next, and its arguments.
InnerCall = Callable[[torch.nn.Module, Function, tuple[Any, ...], dict[str, Any]], None]


def watch_parallel_wrappers(on_entry: Callable[[], None], on_ready: InnerCall) -> None:
    """Call `on_entry` as DDP or FSDP begins a forward pass, and `on_ready` once it has prepared it.

    By then, the buffers have been broadcast and the parameters gathered.
    """

    def around(owner: Any, name: str, report: Callable[..., None] | None) -> None:
        original = getattr(owner, name)

        def prepare(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            on_entry()
            inputs = original(*args, **kwargs)
            if report:
                report(args, *inputs)
            return inputs

        hide_from_dynamo(prepare, callees_too=False)
        # Without the original's attributes, by which Dynamo would take this for disabled.
        setattr(owner, name, functools.wraps(original, updated=())(prepare))

    def report_ddp(arguments: tuple[Any, ...], inputs: Any, keywords: Any) -> None:
        ddp = arguments[0]
        with ddp._inside_ddp_forward():  # by which Dynamo knows to split graphs at DDP's buckets
            on_ready(ddp.module, ddp.module, inputs, keywords)

    def report_fsdp1(arguments: tuple[Any, ...], inputs: Any, keywords: Any) -> None:
        module = arguments[0]._fsdp_wrapped_module
        on_ready(module, module, inputs, keywords)

    def report_fsdp2(arguments: tuple[Any, ...], inputs: Any, keywords: Any) -> None:
        module = arguments[1]
        if len(module._forward_pre_hooks) == 1:  # another hook may yet change the inputs
            on_ready(module, module.forward, inputs, keywords)

    def patch_fsdp1(module: ModuleType) -> None:
        around(module, "_root_pre_forward", None)
        around(module, "_pre_forward", report_fsdp1)

    for report in (report_ddp, report_fsdp1, report_fsdp2):
        hide_from_dynamo(report, callees_too=True)
    around(torch.nn.parallel.DistributedDataParallel, "_pre_forward", report_ddp)
    when_imported("torch.distributed.fsdp.fully_sharded_data_parallel", patch_fsdp1)
    when_imported(
        "torch.distributed.fsdp._fully_shard._fsdp_state",
        lambda module: around(module.FSDPState, "_pre_forward", report_fsdp2),
    )


# TorchScript

SCRIPT_FUNCTION_CLASS: Any = _C.ScriptFunction
SCRIPT_MODULE_FACTORY = ("torch.jit._recursive", "create_script_module")


def python_source_of(function: Any) -> Function | None:
    """Return the Python function that was traced or scripted, unless it was loaded from a file."""
    return getattr(function, "_torchdynamo_inline", None)


def with_own_executor(script: Any) -> Function:
    """Return a copy of a script module's `forward`, or of a script function.

    An executor optimises its graph after a few calls, so more calls would change the training.
    """
    is_module = isinstance(script, torch.nn.Module)
    method = script.forward if is_module else script
    copy = _C._create_function_from_graph("forward", method.inlined_graph)
    parameters = method.schema.arguments[is_module:]

    def call(*args: Any, **kwargs: Any) -> Any:
        rest = [kwargs.get(each.name, each.default_value) for each in parameters[len(args) :]]
        return copy(*([script._c] if is_module else []), *args, *rest)

    return call


# Tensors and autograd


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """Return the tensors that a subclass such as DTensor wraps, if it says which."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return []
    parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [part for part in parts if isinstance(part, torch.Tensor)]


def set_version(tensor: torch.Tensor, version: int) -> None:
    """Set the count of in-place changes, by which autograd tells if a saved tensor is stale."""
    _C._autograd._unsafe_set_version_counter((tensor,), (version,))


def gradient_hooks(tensor: Any) -> list[dict[int, Any]]:
    """Return the dictionaries of a tensor's hooks, of those before and after accumulation."""
    tables = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    return [{} if hooks is None else hooks for hooks in tables]


def is_inside_transform() -> bool:
    """Return whether `torch.func` or `torch.jit.trace` is running the current code."""
    return _C._functorch.peek_interpreter_stack() is not None or bool(_C._is_tracing())


@contextlib.contextmanager
def saved_tensor_hooks_off() -> Iterator[None]:
    """Hide what autograd saves from an enclosing checkpoint, which counts the tensors."""
    popped = []
    while hooks := _C._autograd._top_saved_tensors_default_hooks(True):
        popped.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(popped):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)
