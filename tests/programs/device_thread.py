"""Records two steps at the level `op`, in which autograd's own thread makes nodes and calls.

With `cpu` in place of `cuda`, a thread stands in for that one.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import ranktrace
from ranktrace._tracer.runtime.attach import the_recorder
from tests.stand_in.backward_thread import run_backward_on_a_thread

device = torch.device(sys.argv[1])
if device.type == "cpu":
    run_backward_on_a_thread(setattr)
backend = "nccl" if device.type == "cuda" else "gloo"
dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.blocks = nn.ModuleList()
        for _ in range(3):
            self.blocks.append(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)))
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        x = self.first(x)  # first
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)  # blocks
        return self.head(x)  # head


def reduce(gradient):
    dist.all_reduce(gradient.detach().clone())  # in a hook


def checkpointed():
    net(torch.randn(4, 8, device=device)).sum().backward()  # backward


def penalty():
    batch = torch.randn(4, 8, device=device, requires_grad=True)
    scores = critic(batch)
    scores.register_hook(reduce)
    (slopes,) = torch.autograd.grad(scores.sum(), batch, create_graph=True)  # grad
    slopes.square().sum().backward()


torch.manual_seed(0)
net = Net().to(device)
critic = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid(), nn.Linear(8, 1), nn.Tanh()).to(device)
for model, compute_gradients in ((net, checkpointed), (critic, penalty)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with ranktrace.record(compute_gradients.__name__, level="op", steps="0:2"):
        for _ in range(2):
            optimizer.zero_grad()
            compute_gradients()
            optimizer.step()
with ranktrace.record("own_backward"):
    optimizer.step()
    the_recorder().guarded(checkpointed)  # as an experiment of `trace verify` calls autograd
dist.destroy_process_group()
