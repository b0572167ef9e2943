"""A program as in a notebook: it makes its objects first, and records later, and twice."""

import json
import sys

import torch
import torch.distributed as dist
from torch import nn

import ranktrace

dist.init_process_group("gloo")
torch.manual_seed(0)
ddp = nn.parallel.DistributedDataParallel(nn.Linear(3, 1))
optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)


def step(model=ddp):
    optimizer.zero_grad()
    loss = model(torch.full((2, 3), 1.0 + dist.get_rank())).square().mean()
    ranktrace.log("loss", loss)
    loss.backward()
    optimizer.step()
    scheduler.step()


with ranktrace.pause():
    step()
    ranktrace.mark_step()
    ranktrace.declare_replicas(ddp, [0, 1])
was_idle = not any(name.startswith("ranktrace._") for name in sys.modules)

with ranktrace.record("paused"):
    step()
    with ranktrace.pause():
        step()
    with ranktrace.record("inner") as inner:
        step()
step()
with ranktrace.record("marked"):
    for number in range(4):
        step()
        if number % 2:
            ranktrace.log("rate", 0.25)
            ranktrace.mark_step()
with ranktrace.record("bypassed"):
    step(ddp.module)
with ranktrace.record("declared"):
    loose = nn.Linear(3, 1)
    ranktrace.declare_replicas(loose, [0, 1])
    loose.bias.data += dist.get_rank()
    optimizer = torch.optim.SGD(loose.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    step(loose)

errors = []
for output, options in [(None, {}), ("run", {"keep": "everything"})]:
    try:
        with ranktrace.record(output, **options):
            pass
    except ValueError as error:
        errors.append(str(error))
if dist.get_rank() == 0:
    print(json.dumps({"idle": was_idle, "inner": inner.name, "errors": errors}))
dist.barrier()
dist.destroy_process_group()
