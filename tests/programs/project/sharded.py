"""Trains under FSDP2, and saves the whole weights that each step left."""

import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 33), nn.Tanh(), nn.Linear(33, 4))
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
torch.manual_seed(1 + dist.get_rank())
weights = []
for _ in range(3):
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    weights.append(model[0].weight.full_tensor().detach().numpy())
if dist.get_rank() == 0:
    np.save(sys.argv[1], weights)
dist.barrier()
dist.destroy_process_group()
