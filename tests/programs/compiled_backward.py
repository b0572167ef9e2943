"""Calls autograd inside a compiled step, and prints how much Dynamo has compiled."""

import torch
from torch._dynamo.utils import counters

model = torch.nn.Linear(2, 2)


@torch.compile(backend="eager")
def step(batch):
    loss = model(batch).sum()
    torch.autograd.grad(loss, model.weight, retain_graph=True)
    loss.backward()


step(torch.ones(2, 2))
print(counters["frames"]["total"], len(counters["graph_break"]))
