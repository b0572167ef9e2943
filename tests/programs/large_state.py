"""A frozen base with a trained head, large enough for shared files, in several situations.

    large_state.py host|stand-in|cuda SITUATION...

Each situation is recorded into a run of its name. Beside it, each rank writes the true digests of
its state before every step, and how many bytes of large tensors it copied to the host.
"""

import contextlib
import json
import os
import sys
import time
import zlib
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import ranktrace
from ranktrace._tracer.fingerprint import downloads
from ranktrace._tracer.runtime.snapshots import checked_copies, copy_memory
from tests.devices import Gpu, StandIn
from tests.stand_in import cuda_graph

WIDTH, LAYERS = 1024, 5  # 4 MB in each frozen layer, and 1 MB in the head
RANK = int(os.environ.get("RANK", "0"))


class Hidden:
    """Keeps the test's own tensors out of snapshots, which search no object with slots."""

    __slots__ = ("gpu", "states")


hidden = Hidden()
hidden.gpu = {"host": lambda: None, "stand-in": StandIn, "cuda": Gpu}[sys.argv[1]]()
device = hidden.gpu.device if hidden.gpu else "cpu"
if "RANK" in os.environ:
    dist.init_process_group("gloo")


def build():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.base = nn.Sequential(*[nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)])
    model.base.requires_grad_(False)
    model.head = nn.Linear(WIDTH, 256, bias=False)
    return model.to(device), torch.optim.SGD(model.head.parameters(), lr=0.1, momentum=0.9)


def state_of(model, optimizer):
    """Copies on the device, so that nothing waits for it."""
    tensors = {f"weights/Sequential/{name}": each for name, each in model.named_parameters()}
    momentum = optimizer.state[model.head.weight]["momentum_buffer"]
    tensors["optimizers/SGD/Sequential/head.weight/state/momentum_buffer"] = momentum
    return {path: tensor.detach().clone() for path, tensor in tensors.items()}


def train(name, steps=9, after_update=lambda *_: None, runs_ahead=False, **options):
    """All ranks get the same batches, so they stay replicas with no collective but a barrier."""
    model, optimizer = build()
    batches = torch.randn(steps, 2, WIDTH).to(device)
    hidden.states, copied = {}, []
    real_copies = checked_copies.HostCopies

    def counted_copies(tensors):
        copied.append(sum(tensor.nbytes for tensor in tensors))
        return real_copies(tensors)

    every = options.setdefault("snapshot_every", 4)
    with (
        mock.patch.object(checked_copies, "HostCopies", counted_copies),
        ranktrace.record(name, **options),
        contextlib.ExitStack() as busy,
    ):
        for step in range(steps):
            if runs_ahead and step == 7:
                busy.enter_context(hidden.gpu.never_waited_for())
            model(batches[step]).square().mean().backward()
            if hidden.gpu and not (runs_ahead and step >= 7):
                hidden.gpu.finish()  # as `loss.item()` does
                model.train()  # any event, at which the recorder finds the hashes
            if dist.is_initialized():
                dist.barrier()
            optimizer.step()
            if (step + 1) % every == 0 or step + 1 == 16:
                hidden.states[step + 1] = state_of(model, optimizer)
            after_update(model, step + 1)
            optimizer.zero_grad()
        busy.close()
        if hidden.gpu:
            hidden.gpu.finish()
        if dist.is_initialized():
            dist.barrier()
    write_facts(name, copied)


def write_facts(name, copied):
    digests = {}
    for step, tensors in hidden.states.items():
        digests[step] = {path: zlib.crc32(each.cpu().numpy()) for path, each in tensors.items()}
    facts = {"digests": digests, "copied": copied, "pinned": downloads.pinned_bytes()}
    Path(f"{name}-{RANK}.json").write_text(json.dumps(facts))


def flip_a_bit(tensor):
    """Through `.data`, so that no version counter tells."""
    tensor.data.view(torch.int32)[0, 0] ^= 1


def replicas():
    train("replicas", steps=13)


def diverged():
    def after_update(model, step):
        if (RANK, step) == (1, 6):
            flip_a_bit(model.base[2].weight)
            flip_a_bit(model.head.weight)

    train("diverged", after_update=after_update)


def without_links():
    with mock.patch.object(os, "link", side_effect=PermissionError):
        train("without_links")


def clamped():
    train("clamped", after_update=lambda model, _: model.head.weight.data.mul_(0.99))


def changed_once():
    """Right after a snapshot's boundary, in a tensor that only one of the ranks copies."""

    def after_update(model, step):
        if step == 10:
            flip_a_bit(model.head.weight)

    train("changed_once", steps=21, after_update=after_update, snapshot_every=10)


def prefetched():
    """A tensor is written while it is being copied, as by a prefetcher's thread or stream."""
    next_batch = torch.zeros(WIDTH, 256, device=device)
    real_copies = checked_copies.HostCopies

    def disturbed_copies(tensors):
        next_batch.add_(1)
        return real_copies(tensors)

    with mock.patch.object(checked_copies, "HostCopies", disturbed_copies):
        train("prefetched")


def graphed():
    """The whole step is captured right after a snapshot's boundary, and replayed from then on."""
    if sys.argv[1] == "stand-in":
        cuda_graph.install(hidden.gpu)
    model, optimizer = build()
    batch = torch.randn(2, WIDTH).to(device)
    hidden.states = {}

    def step():
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    with ranktrace.record("graphed", snapshot_every=4):
        for number in range(9):
            if number == 4:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    step()
            if number < 4:
                step()
            else:
                graph.replay()
            hidden.gpu.finish()
            hidden.states[number + 1] = state_of(model, optimizer) if number % 4 == 3 else {}
    write_facts("graphed", [])


def ahead():
    train("ahead", steps=10, runs_ahead=True)


def little_memory():
    """There is room for the trained tensors, or for two frozen layers."""

    def free_memory():
        return 20e6 - downloads.pinned_bytes()

    with (
        mock.patch.object(copy_memory, "free_memory", free_memory),
        mock.patch("ranktrace._tracer.runtime.snapshots.sharing._FILE_BYTES", 4 << 20),
    ):
        train("little_memory", after_update=lambda *_: time.sleep(0.01))


def memory_runs_out():
    free = mock.Mock(return_value=1e9)

    def after_update(_, step):
        free.return_value = 1e6 if step in range(6, 10) or step > 13 else 1e9

    with mock.patch.object(copy_memory, "free_memory", free):
        train("memory_runs_out", steps=17, after_update=after_update)


def room_for_one():
    train("room_for_one", steps=13, max_size="28MB")


for situation in sys.argv[2:]:
    globals()[situation]()
