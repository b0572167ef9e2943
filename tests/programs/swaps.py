"""Converts a model by `swap_tensors` after backward passes, as torch does for every DTensor."""

import torch
from torch import nn

import ranktrace

torch.__future__.set_swap_module_params_on_conversion(True)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
batch = torch.ones(2, 4)

with ranktrace.record("run"):
    for _ in range(3):
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
        torch.utils.swap_tensors(batch, torch.randn(2, 4))
        model.double().float()
    model(batch).sum().backward()
print(model.double().weight.grad.dtype)
