"""Trains on a GPU or its stand-in while something goes wrong there, or gets in the recorder's way.

The arguments are the device's type, the name of one function below, and a level if the program is
to record itself.
"""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import ranktrace
from tests.devices import Gpu, StandIn

LAST_STEP = 5
gpu = Gpu() if sys.argv[1] == "cuda" else StandIn()
device = gpu.device
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Linear(32, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01)


def train(factor=1.0):
    loss = model(torch.randn(4, 8, device=device)).square().mean() * factor
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def run_ahead_into_a_nan():
    """The host has queued the whole step before the device begins it."""
    for _ in range(LAST_STEP):
        train()
    gpu.finish()
    gpu.keep_busy()
    train(torch.nan)


def asserts():
    """As torchtitan stops at a NaN. The host queues another step before it notices."""
    torch._assert_async(torch.ones((), dtype=torch.bool, device=device))  # loading it may wait
    run_ahead_into_a_nan()
    gpu.fail()
    train()
    gpu.finish()


def is_aborted():
    """The host hangs in a call, and NCCL's own thread ends the process."""
    run_ahead_into_a_nan()
    gpu.finish()
    time.sleep(1.5)
    os.kill(os.getpid(), signal.SIGKILL)


def is_aborted_with_a_stream_stuck():
    """What another stream sends later is written too."""
    train()
    gpu.finish()
    with gpu.side_stream():
        for _ in range(5):
            gpu.keep_busy()
        ranktrace.log("stuck", torch.ones((), device=device))
    ranktrace.log("behind", torch.ones((), device=device))
    time.sleep(1.5)
    os.kill(os.getpid(), signal.SIGKILL)


def is_captured_beside_a_thread():
    """A prefetching thread calls a module of its own for the first time, during the capture."""
    train()
    transform = nn.Linear(300, 300).to(device)
    samples = torch.ones(100, 300, device=device)
    outputs = []
    with ThreadPoolExecutor(1) as thread, torch.no_grad():
        # The program's own first calls would spoil a capture too, so it makes them before.
        thread.submit(nn.functional.linear, samples, transform.weight, transform.bias).result()
        gpu.finish()

        def work():
            if not outputs:
                outputs.append(samples * 2)
                thread.submit(torch.no_grad()(transform), samples).result()

        gpu.captured(work)()
    gpu.finish()
    assert outputs[0].mean().item() == 2
    train()


def reduces_in_a_memory_pool():
    """What Inductor's warm-up does with a collective, which a stand-in can do too."""
    gpu.become_awkward()
    dist.init_process_group(gpu.backend, store=dist.HashStore(), rank=0, world_size=1)
    train()
    functional = torch.ops._c10d_functional
    with gpu.side_stream():
        result = functional.all_reduce(torch.ones(99, device=device), "sum", "0")
        buffer = StorageWeakRef(functional.wait_tensor(result).untyped_storage())
    del result
    deadline = time.monotonic() + 5  # the backend's own thread holds it for a moment
    while not buffer.expired() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert buffer.expired()
    dist.destroy_process_group()


def reduces_overhead():
    """Inductor warms a graph up with all allocations in the graph's pool, and then checks it."""
    from torch.distributed import _functional_collectives as collectives

    dist.init_process_group(gpu.backend, store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1, device=device))
    first, second = nn.Linear(8, 32).to(device), nn.Linear(32, 1).to(device)
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.01)

    # A CPU has no graphs, so its stand-in is spared Inductor.
    options = {"mode": "reduce-overhead"} if device.type == "cuda" else {"backend": "aot_eager"}

    @torch.compile(**options)
    def loss_of(inputs):
        shared = collectives.all_reduce(inputs * 2, "sum", dist.group.WORLD)
        return second(first(shared).relu()).square().mean()

    for _ in range(LAST_STEP):
        torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        loss = loss_of(torch.randn(4, 8, device=device))
        loss.backward()
        optimizer.step()
    assert device.type != "cuda" or not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    print("evidence:", first.weight.double().sum().item().hex())
    dist.destroy_process_group()


if len(sys.argv) > 3:
    with ranktrace.record("run", level=sys.argv[3]):
        globals()[sys.argv[2]]()
else:
    globals()[sys.argv[2]]()
