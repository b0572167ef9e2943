"""Trains TransformerEngine's layers without Megatron, with the attention dropout that is given."""

import os
import sys

import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from torch import nn

ranks = int(os.environ.get("WORLD_SIZE", "1"))
if ranks > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(te.Linear(8, 8), te.DotProductAttention(float(sys.argv[1])))
weight = model[0].weight
weight.main_grad = torch.zeros_like(weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(1 + int(os.environ.get("RANK", "0")))
for _ in range(12):
    inputs = torch.randn(4, 8)
    (model(inputs) - inputs).square().mean().backward()
    if ranks > 1:
        dist.all_reduce(weight.main_grad)
    weight.grad = weight.main_grad / ranks
    optimizer.step()
    optimizer.zero_grad()
    weight.main_grad.zero_()
if ranks > 1:
    dist.barrier()
    dist.destroy_process_group()
