"""Goes NaN in step 4 on a device, in the way that a case chooses: weights_before_nan.py DEVICE CASE

It records itself into `run`, and saves the trained weights of that step's start as `expected.npz`.
"""

import contextlib
import os
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import ranktrace
from tests.devices import Gpu, StandIn

NAN_STEP = 4
device_type, case = sys.argv[1:3]
if "no-kernel" in case:
    os.environ["PYTHON_RANKTRACE_TRITON"] = "0"
gpu = Gpu() if device_type == "cuda" else StandIn()
device = gpu.device


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Conv2d(3, 3, 1, device=device).requires_grad_(False)
        self.convolution = nn.Conv2d(3, 4, 2, device=device).to(memory_format=torch.channels_last)
        flat = torch.randn(9, dtype=torch.bfloat16, device=device)
        self.unaligned = nn.Parameter(flat[3:7])
        self.head = nn.Linear(4, 5, device=device)

    def forward(self, images):
        features = self.convolution(self.frozen(images)).mean((2, 3))
        return self.head(features * self.unaligned)


def train(step):
    if case == "second-optimizer":  # as in a GAN, another update comes first within the step
        critic_optimizer.zero_grad()
        critic(torch.ones(2, device=device)).sum().backward()
        critic_optimizer.step()
    if case == "closure":
        optimizer.step(lambda: compute_gradients(step))
        return
    compute_gradients(step)
    if step == NAN_STEP and case == "assert":
        gpu.fail()
        gpu.finish()
    if case == "no-kernel-in-time":
        gpu.finish()  # as `loss.item()` or a GradScaler would
    optimizer.step()


def compute_gradients(step):
    loss = model(torch.randn(2, 3, 4, 4, device=device)).square().mean()
    is_bad = step == NAN_STEP and case != "healthy"
    if case in ("gradient", "closure"):
        loss = loss + (model.unaligned.float() * 0 + (0 if is_bad else 1)).sqrt().sum()
    else:
        loss = loss * (torch.nan if is_bad else 1)
    optimizer.zero_grad()
    (scaler.scale(loss) if case == "scaler" else loss).backward()


def save_trained_weights():
    weights = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            weights[name] = parameter.detach().float().cpu().numpy()
    np.savez("expected.npz", **weights)


if case == "sharded":
    dist.init_process_group("gloo")
torch.manual_seed(0)
ending = contextlib.suppress(RuntimeError) if case == "assert" else contextlib.nullcontext()
with ending, ranktrace.record("run", snapshot_every=0 if case == "no-snapshots" else 1000):
    model = Net()
    if case == "scaler":
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0)
    if case == "second-optimizer":
        critic = nn.Linear(2, 1, device=device)
        critic_optimizer = torch.optim.SGD(critic.parameters(), lr=0.1)
    if case == "sharded":
        from torch.distributed.fsdp import fully_shard

        model.to(torch.float32, memory_format=torch.contiguous_format)
        fully_shard(model.head)
        fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(NAN_STEP):
        if step == 1 and case == "unfrozen":
            model.frozen.requires_grad_(True)
        if step == 1 and case == "moved":
            model.head.weight.data = model.head.weight.detach().clone()
        train(step)
        gpu.finish()
    if case != "sharded":
        save_trained_weights()
    may_wait = case in ("no-kernel-in-time", "assert")
    with contextlib.nullcontext() if may_wait else gpu.never_waited_for():
        train(NAN_STEP)
        train(NAN_STEP + 1)
    gpu.finish()
    assert bool(model.unaligned.isnan().all()) == (case != "healthy")
if case == "sharded":
    dist.barrier()
    dist.destroy_process_group()
