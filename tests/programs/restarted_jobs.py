"""Jobs that are stopped and then resumed by a new process, for `trace record`.

Each argument names a job, and what is wrong with its second start. Every start is an attempt.
"""

import os
import sys
from itertools import islice

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STOP, END = 4, 7


def start(mistake, path):
    torch.manual_seed(0)
    x = torch.randn(64, 4)
    loader = DataLoader(TensorDataset(x, x.flip(1)), 4)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.parameters())
    done = 0
    if os.path.exists(path):
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        done = STOP
        if "optimizer" in saved:
            optimizer.load_state_dict(saved["optimizer"])
    if mistake == "head":
        torch.manual_seed(1)
        model[1].reset_parameters()
    offset = 0 if mistake in ("rate", "optimizer") else done
    # The scheduler counts from 0 in each process, and its function adds the restored step.
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - (offset + step) / END)
    first = done - 2 if mistake == "data" and done else done
    for inputs, targets in islice(loader, first, first + END - STOP if done else STOP):
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    state = {"model": model.state_dict()}
    if mistake != "optimizer":
        state["optimizer"] = optimizer.state_dict()
    torch.save(state, path)


if __name__ == "__main__":
    torch.optim.Adam([torch.zeros(1)])  # which imports much, once for all processes
    for name in sys.argv[1:]:
        for _ in range(2):
            process = torch.multiprocessing.get_context("fork").Process(
                target=start, args=(name, f"{name}.pt")
            )
            process.start()
            process.join()
            assert process.exitcode == 0
