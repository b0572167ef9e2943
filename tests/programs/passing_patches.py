"""Runs into each patch that the recorder makes for a while, and prints what is left of them."""

import json
import sys

import torch
from torch import nn

import ranktrace


class Shifted(nn.Module):
    def __init__(self, *, fails=False):
        super().__init__()
        self.shift = nn.Parameter(torch.empty(4))
        self.register_buffer("unused", torch.empty(4))
        self.hook = sys.getprofile()
        if fails:
            raise ValueError

    def forward(self, inputs):
        return inputs + self.shift


class Interrupted(nn.Module):
    def __init__(self, function, argument):
        super().__init__()
        function(argument)
        self.hook = sys.getprofile()
        sys.settrace(None)


def attributes():
    owners = (torch.Tensor, nn.Module, torch.distributed)
    return {
        f"{each.__name__}.{name}": id(value)
        for each in owners
        for name, value in vars(each).items()
    }


def profiler(*_):
    pass


seen = {}
with ranktrace.record("run"):
    torch.optim.SGD(nn.Linear(1, 1).parameters())  # which imports Dynamo, and that patches Module
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))  # as does its first use
    before = attributes()
    model = Shifted()
    seen["constructor is followed"] = model.hook is not None
    nn.init.zeros_(model.shift)
    try:
        Shifted(fails=True)
    except ValueError:
        seen["hook after an exception"] = sys.getprofile()

    sys.setprofile(profiler)
    seen["profiler keeps its hook"] = Shifted().hook is profiler and sys.getprofile() is profiler
    sys.setprofile(None)

    sys.settrace(profiler)
    seen["hook beside a debugger"] = Shifted().hook
    sys.settrace(None)
    seen["hook once interrupted"] = [
        Interrupted(sys.settrace, profiler).hook,
        Interrupted(torch.compile(lambda x: x + 1, backend="eager"), torch.ones(1)).hook,
    ]

    optimizer, state = torch.optim.SGD(model.parameters(), lr=0.1), model.state_dict()
    patched = set()
    for _ in range(13):
        optimizer.zero_grad()
        model(torch.randn(2, 4)).square().sum().backward()
        optimizer.step()
        patched.update(name for name, value in attributes().items() if before.get(name) != value)
    seen["patched"] = sorted(patched)
    now = attributes()
    seen["left"] = [name for name in patched if before.get(name) != now.get(name)]
print(json.dumps(seen))
