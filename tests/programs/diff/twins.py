"""One training and its twins, which each differ in one way. Each argument names one, and its run.

`resumed-X` goes on from the checkpoint of `whole`, and restores all but X. `stopped` ends with it.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ranktrace

STEPS, SAVED_AFTER = 8, 3


class Squash(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return torch.tanh(x) * self.gain


def train(name):
    rank = dist.get_rank() if dist.is_initialized() else 0
    data = torch.randn(96, 8, generator=torch.Generator().manual_seed(rank))
    if name == "data":
        data[20] += 1
    torch.manual_seed(1 if name == "weights" else 0)
    gain = {"gain": 1.01, "rounding": 1 + 2**-22, "noise": 1 - 2**-22}.get(name.split("-")[0], 1.0)
    model = net = nn.Sequential(nn.Linear(8, 16), Squash(gain), nn.Dropout(0.2), nn.Linear(16, 1))
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.02 if name == "rate" else 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    parts = {"model": net, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    torch.manual_seed(3 if name == "dropout" else 2)
    start = position = 0
    if name.startswith("resumed"):
        saved, omitted = torch.load("checkpoint.pt"), name.removeprefix("resumed-")
        for key, part in parts.items():
            if key != omitted:
                part.load_state_dict(saved[key])
        if omitted != "rng":
            torch.set_rng_state(saved["rng"])
        start = SAVED_AFTER + 1
        position = 0 if omitted == "data" else start
    batches = iter(DataLoader(TensorDataset(data[8 * position :]), 8, generator=torch.Generator()))
    for step in range(start, SAVED_AFTER + 1 if name == "stopped" else STEPS):
        (x,) = next(batches)
        if name != "reordered":
            optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), x[:, :1])
        if name == "reordered":
            optimizer.zero_grad()
        scaler.scale(loss).backward()
        if name == "hasty":
            scheduler.step()
        scaler.step(optimizer)
        scaler.update()
        if name != "hasty":
            scheduler.step()
        if name == "validated" and step == 2:
            with torch.no_grad():
                net.eval()(data)
            net.train()
        if name == "parted" and step == 1 and rank == 1:
            net[0].weight.data.mul_(1.1)
        if name in ("whole", "stopped", "parted") and step == SAVED_AFTER and rank == 0:
            state = {key: part.state_dict() for key, part in parts.items()}
            torch.save({**state, "rng": torch.get_rng_state()}, "checkpoint.pt")


if "RANK" in os.environ:
    dist.init_process_group("gloo")
for name in sys.argv[1:]:
    level = name.split("-")[-1]
    with ranktrace.record(name, level=level if level in ("module", "op") else None):
        train(name)
    if dist.is_initialized():
        dist.barrier()
if dist.is_initialized():
    dist.destroy_process_group()
