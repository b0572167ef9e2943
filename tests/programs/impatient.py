"""Two ranks of DDP, which in their last step wait only 3 s for each other."""

import datetime
import sys

import torch
import torch.distributed as dist

from tests.two_ranks import join

device = join(sys.argv[1])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    optimizer.zero_grad()
    model(torch.randn(8, 4, device=device)).square().mean().backward()
    if step == 2:
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
    optimizer.step()
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=120))
dist.barrier()
dist.destroy_process_group()
