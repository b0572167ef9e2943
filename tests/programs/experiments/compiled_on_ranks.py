"""Compiled code inside and around DDP and FSDP."""

import torch
import torch.distributed as dist
from harness import correct, faulty, main
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.programs.compiling import keeps_every_bit, mlp, rewriting, train, warm_up

RANKS = 2


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(16, 16)

    def forward(self, x):
        return x * torch.sigmoid(self.inner(x))  # culprit


def sharded(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    fully_shard(model[1], mesh=mesh)
    return fully_shard(model, mesh=mesh)


@faulty("compiled-differs-from-eager", says="arises in 1 (Gated)")
def wrong_backend_around_ddp():
    model = DistributedDataParallel(mlp(Gated()))
    train(model, torch.compile(model, backend=rewriting(torch.sigmoid, torch.tanh)))


@faulty("compiled-differs-from-eager", says="the output of FSDPGated")
def wrong_backend_in_a_sharded_block():
    model = mlp(Gated())
    model[1].compile(backend=rewriting(torch.sigmoid, torch.tanh))
    train(sharded(model), model)


@correct("compiled-differs-from-eager")
@keeps_every_bit
def inside_ddp():
    model = DistributedDataParallel(torch.compile(mlp(nn.BatchNorm1d(16)), backend="eager"))
    return train(model, model)


@correct("compiled-differs-from-eager")
@keeps_every_bit
def around_fully_shard():
    model = sharded(mlp(Gated()))
    return train(model, torch.compile(model, backend="eager"))


@correct("compiled-differs-from-eager")
@keeps_every_bit
def around_fsdp():
    model = FullyShardedDataParallel(
        mlp(Gated()), device_id=torch.device("cpu"), use_orig_params=True
    )
    return train(model, torch.compile(model, backend="eager"))


@correct("compiled-differs-from-eager", skipped="communicates with other ranks")
@keeps_every_bit
def collective_in_the_call():
    def centred(x):
        mean = x.mean(0)
        dist.all_reduce(mean)
        return x - mean / RANKS

    model = DistributedDataParallel(mlp())
    compiled = torch.compile(centred, backend="eager")
    return train(model, lambda x: model(compiled(x)))


warm_up()
main()
