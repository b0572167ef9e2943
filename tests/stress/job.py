"""A launcher and two ranks that say on stdout, without the recorder's help, how far they are.

It is made to start quickly: the ranks are forked after one import of torch, and it uses neither
DDP nor an optimizer of torch's, which would import Dynamo.
"""

import multiprocessing.connection
import os
import random
import sys
import tempfile
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import nn


def say(who, what, number):
    os.write(1, f"{who} {what} {number}\n".encode())


class Momentum(torch.optim.Optimizer):
    def add_param_group(self, group):
        self.param_groups.append(self.defaults | group)

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
            weight.sub_(velocity.mul_(0.9).add_(weight.grad), alpha=self.defaults["lr"])


def train(rank, store):
    say(f"rank{rank}", "pid", os.getpid())
    patience = timedelta(seconds=30)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=patience)
    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    model.register_buffer("ballast", torch.zeros(4 << 20))  # so that a thread writes the snapshots
    optimizer = Momentum(model.parameters(), {"lr": 0.01})
    torch.default_generator.manual_seed(1 + rank)
    for step in range(int(sys.argv[1])):
        model.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
            weight.grad /= 2
        model.ballast[::1024] += 1
        optimizer.step()
        say(f"rank{rank}", "steps", step + 1)
    dist.destroy_process_group()


def launch(folder):
    """Like torchrun, it ends the other rank if one fails, and its own death ends neither."""
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=train, args=(rank, f"file://{folder}/store")) for rank in (0, 1)]
    for rank in ranks:
        rank.start()
    ended = multiprocessing.connection.wait([rank.sentinel for rank in ranks])
    first, second = sorted(ranks, key=lambda rank: rank.sentinel not in ended)
    first.join()
    second.join(1 if first.exitcode else None)
    second.terminate()
    second.join()
    return int(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    say("launcher", "pid", os.getpid())
    with tempfile.TemporaryDirectory() as temporary:
        status = launch(temporary)
    sys.stderr.flush()
    os._exit(status)  # unloading torch would take longer than the training
