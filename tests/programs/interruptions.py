"""Sends a signal at many points inside the recorder, and counts the exceptions that arrive."""

import collections
import functools
import json
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import ranktrace

TRIALS = 60
NUMBER = signal.SIGUSR1
# Each of these is what some `except` clause of the recorder expects from torch or the system.
ERRORS = (RuntimeError, TimeoutError, ValueError, AttributeError, KeyError)


def one_shot(kind, number, _frame):
    signal.signal(number, signal.SIG_IGN)
    raise kind("pre-empted")


class Handler:
    def __init__(self, kind):
        self.kind = kind

    def __call__(self, *arguments):
        one_shot(self.kind, *arguments)

    def method(self, *arguments):
        one_shot(self.kind, *arguments)


def handler_for(trial):
    kind = ERRORS[trial % len(ERRORS)]
    forms = [functools.partial(one_shot, kind), Handler(kind), Handler(kind).method]
    return forms[trial % len(forms)]


def step(model, optimizer):
    for x in DataLoader(torch.ones(2, 4), batch_size=2):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()


def signalled_step(at):
    """Returns how many of the recorder's functions were called, unless call `at` raises."""
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    optimizer, calls = torch.optim.SGD(model.parameters(), lr=0.1), 0

    def count(frame, _event, _argument):
        nonlocal calls
        if frame.f_globals.get("__name__", "").startswith("ranktrace._"):
            calls += 1
            if calls == at:
                signal.raise_signal(NUMBER)

    sys.settrace(count)
    try:
        step(model, optimizer)
    finally:
        sys.settrace(None)
        torch.set_grad_enabled(True)
    return calls


dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
early = handler_for(0)
signal.signal(NUMBER, early)
with ranktrace.record("run", level="op"):
    facts = {"sees its own": signal.getsignal(NUMBER) is early}
    signalled_step(None)
    total, arrived = signalled_step(None), collections.Counter()
    for trial in range(TRIALS):
        if trial:
            signal.signal(NUMBER, handler_for(trial))
        try:
            signalled_step(1 + trial * total * 9 // 10 // TRIALS)
        except ERRORS as error:
            arrived[type(error).__name__] += error.args == ("pre-empted",)
print(json.dumps(facts | {"arrived": arrived}))
