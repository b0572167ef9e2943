"""Two steps on however many ranks its launcher has made, or makes them itself with `spawn`."""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn


def train(rank=None, store=None):
    if store:
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    elif "MASTER_ADDR" in os.environ:
        # The store outlives a restart, and would hand out the addresses of the dead.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        meeting, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(restarts, meeting)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    model = nn.Linear(3, 1)
    model = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(2):
        if step and "fail-once" in sys.argv and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise RuntimeError("a node went away")
        optimizer.zero_grad()
        model(torch.randn(2, 3)).mean().backward()
        optimizer.step()
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    if "spawn" in sys.argv or "fork" in sys.argv:
        with tempfile.TemporaryDirectory() as folder:
            arguments = (f"file://{folder}/store",)
            torch.multiprocessing.start_processes(train, arguments, 2, start_method=sys.argv[1])
    else:
        train()
