"""Trains on a stand-in for a GPU that has no kernel, with the faults that the arguments name."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ranktrace._tracer.fingerprint import operators
from tests.devices import StandIn

STEPS, FAULTY_STEP = 70, 20
faults, rank = sys.argv[1:], int(os.environ.get("RANK", 0))
StandIn(has_kernel="mixed" in faults and rank == 0)
slow_reads, fingerprint = [], operators.fingerprint
operators.fingerprint = lambda *arguments: slow_reads.append(step) or fingerprint(*arguments)

step = 0
torch.manual_seed(0)
model = net = nn.Sequential(nn.Linear(130, 130), nn.Tanh(), nn.Linear(130, 1))
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
torch.manual_seed(1 + rank)
inputs = torch.randn(8 * STEPS, 130)
loader = DataLoader(TensorDataset(inputs, inputs.mean(1, keepdim=True)), 4, shuffle=True)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

for number, (x, y) in enumerate(loader):
    step = number // 2
    loss = nn.functional.mse_loss(model(x), y) / 2
    if step == FAULTY_STEP and "nan" in faults:
        loss = loss * torch.nan
    loss.backward()
    if number % 2:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if step == FAULTY_STEP and "drift" in faults and rank == 1:
        net[0].weight.data[0, 0] += 0.5

if rank == 0:
    print("evidence:", ",".join(map(str, sorted(set(slow_reads)))) or "none")
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
