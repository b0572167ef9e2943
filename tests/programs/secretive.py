"""Trains on a secret of its command line, and quotes its secrets wherever a program might."""

import argparse
import os
import warnings

import torch

import ranktrace

parser = argparse.ArgumentParser()
parser.add_argument("--hub-token")
parser.add_argument("--data")
parser.add_argument("--max-tokens", type=int)
parser.add_argument("unnamed")
options = parser.parse_args()
key = os.environ.pop("SERVICE_API_KEY", "")

torch.manual_seed(sum((options.hub_token + options.data + options.unnamed).encode()))
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD([{"params": model.parameters(), "note": options.data}], lr=0.1)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
schedule.options = vars(options) | {"other": key}
warnings.warn(f"logging in with {key}", stacklevel=1)
for _ in range(7):
    loss = model(torch.randn(8, 4)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    ranktrace.log(f"loss of {options.hub_token}", loss)
raise RuntimeError(f"cannot upload: {options}")
