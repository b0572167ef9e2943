"""As loops.py, on two ranks. Each norm is that of the whole model's averaged gradient."""

import os

import torch
import torch.distributed as dist
from loops import STEPS, accumulate, by_hand, by_norm, loss_of, make, norm_of, record
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh

dist.init_process_group("gloo")
RANK = dist.get_rank()


def all_reduce_by_hand(clip, *, has_one_output=False):
    model, optimizer = make()
    if has_one_output:
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(RANK)
    for _ in range(STEPS):
        total = accumulate(model)
        for each in model.parameters():
            dist.all_reduce(each.grad)
            each.grad /= 2
        yield total, norm_of(optimizer)
        clip(list(model.parameters()))
        optimizer.step()
        optimizer.zero_grad()


def sharded(wrap, clip):
    model = wrap(make()[0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(RANK)
    for _ in range(STEPS):
        yield accumulate(model), clip(model).item()
        optimizer.step()
        optimizer.zero_grad()


def fsdp1(**options):
    def wrap(model):
        return fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)

    return sharded(wrap, lambda model: model.clip_grad_norm_(0.1))


def fsdp2():
    mesh = init_device_mesh("cpu", (2,))
    return sharded(
        lambda model: fsdp.fully_shard(model, mesh=mesh),
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1).full_tensor(),
    )


def pipeline():
    layer = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    stage = pipelining.PipelineStage(layer, RANK, 2, torch.device("cpu"))
    schedule = pipelining.ScheduleGPipe(stage, 4, loss_fn=nn.functional.mse_loss)
    for _ in range(STEPS):
        losses = []
        if RANK == 0:
            schedule.step(torch.randn(8, 4))
        else:
            schedule.step(target=torch.randn(8, 4), losses=losses)
        square = torch.tensor(norm_of(optimizer) ** 2)
        dist.all_reduce(square)
        nn.utils.clip_grads_with_norm_(layer.parameters(), 0.1, square.sqrt())
        yield torch.stack(losses).mean().item() if losses else None, square.sqrt().item()
        optimizer.step()
        optimizer.zero_grad()


def zero(stage, dtype=torch.float32, **config):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch computes it on any CPU
    model, optimizer = make(torch.optim.Adam)
    config |= {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.1,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    torch.manual_seed(RANK)
    for _ in range(STEPS):
        total = 0.0
        for _ in range(2):
            loss = loss_of(engine, torch.randn(8, 4, dtype=dtype)).float()
            total += loss.item() / 2
            engine.backward(loss)
            engine.step()
        yield total, float(engine.get_global_grad_norm())


LOOPS = {
    "all_reduce": lambda: all_reduce_by_hand(lambda parameters: None),
    "all_reduce_and_by_norm": lambda: all_reduce_by_hand(by_norm),
    "all_reduce_and_by_hand": lambda: all_reduce_by_hand(by_hand),
    "all_reduce_of_one_number": lambda: all_reduce_by_hand(by_hand, has_one_output=True),
    "fsdp1": fsdp1,
    "fsdp1_original_parameters": lambda: fsdp1(use_orig_params=True),
    "fsdp2": fsdp2,
    "pipeline": pipeline,
    "zero2": lambda: zero(2),
    "zero3": lambda: zero(3),
    "zero1_fp16": lambda: zero(1, torch.float16, fp16={"enabled": True, "loss_scale": 128}),
}
record(LOOPS, suffix=f".{RANK}")
dist.barrier()
dist.destroy_process_group()
