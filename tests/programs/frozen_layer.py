"""Two runs that differ only in whether the first weight is trained."""

import torch
from torch import nn

import ranktrace

for name in ("trained", "frozen"):
    with ranktrace.record(name):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        model[0].weight.requires_grad_(name == "trained")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
