"""NaN that code outside the dispatcher writes or passes on, and reads of uninitialised memory.

    native_kernels.py cuda|cpu          prints, as JSON, what the NaN of each case is traced to
    native_kernels.py cuda|cpu CASE     trains, with that case in step 2

The line that should be blamed ends with `# culprit:` and the names of its cases.
"""

import json
import os
import sys

import numpy as np
import torch
from torch import nn

DEVICE = sys.argv[1]
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

np.seterr(all="ignore")


@triton.jit
def log_kernel(source, target, count):
    at = tl.arange(0, 64)
    tl.store(target + at, tl.log(tl.load(source + at, at < count, 1)), at < count)


def extension_log(source, target):
    """Writes through an address, as a C++ extension does."""
    if DEVICE == "cpu":
        np.log(source.detach().numpy(), out=target.detach().numpy())
    else:  # a compiled kernel's own launcher, which is not observed
        compiled = log_kernel.warmup(source, target, source.numel(), grid=(1,))
        compiled[1, 1, 1](source, target, source.numel())


class Log(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        result = torch.empty_like(x)
        extension_log(x, result)
        return result

    @staticmethod
    def backward(_context, gradient):
        result = torch.empty_like(gradient)
        extension_log(-gradient.abs(), result)
        return result


class TritonLog(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        result = torch.empty_like(x)
        log_kernel[(1,)](x, result, x.numel())  # culprit: triton_in_a_function
        return result * 2

    @staticmethod
    def backward(_context, gradient):
        return gradient


class LogOfOwnRoot(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        result = torch.empty_like(x)
        extension_log(x.sqrt(), result)  # culprit: an_op_inside_the_function
        return result


log = Log.apply


def dirty_like(x):
    """Returns new memory that held NaN when it was freed."""
    for _ in range(100):
        used = [torch.full_like(x, torch.nan) for _ in range(8)]
        del used
        new = torch.empty_like(x)  # culprit: garbage_read_by_an_op garbage_read_by_a_kernel
        if new.isnan().any():
            return new
    raise AssertionError("the allocator reuses nothing")


def a_function(x):
    return log(x)  # culprit: a_function


def a_functions_backward(x):
    x = (-x).requires_grad_()
    log(x).sum().backward()  # culprit: a_functions_backward
    return x.grad


def triton_in_a_function(x):
    return TritonLog.apply(x)


def triton_in_place(x):
    log_kernel[(1,)](x, x, x.numel())  # culprit: triton_in_place
    return x


def triton_into_dirty_memory(x):
    result = dirty_like(x)
    log_kernel[(1,)](x, result, x.numel())  # culprit: triton_into_dirty_memory
    return result


def a_bare_extension(x):
    result = torch.empty_like(x)  # culprit: a_bare_extension
    extension_log(x, result)
    return result


def an_extension_into_zeros(x):
    result = torch.zeros_like(x)
    extension_log(x, result)
    return result + 1  # culprit: an_extension_into_zeros


def passed_on_by_a_function(x):
    return log(x.sqrt())  # culprit: passed_on_by_a_function


def passed_on_by_triton(x):
    return TritonLog.apply(x.sqrt())  # culprit: passed_on_by_triton


def passed_on_by_an_extension(x):
    return a_bare_extension(x.sqrt())  # culprit: passed_on_by_an_extension


def an_op_inside_the_function(x):
    return LogOfOwnRoot.apply(x)


def beside_a_nan_that_is_not_used(x):
    _unused = x.sqrt()
    return log(x)  # culprit: beside_a_nan_that_is_not_used


def garbage_read_by_an_op(x):
    return x + dirty_like(x)


def garbage_read_by_a_kernel(x):
    return TritonLog.apply(dirty_like(x))


def with_deterministic_algorithms(x):
    torch.use_deterministic_algorithms(True)
    try:
        return log(x) + 0  # culprit: with_deterministic_algorithms
    finally:
        torch.use_deterministic_algorithms(False)


def garbage_in_the_recording(x):
    """Which memory is handed out differs from run to run. This stands for a lucky replay."""
    new = torch.empty_like(x)  # culprit: garbage_in_the_recording
    if "UNLUCKY" in os.environ:
        return x + new.fill_(torch.nan)
    is_wholly_nan = new.isnan().all()
    return x + torch.where(is_wholly_nan, new, 0)


CASES = [
    a_function,
    a_functions_backward,
    triton_in_a_function,
    triton_in_place,
    triton_into_dirty_memory,
    a_bare_extension,
    an_extension_into_zeros,
    passed_on_by_a_function,
    passed_on_by_triton,
    passed_on_by_an_extension,
    an_op_inside_the_function,
    beside_a_nan_that_is_not_used,
    garbage_read_by_an_op,
    garbage_read_by_a_kernel,
    with_deterministic_algorithms,
]


def trace_each_case():
    import ranktrace
    from ranktrace._replay.agent.native_calls import NativeCallObserver
    from ranktrace._replay.watchers.nan_origin import NanOriginWatcher
    from ranktrace._tracer.runtime.attach import the_recorder

    found = {}
    with ranktrace.record("run", level="op"):
        recorder = the_recorder()
        nn.Linear(1, 1)(torch.ones(1))  # begins the step
        watcher = NanOriginWatcher()
        recorder.hooks.op_watchers.append(watcher)
        NativeCallObserver(recorder, watcher)
        for case in CASES:
            watcher.__init__()  # as for a new step
            origin = watcher.origin_of([case(-torch.ones(48, device=DEVICE))])
            found[case.__name__] = [origin.op, origin.how, origin.stack[0][1]]
        recorder.hooks.op_watchers.clear()
    print(json.dumps(found))


def train(case):
    torch.manual_seed(0)
    model = nn.Linear(8, 8, device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(4):
        output = model(torch.randn(6, 8, device=DEVICE))
        optimizer.zero_grad()
        (case(output) if step == 2 else output).mean().backward()
        optimizer.step()


if len(sys.argv) > 2:
    train(globals()[sys.argv[2]])
else:
    trace_each_case()
