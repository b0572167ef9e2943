"""Records runs for the tests of single samples, and prints how often the dataset was called."""

import json
from collections import Counter
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset

import ranktrace
from ranktrace._tracer.runtime.samples import model_inputs

calls = Counter()


class Rows(Dataset):
    def __init__(self, count):
        self.rows = torch.randn(count, 6)

    def __len__(self):
        calls["len"] += 1
        return len(self.rows)

    def __getitem__(self, index):
        calls["getitem"] += 1
        return self.rows[index]


def train(training, validation, steps, batch_size=2):
    model = nn.Linear(6, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = iter(DataLoader(training, batch_size, shuffle=True))
    for _ in range(2):
        for _ in range(steps // 2):
            model(next(batches)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            model(next(iter(DataLoader(validation, 32))))


def short():
    torch.manual_seed(0)
    calls.clear()
    data, _unread = Rows(64), Rows(16)
    train(Subset(data, range(32)), Subset(data, range(32, 64)), steps=4)
    return {**calls, "drawn": torch.rand(()).item()}


class SlowCopies(model_inputs.HostCopies):
    """Arrives late, as a device's copies do."""

    queries = 0

    def ready(self):
        self.queries += 1
        return self.queries > 5


results = {"plain": short()}
with ranktrace.record("short"):
    results["recorded"] = short()
with ranktrace.record("late"), mock.patch.object(model_inputs, "HostCopies", SlowCopies):
    short()
with ranktrace.record("long"):
    large = Rows(100_000)
    train(large, large, steps=260)
print(json.dumps(results))
