"""Makes gloo answer the recorder as NCCL does."""

import inspect

import torch
import torch.distributed as dist

_SUCCESS = 0  # c10d's `WorkResult.SUCCESS`


def disguise_gloo_as_nccl(patch):
    """Groups are named "nccl", Works have a result, and a synchronous call returns a null Work."""
    patch(dist.ProcessGroup, "name", lambda _: "nccl")
    patch(dist.Work, "get_future_result", _successful_result)
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, operator = name.partition("::")
        if namespace == "c10d":
            _return_null_works(patch, getattr(torch.ops.c10d, operator).default)


def _successful_result(_work):
    future = torch.futures.Future()
    future.set_result(_SUCCESS)
    return future


def _return_null_works(patch, operator):
    """The recorder's tap reaches the backend through `redispatch`."""
    arguments = operator._schema.arguments
    names = [argument.name for argument in arguments]
    if "async_op" not in names:
        return
    position = names.index("async_op")
    redispatch = operator.redispatch
    wait = inspect.unwrap(dist.Work.wait)  # this wait is the backend's, and no probe may see it

    def run_on_callers_stream(keys, *args):
        returned = redispatch(keys, *args)
        is_async = args[position] if position < len(args) else arguments[position].default_value
        if is_async:
            return returned
        null_work = dist.Work.boxed(None)
        if isinstance(returned, tuple):
            wait(dist.Work.unbox(returned[-1]))
            return (*returned[:-1], null_work)
        wait(dist.Work.unbox(returned))
        return null_work

    patch(operator, "redispatch", run_on_callers_stream)
