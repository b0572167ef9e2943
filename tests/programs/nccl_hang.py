"""Rank 1 does not come to step 3's all-reduce, until the timeout ends the job.

With `host` it never makes the call. With `device` it does, but its GPU is stuck in earlier work.
"""

import datetime
import os
import sys
import time

import torch
import torch.distributed as dist

from tests.two_ranks import join

os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "100"  # or NCCL takes a minute to abort
device = join(sys.argv[1])
model = torch.nn.Linear(4, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    optimizer.zero_grad()
    loss = model(torch.randn(8, 4, device=device)).square().mean()
    loss.backward()
    if step == 3:
        loss.item()
        # Only now, since the first steps compile a kernel. Rank 0 is the first to give up.
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=4 + 60 * dist.get_rank()))
    if step == 3 and dist.get_rank() == 1:
        if sys.argv[2] == "host":
            time.sleep(60)
        torch.cuda._sleep(30_000_000_000)
    dist.all_reduce(loss.detach())  # hangs
    optimizer.step()
    loss.item()
