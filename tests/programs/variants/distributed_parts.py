"""What the programs on several ranks have in common."""

import gc
import importlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def freeze_imports():
    """Each recording begins by looking at every live object, and most of those are torch's own."""
    importlib.import_module("torch._dynamo")  # the first optimizer would
    gc.freeze()


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), *middle, nn.Linear(12, 3))


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), lr=0.05, **options)


def batches(count, seed=RANK):
    generator = torch.Generator().manual_seed(100 + seed)
    for _ in range(count):
        x = torch.randn(8, 6, generator=generator)
        yield x, x[:, :3].sin()


def dataset(length=48):
    x = torch.randn(length, 6, generator=torch.Generator().manual_seed(7))
    return TensorDataset(x, x[:, :3].sin())


def train(model, optimizer, data):
    for x, y in data:
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= WORLD


def gradients(model):
    return [each.grad for each in model.parameters() if each.grad is not None]


def broadcast(model):
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
