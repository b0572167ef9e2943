"""A recorded process's memory over many steps: `trace record benchmarks/memory.py`."""

import gc
import sys

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000

model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
loader = DataLoader(torch.randn(800, 16), batch_size=8, shuffle=True)
for epoch in range(1, STEPS // len(loader) + 1):
    for x in loader:
        optimizer.zero_grad()
        (model(x) - x[:, :1]).square().mean().backward()
        optimizer.step()
        scheduler.step()
    if epoch * len(loader) % (STEPS // 10) == 0:
        gc.collect()
        print(f"step {epoch * len(loader):>6}: {psutil.Process().memory_info().rss / 1e6:.1f} MB")
