"""Trains on a GPU, or on a CPU that the recorder takes for one, in the ways that flags choose."""

import contextlib
import hashlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

from tests.devices import Gpu, StandIn

STEPS, QUIET_STEP = 12, 7  # a snapshot is taken in it
is_recorded = "ranktrace._tracer.runtime.attach" in sys.modules
gpu = Gpu() if sys.argv[1] == "cuda" else StandIn()
device, flags = gpu.device, sys.argv[2:]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16)
        self.hidden, self.head = nn.Linear(256, 128), nn.Linear(128, 4)
        self.dropout = nn.Dropout(0.1)

    def forward(self, images):
        features = self.norm(self.convolution(images)).flatten(1)
        return self.head(self.dropout(self.hidden(features).relu()))


if os.environ.get("HASTY"):  # no trace holds this variable
    torch.backends.cuda.matmul.allow_tf32 = True
torch.backends.cudnn.deterministic = True
torch.manual_seed(0)
model = net = Net().to(device, memory_format=torch.channels_last)
is_grouped = "RANK" in os.environ or "--one-rank" in flags
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    torch.manual_seed(1 + dist.get_rank())
elif is_grouped:
    dist.init_process_group(gpu.backend, store=dist.HashStore(), rank=0, world_size=1)
if "--fsdp" in flags:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh(device.type, (1,))
    model = fully_shard(net.to(memory_format=torch.contiguous_format), mesh=mesh)
elif is_grouped:
    model = nn.parallel.DistributedDataParallel(net)
if "--compile" in flags:
    model = torch.compile(model, backend="inductor" if device.type == "cuda" else "aot_eager")
has_amp = "--amp" in flags
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler(device.type, init_scale=256.0, enabled=has_amp)


def train():
    images = torch.randn(8, 3, 6, 6, device=device).to(memory_format=torch.channels_last)
    optimizer.zero_grad()
    with torch.autocast(device.type, torch.float16, enabled=has_amp):
        loss = model(images).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if is_grouped:
        dist.all_reduce(loss.detach().clone())
        dist.all_reduce(loss.detach().clone(), async_op=True).wait()


for step in range(STEPS):
    is_quiet = step == QUIET_STEP and "QUIET" in os.environ  # and so not in a replay
    with gpu.never_waited_for() if is_quiet else contextlib.nullcontext():
        train()
    if is_quiet or step == QUIET_STEP - 1:
        gpu.finish()

if "--graph" in flags:
    images, outputs = torch.ones(8, 3, 6, 6, device=device), []
    with torch.no_grad():
        gpu.finish()
        with gpu.side_stream():
            model.eval()(images)
        again = gpu.captured(lambda: outputs.append(model(images)))
        again()
        assert torch.allclose(outputs[0], model(images), atol=1e-3)

gpu.finish()
weights = (getattr(each, "to_local", each.detach)() for each in net.parameters())
print("evidence:", hashlib.sha256(repr([each.tolist() for each in weights]).encode()).hexdigest())
if is_grouped:
    dist.barrier()
    dist.destroy_process_group()
