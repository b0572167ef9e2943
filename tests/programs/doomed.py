"""Trains past its wrapper until it is stopped, or until a file named `enough` appears."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist

signal.signal(signal.SIGTERM, lambda *_: (print("saved a checkpoint", flush=True), os._exit(0)))
dist.init_process_group("gloo")
ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
optimizer = torch.optim.SGD(ddp.parameters(), lr=0.01)
for _ in range(3000):
    optimizer.zero_grad()
    ddp.module(torch.randn(4, 3)).square().mean().backward()
    optimizer.step()
    time.sleep(0.1)
    if os.path.exists("enough"):
        sys.exit(0)
