"""Records programs whose fault only a good run can show: with it, and in many good ways.

A file here sets `RANKS`, marks functions as `changed` or `steady`, and ends with `main()`. Each
function takes a `Trial`. tests/analyzer/rules/test_pairs.py reads the marks and judges the runs.
"""

import gc
import importlib
import os
import sys
import warnings
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ranktrace

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@dataclass(frozen=True)
class Trial:
    fault: bool = False
    seed: int = 0
    epochs: int = 2
    data: int = 0  # its seed
    size: int = 32  # samples for each rank

    def tensors(self, *shape, part=0):
        """Features, and one of three classes that they decide."""
        generator = torch.Generator().manual_seed(1000 * part + self.data)
        x = torch.randn(self.size * WORLD, *(shape or (8,)), generator=generator)
        return x, x.flatten(1)[:, :3].argmax(1)

    def tokens(self, length=6):
        generator = torch.Generator().manual_seed(self.data)
        return torch.randint(1, 20, (self.size * WORLD, length), generator=generator)

    def loader(self, *tensors, batch_size=8, **options):
        dataset = TensorDataset(*(tensors or self.tensors()))
        if WORLD > 1:
            options["sampler"] = DistributedSampler(dataset, seed=self.seed)
        return DataLoader(dataset, batch_size, **({"shuffle": WORLD == 1} | options))

    def batches(self, *tensors, **options):
        loader = self.loader(*tensors, **options)
        for epoch in range(self.epochs):
            if WORLD > 1:
                loader.sampler.set_epoch(epoch)
            yield from loader

    @property
    def steps(self):
        return self.epochs * self.size // 8


TRIALS = {
    "good": Trial(),
    "faulty": Trial(fault=True),
    "faulty-reseeded": Trial(fault=True, seed=1),
    "reseeded": Trial(seed=2),
    "longer": Trial(epochs=4),
    "shorter": Trial(epochs=1),
    "other-data": Trial(data=1),
    "all-other": Trial(seed=3, epochs=3, data=2, size=52),
}
_programs = {}


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 3))


def changed(rule, *, step=0, same_seed=False, cause=None):
    """With its fault, it gives this finding alone, at a line that ends in `# culprit`.

    `same_seed` says that only a good run with the same seed and data can show it. `cause` is the
    name and the step of a rule that finds the fault without a good run, and is reported instead.
    """
    return _register(TRIALS)


def steady():
    """Has no fault, and does something that differs from run to run."""
    return _register({name: trial for name, trial in TRIALS.items() if not trial.fault})


def _register(trials):
    def register(program):
        _programs[program.__name__] = (program, trials)
        return program

    return register


def main():
    """The arguments are names of programs, and of trials if not all are wanted."""
    if WORLD > 1:
        dist.init_process_group("gloo")
    importlib.import_module("torch._dynamo")  # the first optimizer would
    script, *words = sys.argv
    for name in [word for word in words if word not in TRIALS] or _programs:
        program, trials = _programs[name]
        for label in sorted(trials.keys() & (set(words) & TRIALS.keys() or TRIALS)):
            trial = trials[label]
            gc.collect()
            gc.freeze()  # or each recording would search all that the imports have made
            options = ("seed", "epochs", "data", "size")
            sys.argv = [script, *(f"--{each}={getattr(trial, each)}" for each in options)]
            with warnings.catch_warnings(), ranktrace.record(f"{name}/{label}"):
                warnings.simplefilter("ignore")
                torch.manual_seed(100 * trial.seed + RANK)
                program(trial)
    if WORLD > 1:
        dist.barrier()
        dist.destroy_process_group()
