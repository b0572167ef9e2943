"""What a snapshot of a large model costs: `python -m benchmarks.snapshots trained --device cuda`.

`trained` is a model under AdamW, all of whose state changes. `frozen` is a frozen base with
adapters. Snapshots are taken as by default, but a fixed number of steps apart. For each, the result
has the time by which the steps up to the next one took longer than as many ordinary steps.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
from torch import nn

import ranktrace
from ranktrace._tracer.fingerprint import downloads
from ranktrace._tracer.probes import snapshots

WIDTH, HIDDEN, ADAPTER_WIDTH = 2048, 5504, 16  # as in language models, no power of two
SNAPSHOTS = 3


class Block(nn.Module):
    """A feed-forward block with an adapter."""

    def __init__(self, is_frozen: bool) -> None:
        super().__init__()
        self.base = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))
        self.base.requires_grad_(not is_frozen)
        down = nn.Linear(WIDTH, ADAPTER_WIDTH, bias=False)
        self.adapter = nn.Sequential(down, nn.Linear(ADAPTER_WIDTH, WIDTH, bias=False))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = x + 0.1 * self.base(x) + self.adapter(x)
        return result


def measure(options: argparse.Namespace, run: Path) -> dict[str, Any]:
    """Train with snapshots, and return what they cost."""
    is_frozen = options.model == "frozen"
    block_bytes = 2 * WIDTH * HIDDEN * 4 * (1 if is_frozen else 3)  # AdamW has two moments
    blocks = max(round(options.gigabytes * 1e9 / block_bytes), 1)
    with torch.device(options.device):
        model = nn.Sequential(*[Block(is_frozen) for _ in range(blocks)])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)

    seconds = []
    memory = []
    every = options.every
    with (
        mock.patch.object(snapshots._SnapshotSchedule, "_interval", return_value=every),
        ranktrace.record(run),
    ):
        for _ in range((SNAPSHOTS + 1) * every - 1):
            began = time.perf_counter()
            loss = model(torch.randn(options.batch, WIDTH, device=options.device)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            seconds.append(time.perf_counter() - began)
            memory.append(psutil.Process().memory_info().rss)

    ordinary = statistics.median(seconds[every // 2 : every - 1])
    # A snapshot begins as the step before it ends.
    periods = [seconds[start : start + every] for start in range(every - 1, len(seconds), every)]
    return {
        "model": options.model,
        "state_gb": round(blocks * block_bytes / 1e9, 2),
        "step_seconds": round(ordinary, 4),
        "added_seconds": [round(sum(each) - len(each) * ordinary, 3) for each in periods],
        "longest_step_seconds": [round(max(each), 3) for each in periods],
        "pinned_gb": round(downloads.pinned_bytes() / 1e9, 2),
        "added_memory_gb": round((max(memory[every - 2 :]) - memory[every - 2]) / 1e9, 2),
        "kept_snapshots": len(list(run.glob("rank0.tensors/snapshot-*.h5"))),
        "disk_gb": round(sum(path.stat().st_size for path in run.rglob("*.h5")) / 1e9, 2),
    }


def main() -> None:
    """Print the result as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["trained", "frozen"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--gigabytes", type=float, default=3, help="of state")
    parser.add_argument("--batch", type=int, default=4096, help="rows")
    parser.add_argument("--every", type=int, default=64, help="steps between snapshots")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(options, Path(folder, "run"))))


if __name__ == "__main__":
    main()
