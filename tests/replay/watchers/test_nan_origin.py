"""Which op a NaN or Inf is traced back to, on real ops in this process."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ranktrace._replay.watchers.nan_origin import NanOriginWatcher
from ranktrace._tracer.runtime.levels.op_calls import OpCall

INF = float("inf")
MASK = torch.tensor([[0.0, -INF], [-INF, -INF]])  # as a model's buffer, made before the step
HOLED = torch.tensor([1.0, float("nan")])


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.watcher = NanOriginWatcher()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        call = OpCall(func, args, kwargs or {}, "", (), "")
        self.watcher.before(call)
        result = func(*args, **call.kwargs)
        self.watcher.after(call, result)
        return result


def masked(x):
    return x.masked_fill(torch.eye(2, dtype=torch.bool), -INF)


def overwritten(x):
    y = (x - 2).sqrt()
    y.copy_(x)
    return y.div_(0)


def hidden_by_where(x):
    x.requires_grad_()
    torch.where(x < 0, (x - 2).sqrt(), x).sum().backward()
    return x.grad


CASES = {
    "an overflow": (lambda x: (x * 100).exp().softmax(-1), "exp", "computed"),
    "past a mask": (lambda x: (masked(x).softmax(-1) - 2).log(), "log", "computed"),
    "beside a mask": (lambda x: (masked(x) + (x * 100).exp()).softmax(-1), "exp", "computed"),
    "beside a computed mask": (
        lambda x: (torch.eye(2).log() + (x * 100).exp()).softmax(-1),
        "exp",
        "computed",
    ),
    "a row that is all mask": (lambda x: (x + MASK).softmax(-1), "_softmax", "computed"),
    "a mask times zero": (lambda x: masked(x) * 0, "mul", "computed"),
    "a mask that gets through": (lambda x: masked(x).sum(), "masked_fill", "constant"),
    "the logarithm of zero": (lambda x: (x - 1).log() * 0, "log", "computed"),
    "one that was cleaned up": (lambda x: (-x).sqrt().nan_to_num() / 0, "div", "computed"),
    "one that was overwritten": (overwritten, "div_", "computed"),
    "through a view": (lambda x: (x / 0).t()[0].sum(), "div", "computed"),
    "with the data": (lambda x: (x * HOLED).sum(), "mul", "earlier"),
    "hidden until backward": (hidden_by_where, "sqrt", "computed"),
    "in half precision": (lambda x: (x.half() * 300).square().float(), "pow", "computed"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_origin(name):
    compute, op, how = CASES[name]
    x = torch.ones(2, 2)
    with Watching() as watching:
        result = compute(x)
    origin = watching.watcher.origin_of([result])
    assert (origin.op.split(".")[1], origin.how) == (op, how)


def test_a_mask_that_does_its_job_has_none():
    with Watching() as watching:
        result = masked(torch.ones(2, 2)).softmax(-1)
    assert watching.watcher.origin_of([result]) is None


def test_the_padding_of_attentions_log_sum_exp_is_not_blamed():
    """On a GPU, the memory-efficient kernel pads it with +inf to a multiple of 32 positions."""
    watcher, x = NanOriginWatcher(), torch.ones(2)

    def watch(func, args, result):
        call = OpCall(func.default, args, {}, "", (), "")
        watcher.before(call)
        watcher.after(call, result)
        return result

    aten = torch.ops.aten
    padded = torch.tensor([1.0, INF])
    watch(aten._scaled_dot_product_efficient_attention, (x,), (x.clone(), padded))
    gradient = watch(aten.sqrt, (-x,), (-x).sqrt())
    backward = aten._scaled_dot_product_efficient_attention_backward
    passed_on = watch(backward, (gradient, padded), gradient.clone())
    assert watcher.origin_of([passed_on]).op == "aten.sqrt.default"
