"""Resumes by itself from the newest checkpoint, and trains until the step that STOP names."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

folder, overwrites = Path("checkpoints"), "--overwrite" in sys.argv
folder.mkdir(exist_ok=True)
if "DOWNLOAD" in os.environ:
    Path("downloaded.csv").write_text("1")
scale = float(Path("downloaded.csv").read_text()) if "--downloads" in sys.argv else 1.0
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
first = 0
if found := sorted(folder.glob("*.pt")):
    state = torch.load(found[-1])
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    first = state["step"]
for step in range(first, int(os.environ.get("STOP", "12"))):
    optimizer.zero_grad()
    model(torch.randn(2, 4) * scale).square().mean().backward()
    optimizer.step()
    if step % 2:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
        torch.save(state, folder / ("last.pt" if overwrites else f"step_{step + 1:03}.pt"))
