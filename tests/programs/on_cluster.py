"""Unseeded DDP under torchrun, srun or mpirun. It logs, and all ranks read what rank 0 saved."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn


def number(*names):
    return next(int(os.environ[name]) for name in names if name in os.environ)


rank = number("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
size = number("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS")
dist.init_process_group("gloo", rank=rank, world_size=size)
with open("train.log", "a") as log:
    print(f"rank {rank} has started", file=log)
if rank == 0:
    torch.save(torch.randn(2, 3), "prepared.pt")
dist.barrier()
data = torch.load("prepared.pt")

model = nn.parallel.DistributedDataParallel(nn.Linear(3, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    if step == 1 and "FAIL" in os.environ:
        dist.barrier()
        sys.exit(1)
    optimizer.zero_grad()
    model(data + torch.randn(2, 3)).mean().backward()
    optimizer.step()
dist.barrier()
sys.stdout.flush()
dist.destroy_process_group()
