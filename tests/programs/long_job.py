"""Keeps state wherever real loops do, so that a replay from a snapshot has to find all of it."""

import copy
import random
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

WORKERS = "--workers" in sys.argv
HIDDEN = "--hidden" in sys.argv


class Samples(Dataset):
    def __init__(self):
        self.values = torch.randn(46, 4)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index] + (np.random.rand() if WORKERS else 0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
        self.head = nn.Linear(8, 4)
        self.calls, self.carried = 0, torch.zeros(8)

    def forward(self, x):
        self.calls += self.training
        hidden = self.body(x) + self.carried + random.random() / (1 + self.calls)
        self.carried = hidden.detach().mean(0)
        return {"prediction": self.head(hidden)}


class Average:
    def __init__(self, model):
        self.model = copy.deepcopy(model)

    @torch.no_grad()
    def update(self, model):
        for ours, theirs in zip(self.model.parameters(), model.parameters(), strict=True):
            ours.lerp_(theirs, 0.1)


def main():
    torch.manual_seed(time.time_ns() % 2**31)
    model, noise = Net(), np.random.default_rng()
    average = Average(model)
    loader = DataLoader(Samples(), batch_size=4, shuffle=True, num_workers=int(WORKERS))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=5)
    smoothed, step, history = 1.0, 0, [1.0]
    for _ in range(4):
        model.train()
        for x in loader:
            target = x + float(noise.normal()) + average.model.head.bias.detach()
            loss = (model(x)["prediction"] - target).square().mean() / smoothed
            optimizer.zero_grad()
            scaler.scale(loss * (history[len(history) // 2] if HIDDEN else 1)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            average.update(model)
            smoothed = 0.9 * smoothed + 0.1 * loss.item()
            history.append(smoothed)
            step += 1
        scheduler.step()
        model.eval()
        with torch.no_grad():
            model(loader.dataset.values)


main()
