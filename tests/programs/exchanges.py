"""DDP and FSDP2 in one step, with collectives of its own. It never seeds."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 4))


dist.init_process_group("gloo")
assert dist.get_backend() == "gloo"
scale = [torch.rand(()).item() + 1]
dist.broadcast_object_list(scale)
# Rank 0 would never get to the barrier if keeping the result meant waiting for it.
aside = dist.new_group(timeout=timedelta(seconds=120))
if dist.get_rank():
    dist.barrier(aside)
late = dist.all_reduce(shift := torch.rand(4), async_op=True)
if not dist.get_rank():
    dist.barrier(aside)
late.wait()
replicated = nn.parallel.DistributedDataParallel(network(), gradient_as_bucket_view=True)
sharded = fully_shard(network(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
models = [replicated, sharded]
optimizers = [torch.optim.Adam(model.parameters(), lr=0.01) for model in models]
for _ in range(9):
    batch = torch.randn(5, 4) * scale[0] + shift
    mean = batch.mean()
    dist.all_reduce(mean, async_op=True).wait()
    sharded(replicated(batch - mean)).square().mean().backward()
    for model, optimizer in zip(models, optimizers, strict=True):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # changes DDP's bucket in place
        optimizer.step()
    for optimizer in optimizers:
        optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
