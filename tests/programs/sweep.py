"""Five trainings at once: two on two ranks each, one with a NaN, one that raises and one killed."""

import multiprocessing
import os
import signal

import torch
import torch._dynamo  # which optimizers import, and which would take each child seconds
import torch.distributed as dist
from torch import nn


def train(steps, fault=None, rank=None):
    torch.manual_seed(0)
    model = nn.Linear(8, 1)
    if rank is not None:
        store = dist.FileStore(f"store{steps}", 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        model = nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(1 + rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        inputs = torch.randn(16, 8)
        if fault == "nan" and step == 2:
            inputs[0, 0] = float("nan")
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs[:, :1]).backward()
        optimizer.step()
    if fault == "raise":
        raise ValueError("this trial fails")
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
trials = [(5, None, 0), (6, None, 1), (6, None, 0), (5, None, 1)]
trials += [(4, "nan"), (3, "raise"), (2, "kill")]
children = [multiprocessing.get_context("fork").Process(target=train, args=each) for each in trials]
for child in children:
    child.start()
for child in children:
    child.join()
