"""Reads its settings before torch is imported, and trains in a child, as under mp.spawn."""

import json
import multiprocessing
import os
import tomllib
import traceback
from pathlib import Path

import yaml


def train(settings, width):
    import torch

    assert len(settings["db"]["password"]) == 6
    model = torch.nn.Linear(width, 1)
    optimizer = torch.optim.SGD(model.parameters(), settings["optim"]["lr"])
    progress = json.loads(Path("progress.json").read_text())
    for step in range(4):
        model(torch.randn(2, width)).square().mean().backward()
        optimizer.step()
        if settings["clear"]:
            optimizer.zero_grad()
        Path("metrics.json").write_text(json.dumps({"step": step}))
        Path("metrics.json").read_text()
    Path("draft").write_text(json.dumps({"runs": progress["runs"] + 1}))
    os.replace("draft", "progress.json")


if __name__ == "__main__":
    with open("settings.yaml") as text:
        settings = yaml.safe_load(text)
    with Path("model.toml").open("rb") as binary:
        width = tomllib.load(binary)["width"]
    for path in ["credentials.json", "rows.json", *Path("notes").iterdir()]:
        json.loads(Path(path).read_text())
    try:
        Path("missing.json").read_text()
    except FileNotFoundError:
        traceback.print_exc()
    child = multiprocessing.get_context("spawn").Process(target=train, args=(settings, width))
    child.start()
    child.join()
    raise SystemExit(child.exitcode)
