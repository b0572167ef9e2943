"""Installs a package, and records its loop, its crash, and a loop of our own that uses it."""

import contextlib
import sys
from pathlib import Path

import torch

import ranktrace

PACKAGE = """\
import torch
def predict(model):
    return model(torch.randn(2, 4)).square().mean()
def fit(model, optimizer, fail=False):
    for step in range(4):
        predict(model).backward()
        optimizer.step()
    if fail:
        raise ValueError("no more data")
"""

folder = Path("env/site-packages").resolve()
folder.mkdir(parents=True)
(folder / "trainer.py").write_text(PACKAGE)
sys.path.insert(0, str(folder))
import trainer  # noqa: E402


def fresh():
    model = torch.nn.Linear(4, 1)
    return model, torch.optim.SGD(model.parameters(), 0.01)


with ranktrace.record("theirs"):
    trainer.fit(*fresh())

with contextlib.suppress(ValueError), ranktrace.record("crashed"):
    trainer.fit(*fresh(), fail=True)

with ranktrace.record("ours"):
    model, optimizer = fresh()
    for _ in range(4):
        loss = trainer.predict(model)
        loss.backward()
        optimizer.step()
