"""Accumulation and zero gradients on two ranks: by hand, under DDP and under FSDP."""

import contextlib

import torch
import torch.distributed as dist
from harness import correct, faulty, main
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

RANKS = 2


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def batches(count):
    return torch.randn(count, 8, 4, generator=torch.Generator().manual_seed(dist.get_rank()))


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


@faulty("accumulated-gradient-altered", step=0)
def clips_inside_no_sync_too():
    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.Adam(model.parameters())
    for index, x in enumerate(batches(4)):
        with contextlib.nullcontext() if index % 2 else model.no_sync():
            model(x).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # culprit
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()


@faulty("accumulated-gradient-altered", step=0, remedy="Reduce them once")
def sums_over_the_ranks_after_each_micro_batch():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for index, x in enumerate(batches(4)):
        (model(x).square().mean() / 2).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)  # culprit
        if index % 2:
            for parameter in model.parameters():
                parameter.grad /= 2
            optimizer.step()
            optimizer.zero_grad()


@correct("accumulated-gradient-altered")
def averages_over_the_ranks_after_each_micro_batch():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for index, x in enumerate(batches(4)):
        model(x).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= 2
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()


@correct("accumulated-gradient-altered", "update-size-wrong", "update-goes-uphill")
def shards_accumulate_and_are_clipped_once():
    model = sharded(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for index, x in enumerate(batches(8)):
        model(x).square().mean().backward()
        if index % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()


@faulty("all-gradients-zero", step=0)
def every_shard_has_a_zero_gradient():
    model = sharded(mlp())
    optimizer = torch.optim.Adam(model.parameters())
    for x in batches(3):
        optimizer.zero_grad()
        (model(x).sign() - x[:, :2]).square().mean().backward()  # culprit
        optimizer.step()


@correct("all-gradients-zero", "layer-gradients-zero")
def rows_of_one_shard_are_never_looked_up():
    model = sharded(nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 2)))
    optimizer = torch.optim.Adam(model.parameters())
    for x in batches(12):
        optimizer.zero_grad()
        model(x.argmax(1)).square().mean().backward()
        optimizer.step()


main()
