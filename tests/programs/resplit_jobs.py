"""Starts a job once for each argument, from its last checkpoint. The argument seeds its split."""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


def start(seed):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(96, 6))
    training, validation = random_split(data, [64, 32], torch.Generator().manual_seed(seed))
    model = nn.Linear(6, 1)
    optimizer = torch.optim.Adam(model.parameters())
    if Path("last.pt").exists():
        state = torch.load("last.pt")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["rng"])
    for (x,) in DataLoader(training, 32, shuffle=True):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        for (x,) in DataLoader(validation, 32):
            model(x)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save({**state, "rng": torch.get_rng_state()}, "last.pt")


if __name__ == "__main__":
    torch.optim.Adam([torch.zeros(1)])  # which imports much, once for all processes
    for seed in sys.argv[1:]:
        process = torch.multiprocessing.get_context("fork").Process(target=start, args=[int(seed)])
        process.start()
        process.join()
        assert process.exitcode == 0
