"""One training with one global batch, in the layout that its argument names.

Each run is a good run for the others. tests/analyzer/rules/test_layouts.py judges them.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import RANK, WORLD, mlp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import ranktrace


def wrapped(model, layout):
    if layout in ("ddp", "zero"):
        return DistributedDataParallel(model)
    if layout == "fsdp1":
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    if layout == "tensor":
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        return parallelize_module(model, init_device_mesh("cpu", (WORLD,)), plan)
    return fully_shard(model) if layout == "fsdp2" else model


def train(layout, *, fault):
    torch.manual_seed(0)
    model = nn.Sequential(*mlp(), nn.LayerNorm(3))
    model[2].weight.requires_grad = not fault
    model = wrapped(model, layout)
    if layout == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    if layout == "resumed":
        state = torch.load("state.pt")
        for each, saved in zip((model, optimizer, scheduler), state, strict=True):
            each.load_state_dict(saved)
    for _ in range(5):
        x = torch.randn(16, 8)
        optimizer.zero_grad()
        x = x if layout == "tensor" else x.chunk(WORLD)[RANK]
        F.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
        optimizer.step()
        scheduler.step()
    if layout == "single":
        torch.save([each.state_dict() for each in (model, optimizer, scheduler)], "state.pt")


if "RANK" in os.environ:
    dist.init_process_group("gloo")
for name in sys.argv[1:]:
    for suffix in ("-frozen", "")[name == "resumed" :]:
        with ranktrace.record(name + suffix):
            train(name, fault=bool(suffix))
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
