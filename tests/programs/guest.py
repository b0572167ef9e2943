"""Does all that a recorder could get in the way of, and prints what it sees."""

import copy
import gc
import hashlib
import io
import pickle
import signal
import sys
import threading
import weakref

import sitecustomize
import torch
from torch import nn

import analyzer
import replay
import tracer

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
activations = []


def step():
    x = torch.randn(6, 4)
    output = model(x)
    activations.extend([weakref.ref(output), weakref.ref(x)])
    optimizer.zero_grad()
    output.square().mean().backward()
    optimizer.step()
    scheduler.step()
    del x, output
    return sum(each() is not None for each in activations)


class Timeout(Exception):
    pass


def alarm(*_):
    raise Timeout


def interrupted():
    """A timer's exception must reach the program, also if it strikes inside a probe."""
    layer, x = nn.Identity(), torch.ones(1)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.003)
        for _ in range(20_000):
            layer(x)
    except Timeout:
        return True
    return False


gc.disable()
print("alive:", [step() for _ in range(4)])
signal.signal(signal.SIGALRM, alarm)
print("interrupted:", all(interrupted() for _ in range(20)))
print("modules:", [module.OWNER for module in (analyzer, replay, tracer, sitecustomize)])
print("threads:", len(threading.enumerate()))
print("attributes:", sorted(vars(model)), [vars(each) for each in model.parameters()])

torch.save(model, saved := io.BytesIO())
twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torch.jit.script(model)]
everything = pickle.dumps((model, optimizer, scheduler, torch.save))
print("mentions us:", [b"ranktrace" in data for data in (saved.getvalue(), everything)])
digest = hashlib.sha256(torch.get_rng_state().numpy().tobytes())
for twin in twins:
    digest.update(twin.eval()(torch.ones(2, 4)).detach().numpy().tobytes())
print("results:", digest.hexdigest(), sys.argv[1:])
