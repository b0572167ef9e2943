"""A job on three ranks that goes wrong in step 2, in the way that its argument names."""

import os
import signal
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank, ending = dist.get_rank(), sys.argv[1]
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
impatient = dist.new_group(timeout=timedelta(seconds=5))
for step in range(4):
    x = torch.randn(8, 4)
    if step == 2 and ending == "crash" and rank == 1:
        x = x[:, :3]
    loss = model(x).square().mean()  # crash, kill
    if step == 2 and ending == "kill" and rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if step == 2 and ending == "mismatch":
        if rank == 0:
            dist.barrier(impatient)  # mismatch
        dist.all_reduce(loss.detach(), group=impatient)
    if step == 2 and ending == "deadlock":
        dist.recv(torch.empty(4), (rank - 1) % 3, group=impatient)  # deadlock
        dist.send(x[0], (rank + 1) % 3, group=impatient)
    if step == 2 and ending == "hang" and rank == 0:
        dist.all_reduce(loss.detach(), group=impatient)  # hang
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
