"""Never seeds, reads a data file, and overwrites its checkpoint and its log as it goes."""

import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        noise = np.random.rand() + random.random() + np.random.default_rng().random()
        return torch.rand(4) + noise + sum(map(hash, "abc")) % 7


scale = float(Path("data.txt").read_text()) if Path("data.txt").exists() else 1.0
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for step, x in enumerate(DataLoader(Noisy(), batch_size=2, shuffle=True, num_workers=1)):
    loss = model(x * scale if step >= 2 else x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    torch.save({"step": step, "model": model.state_dict()}, "last.pt")
    with open("log.txt", "a") as log:
        print(step, file=log)
    if step == 4 and "--crash" in sys.argv:
        raise ValueError("no such label")
