"""Custom Functions with Triton kernels, which torch's dispatcher does not see."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from harness import correct, faulty, main
from torch import nn

RANKS = 1
BLOCK = tl.constexpr(256)


@triton.jit
def silu_kernel(x, out, count):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < count).to(tl.float32)
    tl.store(out + at, value * tl.sigmoid(value), at < count)


@triton.jit
def silu_backward_kernel(x, gradient, out, count, second_term):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < count).to(tl.float32)
    gate = tl.sigmoid(value)
    slope = gate + second_term * value * gate * (1 - gate)
    tl.store(out + at, tl.load(gradient + at, at < count) * slope, at < count)


def launch(kernel, *tensors, extra=()):
    out = torch.empty_like(tensors[0])
    kernel[(triton.cdiv(out.numel(), BLOCK.value),)](*tensors, out, out.numel(), *extra)
    return out


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return launch(silu_kernel, x)

    @staticmethod
    def backward(ctx, gradient):
        return launch(silu_backward_kernel, *ctx.saved_tensors, gradient.contiguous(), extra=[1.0])


class SiluMissingATerm(Silu):
    @staticmethod
    def backward(ctx, gradient):  # culprit
        return launch(silu_backward_kernel, *ctx.saved_tensors, gradient.contiguous(), extra=[0.0])


def train(function, has_autocast=False):
    model = nn.ModuleList([nn.Linear(16, 64), nn.Linear(64, 4)])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(6):
        inputs, labels = 3 * torch.randn(32, 16), torch.randint(4, (32,))
        with torch.autocast("cpu", torch.bfloat16, enabled=has_autocast):
            loss = F.cross_entropy(model[1](function.apply(model[0](inputs))), labels)  # culprit
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@correct("wrong-custom-backward", "wrong-gradient", "samples-mix")
def right_backward():
    train(Silu)


@correct("wrong-custom-backward", "wrong-gradient")
def right_backward_in_bfloat16():
    train(Silu, has_autocast=True)


@faulty("wrong-custom-backward")
def backward_misses_a_term():
    train(SiluMissingATerm)


@faulty("wrong-custom-backward")
def backward_misses_a_term_in_bfloat16():
    train(SiluMissingATerm, has_autocast=True)


main()
