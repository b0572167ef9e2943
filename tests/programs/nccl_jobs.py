"""Trains on two ranks. With `cuda` they share one GPU under NCCL, and with `cpu` they use gloo.

nccl_jobs.py DEVICE LAYOUT              trains once
nccl_jobs.py DEVICE --record LAYOUT...  trains each three times: unrecorded, into LAYOUT, and
                                        into LAYOUT-lagging while communication is held up
"""

import contextlib
import gc
import hashlib
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.two_ranks import join

STEPS, WIDTH = 6, 64
is_lagging = False


def make_block():
    return nn.Sequential(nn.Linear(WIDTH, 128), nn.Tanh(), nn.Linear(128, WIDTH))


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(make_block(), make_block(), make_block()).to(device)


def loss_of(model):
    batch = torch.randn(8, WIDTH, device=device)
    return (model(batch) - batch).square().mean()


def train(model, seed, compute_gradients):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    torch.manual_seed(seed)
    for _ in range(STEPS):
        optimizer.zero_grad()
        compute_gradients()
        optimizer.step()
    return model


def hold_up(stream=None):
    """Make rank 1 late, and a stream of communication too, as a slow link would."""
    if not is_lagging:
        return
    time.sleep(0.02 * dist.get_rank())
    if stream is not None and device.type == "cuda":
        with torch.cuda.stream(stream):
            torch.cuda._sleep(60_000_000)  # about 30 ms


def backward(model):
    loss = loss_of(model)
    hold_up()
    loss.backward()


def ddp():
    model = nn.parallel.DistributedDataParallel(make_model(), bucket_cap_mb=0.05)
    return train(model, 1 + dist.get_rank(), lambda: backward(model))


def by_hand():
    """Each gradient is reduced as soon as it is there, and waited for after backward."""
    model = make_model()
    works = []

    def reduce(parameter):
        works.append(dist.all_reduce(parameter.grad, dist.ReduceOp.AVG, async_op=True))

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(reduce)

    def compute_gradients():
        backward(model)
        while works:
            works.pop(0).wait()

    return train(model, 1 + dist.get_rank(), compute_gradients)


def fsdp2():
    """Each micro-batch is reduced, and only the last waits for that."""
    model = make_model()
    mesh = init_device_mesh(device.type, (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    if device.type == "cuda":  # gloo has no `premul_sum`
        model[0].set_gradient_divide_factor(4.0)

    def compute_gradients():
        for is_last in (False, False, True):
            loss = loss_of(model) / 3
            model.set_is_last_backward(is_last)
            hold_up(model._get_fsdp_state()._comm_ctx.reduce_scatter_stream)
            loss.backward()

    return train(model, 1 + dist.get_rank(), compute_gradients)


def tensor_parallel():
    model = make_model()
    mesh = init_device_mesh(device.type, (2,))
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return train(model, 1, lambda: backward(model))


def zero_bubble():
    """All stages but the first get their gradients from `autograd.grad`, in two halves."""
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(make_block(), make_block()).to(device)
    stages = []
    for number, block in enumerate(model):
        stages.append(pipelining.PipelineStage(block, 2 * number + dist.get_rank(), 4, device))
    schedule = pipelining.ScheduleInterleavedZeroBubble(stages, 4, nn.functional.mse_loss)

    def compute_gradients():
        batch = torch.randn(8, WIDTH, device=device)
        if dist.get_rank() == 0:
            schedule.step(batch)
        else:
            schedule.step(target=batch)

    return train(model, 1, compute_gradients)


def zero(stage):
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ["LOCAL_RANK"] = "0"  # DeepSpeed takes it for the GPU's number
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first
    # Stage 3 broadcasts its numbers for parameters and modules, which count on from the last run.
    deepspeed.zero.Init.param_id = 0
    offload = deepspeed.runtime.zero.parameter_offload.DeepSpeedZeRoOffload
    offload._register_deepspeed_module.__defaults__ = ([0],)
    model = make_model()
    sizes = {"reduce_bucket_size": 20_000, "allgather_bucket_size": 100_000}
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "overlap_comm": True, **sizes},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    stream_name = "reduce_and_partition_stream" if stage == 3 else "reduction_stream"
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(2 * STEPS):
        loss = loss_of(engine)
        hold_up(getattr(engine.optimizer, stream_name))
        engine.backward(loss)
        engine.step()
    return engine


def zero2():
    return zero(2)


def zero3():
    return zero(3)


def evidence_of(layout):
    model = globals()[layout]()
    model.eval()
    with torch.no_grad():
        output = model(torch.ones(1, WIDTH, device=device))
    return hashlib.sha256(repr(output.tolist()).encode()).hexdigest()


def run(layout, folder=None):
    recording = contextlib.nullcontext()
    if folder:
        import ranktrace

        recording = ranktrace.record(folder)
    with recording:
        digest = evidence_of(layout)
    gc.collect()
    if dist.get_rank() == 0:
        print(f"evidence: {layout}={digest}", flush=True)


device = join(sys.argv[1])
if sys.argv[2] == "--record":
    for layout in sys.argv[3:]:
        is_lagging = False
        run(layout)
        run(layout, layout)
        is_lagging = True
        run(layout, f"{layout}-lagging")
else:
    run(sys.argv[2])
dist.barrier()
dist.destroy_process_group()
