"""Two models for the tests of `trace verify`. The second has a wrong backward."""

import itertools
import sys

import torch
from torch import nn


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


torch.manual_seed(0)
models = [nn.Linear(4, 1), nn.Linear(4, 1)]
optimizers = [torch.optim.Adam(model.parameters(), 1e-2) for model in models]
for iteration in itertools.count():
    x = torch.randn(16, 4)
    for number in range(2 if iteration % 5 == 0 else 1):
        output = models[number](x)
        optimizers[number].zero_grad()
        (Square.apply(output) if number else output).sub(x[:, :1]).square().mean().backward()
        if "--never-steps" not in sys.argv:
            optimizers[number].step()
