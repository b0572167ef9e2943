"""Seeded trials, each a run of its own, in which one bit flips on one rank: `flips.py FIRST END`.

`trials.json` says what each one flipped. The flip goes through memory, with no torch operation.
"""

import ctypes
import json
import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import ranktrace

STEPS = 3
# Those under DDP, and those in which the program itself all-reduces the gradients.
WRAPPED, BY_HAND = ("weight", "gradient", "buffer"), ("received", "arriving")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(6, 20), nn.Linear(20, 3)
        self.register_buffer("centre", torch.zeros(20))

    def forward(self, x):
        return self.outer(torch.tanh(self.inner(x) - self.centre))


def draw_trial(seed):
    draw = random.Random(seed)
    target = (WRAPPED + BY_HAND)[seed % 5]
    parameters = ["inner.weight", "inner.bias", "outer.weight", "outer.bias"]
    return {
        "target": target,
        "tensor": "centre" if target == "buffer" else draw.choice(parameters),
        "step": draw.randrange(STEPS),
        "rank": draw.randrange(dist.get_world_size()),
        "place": draw.random(),
        "bit": draw.randrange(32),
        "kept": seed % 4 == 0,
    }


def train(seed, trial):
    def flip(target, name, tensor):
        here = {"target": target, "tensor": name, "step": step, "rank": dist.get_rank()}
        if here.items() <= trial.items():
            address = tensor.data_ptr() + 4 * int(trial["place"] * tensor.numel())
            ctypes.c_uint32.from_address(address).value ^= 1 << trial["bit"]

    torch.manual_seed(seed)
    model = net = Net()
    if trial["target"] in WRAPPED:
        model = nn.parallel.DistributedDataParallel(net, broadcast_buffers=False)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
    torch.manual_seed(1000 * seed + dist.get_rank())
    for step in range(STEPS):  # noqa: B007
        x = torch.randn(8, 6)
        net.centre.normal_(std=0.1)
        dist.broadcast(net.centre, 0)
        flip("buffer", "centre", net.centre)
        for name, weight in net.named_parameters():
            flip("weight", name, weight)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x[:, :3]).backward()
        for name, weight in net.named_parameters():
            if trial["target"] in BY_HAND:
                work = dist.all_reduce(weight.grad, async_op=True)
                while not work.is_completed():
                    time.sleep(1e-4)
                flip("arriving", name, weight.grad)
                work.wait()
                flip("received", name, weight.grad)
            flip("gradient", name, weight.grad)
        optimizer.step()


dist.init_process_group("gloo")
trials = {seed: draw_trial(seed) for seed in range(*map(int, sys.argv[1:]))}
for seed, trial in trials.items():
    keep = "weights,grads" if trial["kept"] else None
    with ranktrace.record(f"trial{seed}", keep=keep, snapshot_every=0):
        train(seed, trial)
if dist.get_rank() == 0:
    Path("trials.json").write_text(json.dumps(trials))
dist.barrier()
dist.destroy_process_group()
