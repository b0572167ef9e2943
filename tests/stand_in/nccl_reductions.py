"""Gives gloo two more of NCCL's ways: it coalesces calls, and it scales inputs before it adds."""

import functools
import inspect

import torch
import torch.distributed as dist

_OPERATORS = ("allreduce_", "allreduce_coalesced_", "broadcast_", "_reduce_scatter_base_")


class NcclReductions:
    """It must be made before the recorder is, whose tap reaches the backend by `redispatch`."""

    def __init__(self, premul_factor):
        self._premul_factor = premul_factor  # the dispatcher does not say it
        self._held_back = None
        self._is_async = False
        self._wait = inspect.unwrap(dist.Work.wait)  # no probe may see the backend's own waits
        dist.ProcessGroup._start_coalescing = lambda _group, _device: self._start()
        dist.ProcessGroup._end_coalescing = lambda _group, _device: self._end()
        for name in _OPERATORS:
            operator = getattr(torch.ops.c10d, name).default
            operator.redispatch = functools.partial(self._call, operator, operator.redispatch)

    def _start(self):
        self._held_back = []

    def _end(self):
        calls, self._held_back = self._held_back, None
        for call in calls:
            returned = call()
            work = dist.Work.unbox(returned[-1] if isinstance(returned, tuple) else returned)
            if work is not None:
                self._wait(work)
        return _finished_work() if self._is_async else None

    def _call(self, operator, redispatch, keys, *args):
        names = [argument.name for argument in operator._schema.arguments]
        arguments = dict(zip(names, args, strict=False))
        if "reduce_op" in arguments:
            self._scale_first(arguments)
        call = functools.partial(redispatch, keys, *arguments.values())
        if self._held_back is None:
            return call()
        self._held_back.append(call)
        self._is_async = arguments.get("async_op", True)
        work = dist.Work.boxed(_finished_work() if self._is_async else None)
        return work if len(operator._schema.returns) == 1 else (args[0], work)

    def _scale_first(self, arguments):
        operation = dist.ReduceOp.RedOpType(arguments["reduce_op"].op())
        if operation == dist.ReduceOp.RedOpType.PREMUL_SUM:
            factor = self._premul_factor
        elif operation == dist.ReduceOp.RedOpType.AVG:
            factor = 1 / dist.get_world_size()
        else:
            return
        arguments["reduce_op"] = torch.classes.c10d.ReduceOp()  # a sum
        if "tensors" in arguments:
            torch._foreach_mul_(arguments["tensors"], factor)
        else:
            arguments["input_tensor"] = arguments["input_tensor"] * factor


def _finished_work():
    future = torch.futures.Future()
    future.set_result([])
    return torch._C._distributed_c10d._create_work_from_future(future)
