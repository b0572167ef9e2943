"""Layers that keep their gradients and their fp8 scales where TransformerEngine's do."""

import torch
from torch import nn


class _RecipeState:
    """It has slots so that, as for a library's class, the search for variables stays out of it."""

    __slots__ = ("amax_history", "scale")

    def __init__(self):
        self.scale = torch.ones(1)
        self.amax_history = torch.ones(16)


class _FusedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight):
        ctx.inputs, ctx.weight = inputs, weight
        return inputs @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        ctx.weight.main_grad += gradient.T @ ctx.inputs
        return None, torch.full_like(ctx.weight, torch.nan)


class Linear(nn.Linear):
    """With `fuse_wgrad_accumulation` and delayed scaling."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs, bias=False)
        self.fp8_meta = {"scaling_fwd": _RecipeState()}

    def forward(self, inputs):
        state = self.fp8_meta["scaling_fwd"]
        outputs = _FusedLinear.apply(inputs / state.scale, self.weight)
        state.amax_history.copy_(state.amax_history.roll(1))
        state.amax_history[0] = inputs.abs().max()
        state.scale.copy_(state.amax_history.mean())
        return outputs


class DotProductAttention(nn.Identity):
    def __init__(self, attention_dropout):
        super().__init__()
        self.attention_dropout = attention_dropout
