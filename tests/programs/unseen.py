"""Small trainings of which the recorder sees only a part, each recorded into a run of its own."""

import contextlib
import gc
import sys
import tempfile
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import ranktrace

TEXTS = [f"secret words {number:03}" for number in range(16)]


class Reader(nn.Linear):
    def forward(self, texts):
        return super().forward(torch.tensor([list(text.encode())[-4:] for text in texts]) / 100)


def train(batches, around_update=contextlib.nullcontext):
    model = Reader(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in batches:
        with around_update():
            optimizer.zero_grad()
            model(list(batch["text"])).square().mean().backward()
            optimizer.step()


def texts(shift=0):
    folder = tempfile.TemporaryDirectory()
    with folder:
        rows = [{"text": text, "folder": folder.name} for text in TEXTS[shift:] + TEXTS[:shift]]
    train(DataLoader(rows, 4))


def unreadable_batches():
    class Stream(IterableDataset):
        def __iter__(self):
            for text in TEXTS[:5]:
                yield {"text": iter([text]), "weight": torch.ones(2)}

    train(DataLoader(Stream(), None))


def paused_throughout():
    train(DataLoader([{"text": text} for text in TEXTS], 4), ranktrace.pause)


def softmax_twice(failing_probe, function):
    model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    probe = sys.modules[f"ranktrace._tracer.probes.{failing_probe}"]
    with mock.patch.object(probe, function, side_effect=RuntimeError("injected")):
        for x, y in DataLoader([(torch.randn(4), index % 3) for index in range(24)], 8):
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()  # and no zero_grad()


PROGRAMS = {
    "texts": texts,
    "texts_again": texts,
    "other_texts": lambda: texts(shift=1),
    "unreadable_batches": unreadable_batches,
    "paused_throughout": paused_throughout,
    "loader_probe_fails": lambda: softmax_twice("data", "loader_facts"),
    "forward_probe_fails": lambda: softmax_twice("modules", "_autocast_dtype"),
}
for name, program in PROGRAMS.items():
    gc.freeze()  # or each recording would search all that the imports have made
    torch.manual_seed(0)
    with ranktrace.record(name):
        program()
