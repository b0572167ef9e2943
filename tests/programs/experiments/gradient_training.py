"""The training loop and layers that the programs of the Gradient experiments share."""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

STEPS = 5
WIDTH = 8


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(middle):
    """A model with weights before and after a layer or a function."""
    middle = middle if isinstance(middle, nn.Module) else Lambda(middle)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), middle, nn.Linear(WIDTH, 3))


def batches(shape=(16, WIDTH)):
    rank = dist.get_rank() if dist.is_initialized() else 0
    generator = torch.Generator().manual_seed(1 + rank)
    for _ in range(STEPS):
        x = torch.randn(shape, generator=generator)
        yield x, x[..., :3].tanh() + 0.1 * torch.randn((*shape[:-1], 3), generator=generator)


def train(model, *, loss_of=F.mse_loss, autocast=False, shape=(16, WIDTH)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in batches(shape):
        optimizer.zero_grad()
        with torch.autocast("cpu") if autocast else contextlib.nullcontext():
            loss = loss_of(model(x), y)
        loss.backward()
        optimizer.step()
