"""Computes what torch does differently under a dispatch mode, and prints each result's hash."""

import hashlib
import json

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ranktrace


def filled_in_place(x):
    y = x * 2
    y[1:].masked_fill_(x[1:] > 1, x[0, 0])
    return y


def broadcast(x):
    with torch.no_grad():
        return torch.randn(1, 40, 48) @ x.expand(5, 48, 48).contiguous()


def under_autocast(x):
    with torch.autocast("cpu"):
        return x.bfloat16().prod(1)


CASES = {
    "prod": lambda x: x[:4].prod(),
    "prod along": lambda x: x.prod(1),
    "prod under autocast": under_autocast,
    "cumprod": lambda x: x.cumprod(1),
    "masked_fill": lambda x: x.masked_fill(x > 1, x[0, 0]),
    "masked_fill_": filled_in_place,
    "max": lambda x: x.max() - x.min() * 2 + x.median(),
    "matmul": broadcast,
    "svdvals": lambda x: torch.linalg.svdvals(x.detach()),
    "nuclear norm": lambda x: torch.linalg.matrix_norm(x.detach(), "nuc"),
    "eigvalsh": lambda x: torch.linalg.eigvalsh(x.detach()),
    "eigvals": lambda x: torch.linalg.eigvals(x.detach()).abs(),
    "eigh": lambda x: torch.linalg.eigh(x).eigenvectors,
    "matrix_exp": lambda x: (x / 48).matrix_exp(),
}


class Case(nn.Module):
    def forward(self, function, x):
        return function(x)


class Idle(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def hashes():
    found = {}
    for name, function in CASES.items():
        torch.manual_seed(0)
        x = (1 + 0.3 * torch.randn(48, 48)).requires_grad_()
        results = [Case()(function, x)]
        if results[0].requires_grad:
            results += torch.autograd.grad(results[0], x, torch.randn_like(results[0]))
        data = b"".join(each.detach().float().numpy().tobytes() for each in results)
        found[name] = hashlib.sha256(data).hexdigest()
    return found


facts = {"plain": hashes()}
with Idle():
    facts["under a mode"] = hashes()
with ranktrace.record("run", level="op"):
    facts["recorded"] = hashes()
    with Idle():
        facts["recorded under a mode"] = hashes()
facts["afterwards"] = hashes()
print(json.dumps(facts))
