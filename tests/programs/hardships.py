"""Trains once plainly, and then recorded under each hardship. Prints what came of each as JSON."""

import contextlib
import hashlib
import io
import json
import multiprocessing
import os
import resource
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.utils.data import DataLoader

import ranktrace

STEPS = 12


def digest(tensors):
    return hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()


def train(before_step=lambda step, model: None, width=4, steps=STEPS, **loading):
    torch.manual_seed(0)
    model = nn.Linear(width, width)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, x in enumerate(DataLoader(torch.randn(steps, width), **loading)):
        before_step(step, model)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return digest(model.parameters())


def at_step_4(action):
    return lambda step, _model: action() if step == 4 else None


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def file_size_limit():
    try:
        return train(at_step_4(lambda: limit_files(0)))
    finally:
        limit_files(resource.RLIM_INFINITY)


def deleted():
    return train(at_step_4(lambda: shutil.rmtree("deleted")))


def forked():
    """Workers load the data, and a child that runs the model calls sys.exit."""

    def evaluate(step, model):
        if step == 4:
            child = multiprocessing.get_context("fork").Process(
                target=lambda: (model(torch.ones(4)), sys.exit(0))
            )
            child.start()
            child.join()

    return train(evaluate, num_workers=1, multiprocessing_context="fork")


def crashed_child():
    child = multiprocessing.get_context("fork").Process(
        target=train, args=(at_step_4(lambda: 1 / 0),)
    )
    child.start()
    child.join()


def threads():
    def infer(layer):
        with torch.no_grad():
            for _ in range(100):
                layer(torch.ones(2))

    layers = [nn.Linear(2, 2) for _ in range(3)]
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(infer, layer) for layer in layers]
        weights = train()
    sys.setswitchinterval(0.005)
    assert not any(future.exception() for future in futures)
    return weights


def large_snapshot():
    """The disk takes the snapshot before step 2 only once step 2 has changed the weights."""
    write, main, moved_on = os.pwrite, threading.get_ident(), threading.Event()

    def slow_write(*arguments):
        if threading.get_ident() != main:
            facts["waited"] = moved_on.wait(60)
        return write(*arguments)

    def note(step, model):
        facts.setdefault("large", []).append(digest([model.weight]))
        if step == 3:
            moved_on.set()

    os.pwrite = slow_write
    train(note, width=2100, steps=5)
    os.pwrite = write


facts = {"plain": train()}
for hardship, options in [
    (file_size_limit, {}),
    (deleted, {"snapshot_every": 3}),
    (forked, {}),
    (crashed_child, {}),
    (threads, {"snapshot_every": 4}),
    (large_snapshot, {"snapshot_every": 2}),
]:
    name = hardship.__name__
    with contextlib.redirect_stderr(io.StringIO()) as said, ranktrace.record(name, **options):
        weights = hardship()
    facts[name] = {"weights": weights, "said": said.getvalue().splitlines()}
print(json.dumps(facts))

# A warning that cannot be written must not change the exit status.
os.dup2(os.open("/dev/full", os.O_WRONLY), 2)
with ranktrace.record("unheard"):
    file_size_limit()
