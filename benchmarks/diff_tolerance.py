"""How well the default tolerance of `trace diff` tells rounding from a fault.

Run `python benchmarks/diff_tolerance.py`. Each model is trained on whole batches, and again with
two micro-batches and with one product split in two, as tensor parallelism would split it. A third
run does that too, and makes one gradient 5% too large in one step.
"""

import itertools
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import ranktrace
from ranktrace._analyzer.diff.entry import diff

STEPS, EARLY, PLANTED_STEP = 40, 5, 3


class Split(nn.Linear):
    is_split = False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.is_split:
            return super().forward(x)
        a, b = map(F.linear, x.chunk(2, -1), self.weight.chunk(2, -1))
        return a + b + self.bias.to(a.dtype)


class Transformer(nn.Module):
    def __init__(self, activation: str) -> None:
        super().__init__()
        self.stem, self.head = nn.Linear(16, 32), nn.Linear(32, 4)
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, 0.0, activation, batch_first=True)
        self.layer.linear2 = Split(64, 32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.layer(self.stem(x.view(-1, 4, 16))).mean(1))


def convolutional() -> nn.Module:
    features = [nn.Conv2d(1, 8, 3), nn.GroupNorm(8, 8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *features, Split(72, 4))


def perceptron(activation: type[nn.Module]) -> nn.Module:
    layers = [nn.Linear(64, 32), activation(), Split(32, 32), activation(), nn.Linear(32, 4)]
    return nn.Sequential(*layers)


MODELS: dict[str, list[Callable[[], nn.Module]]] = {
    "GELU": [lambda: perceptron(nn.GELU), lambda: Transformer("gelu")],
    "ReLU": [lambda: perceptron(nn.ReLU), lambda: Transformer("relu"), convolutional],
}
OPTIMIZERS = [
    lambda model: torch.optim.AdamW(model.parameters(), 1e-3),
    lambda model: torch.optim.AdamW(model.parameters(), 1e-2),
    lambda model: torch.optim.SGD(model.parameters(), 0.05, 0.9),
]


def train(run: Path, build, optimize, precision: str) -> str:
    """The run's name says which of the three it is. Returns the name of the split weight."""
    with ranktrace.record(run, snapshot_every=0):
        torch.manual_seed(0)
        model = build()
        optimizer = optimize(model)
        name, layer = next(each for each in model.named_modules() if isinstance(each[1], Split))
        layer.is_split = run.name != "whole"
        for step in range(EARLY if run.name == "planted" else STEPS):
            shares = torch.randn(16, 64).chunk(1 + layer.is_split)
            for x in shares:
                with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
                    loss = F.cross_entropy(model(x), x[:, :4].argmax(1))
                (loss / len(shares)).backward()
            if (run.name, step) == ("planted", PLANTED_STEP):
                layer.weight.grad *= 1.05
            optimizer.step()
            optimizer.zero_grad()
    return f"{name}.weight"


def trial(build, optimize, precision: str) -> Counter[str]:
    with tempfile.TemporaryDirectory() as folder:
        whole, split, planted = (Path(folder, name) for name in ("whole", "split", "planted"))
        name, *_ = (train(run, build, optimize, precision) for run in (whole, split, planted))
        healthy, found = diff(whole, split), diff(whole, planted).first
    first = healthy.first
    return Counter(
        {
            "pairs": 1,
            f"equal for {EARLY} steps": not first or first.step >= EARLY,
            f"equal for {STEPS} steps": not first,
            "called drift": healthy.explanation.origin == "drift",
            "fault found": bool(found) and (found.step, found.name) == (PLANTED_STEP, name),
        }
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for precision, (kind, models) in itertools.product(("float32", "bfloat16"), MODELS.items()):
        total: Counter[str] = Counter()
        for build, optimize in itertools.product(models, OPTIMIZERS):
            total.update(trial(build, optimize, precision))
        print(precision, kind, {name: int(count) for name, count in total.items()}, flush=True)
