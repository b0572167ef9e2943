"""Trains adapters on a frozen base under DDP: `adapters.py MEGABYTES STEPS`."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WIDTH = 1000  # a frozen layer has 4 MB


class AdaptedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
        self.down = nn.Linear(WIDTH, 2, bias=False)
        self.up = nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        return x + 0.1 * torch.tanh(self.base(x) + self.up(self.down(x)))


megabytes, steps = map(int, sys.argv[1:])
dist.init_process_group("gloo")
torch.manual_seed(0)
model = DistributedDataParallel(nn.Sequential(*[AdaptedLayer() for _ in range(megabytes // 4)]))
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
torch.manual_seed(1 + dist.get_rank())
for _ in range(steps):
    model(torch.randn(2, WIDTH)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
