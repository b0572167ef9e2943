"""Trains with each of torch's own stacks: unrecorded, and then recorded at every level.

One launch serves them all, since starting torch costs more than all the training.
"""

import gc
import hashlib
import json
import sys
import warnings
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed import fsdp, optim, pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, parallel
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import ranktrace

STEPS = 3
dist.init_process_group("gloo")
RANK, WORLD = dist.get_rank(), dist.get_world_size()


class Net(nn.Module):
    def __init__(self, recompute=None, spare=False):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(6, 12), nn.ReLU(inplace=True), nn.Linear(12, 6)
        self.spare = nn.Linear(2, 2) if spare else None
        self.recompute = recompute

    def forward(self, x):
        hidden = self.act(self.up(x))
        if self.recompute is None:
            return self.down(hidden)
        return checkpoint(self.down, hidden, use_reentrant=self.recompute)


def batch(step, rank=RANK):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(100 * step + rank))


def loss_of(model, x):
    return (model(x).float() - x.flip(1)).square().mean()


def train(model, optimizer=None, *, steps=STEPS, rank=RANK, before_update=lambda: None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, batch(step, rank)).backward()
        before_update()
        optimizer.step()
    return model


def ddp_accumulation():
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for micro in range(2 * STEPS):
        with nullcontext() if micro % 2 else model.no_sync():
            loss_of(model, batch(micro)).backward()
        if micro % 2:
            optimizer.step()
            optimizer.zero_grad()
    return model


def ddp_comm_hook():
    model = DDP(Net())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return train(model)


def ddp_join():
    model = DDP(Net())
    with Join([model]):
        return train(model, steps=STEPS - RANK % 2)


def all_reduce_by_hand():
    model = Net()

    def average():
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= WORLD

    return train(model, before_update=average)


def zero_redundancy():
    model = DDP(Net())
    return train(model, optim.ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


def post_local_sgd():
    model = DDP(Net())
    state = post_localSGD_hook.PostLocalSGDState(None, None, 1, post_local_gradient_allreduce=False)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    averager = PeriodicModelAverager(period=2, warmup_steps=2)
    return train(model, optim.PostLocalSGDOptimizer(inner, averager))


def fsdp1(**options):
    policy, cpu = ModuleWrapPolicy({nn.Linear}), torch.device("cpu")
    return train(
        fsdp.FullyShardedDataParallel(Net(), auto_wrap_policy=policy, device_id=cpu, **options)
    )


def fsdp2(*shape):
    names = ("replicate", "shard")[-len(shape) :]
    model, mesh = Net(), init_device_mesh("cpu", shape, mesh_dim_names=names)
    fsdp.fully_shard(model.up, mesh=mesh)
    return train(fsdp.fully_shard(model, mesh=mesh))


def distributed_checkpoint():
    model = DDP(Net())
    optimizer = torch.optim.AdamW(model.parameters())
    weights, state = state_dict.get_state_dict(model, optimizer)  # which steps it once, on zeros
    state_dict.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    return train(model, optimizer)


def tensor_parallel():
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    model = Net()
    model.act.inplace = False
    return train(
        parallel.parallelize_module(model, init_device_mesh("cpu", (WORLD,)), plan), rank=0
    )


def pipeline():
    model = Net()
    stage = pipelining.PipelineStage(model, RANK, WORLD, torch.device("cpu"))
    schedule = pipelining.ScheduleGPipe(stage, n_microbatches=2, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        schedule.step(batch(step)) if RANK == 0 else schedule.step(target=batch(step))
        optimizer.step()
    return model


def compiled_function():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def compute(x):
        with torch.autocast("cpu"):
            ranktrace.log("x", x)
            return loss_of(model, x)

    for step in range(STEPS):
        optimizer.zero_grad()
        compute(batch(step)).backward()
        optimizer.step()
    return model


def amp():
    model = DDP(Net())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, backoff_factor=2.0**-10)
    for step in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = loss_of(model, batch(step))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model


def closure():
    model = Net()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

    def evaluate():
        optimizer.zero_grad()
        (loss := loss_of(model, batch(0))).backward()
        return loss

    for _ in range(STEPS):
        optimizer.step(evaluate)
    return model


def optimizer_in_backward():
    model = Net()
    optimizers = {each: torch.optim.Adam([each]) for each in model.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    for step in range(STEPS):
        loss_of(model, batch(step)).backward()
    return model


def no_optimizer():
    model = DDP(Net())
    for step in range(STEPS):
        loss_of(model, batch(step)).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
            parameter.grad = None
    return model


def sparse_and_tied():
    model = nn.Sequential(nn.Embedding(9, 6, sparse=True), nn.Linear(6, 6), nn.Linear(6, 6))
    model[2].weight = model[1].weight
    optimizers = [
        torch.optim.SparseAdam(model[0].parameters()),
        torch.optim.Adam(model[1:].parameters()),
    ]
    for step in range(STEPS):
        model.zero_grad()
        model(torch.tensor([step, RANK + 4])).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    return model


STACKS = {
    "ddp": lambda: train(DDP(Net())),
    "ddp_accumulation": ddp_accumulation,
    "ddp_unused": lambda: train(DDP(Net(spare=True), find_unused_parameters=True)),
    "ddp_bucket_views": lambda: train(DDP(Net(), gradient_as_bucket_view=True)),
    "ddp_static_graph": lambda: train(DDP(Net(), static_graph=True)),
    "ddp_comm_hook": ddp_comm_hook,
    "ddp_join": ddp_join,
    "all_reduce_by_hand": all_reduce_by_hand,
    "zero_redundancy": zero_redundancy,
    "post_local_sgd": post_local_sgd,
    "fsdp1": fsdp1,
    "fsdp1_original_parameters": lambda: fsdp1(use_orig_params=True),
    "fsdp2": lambda: fsdp2(WORLD),
    "hsdp": lambda: fsdp2(2, WORLD // 2),
    "distributed_checkpoint": distributed_checkpoint,
    "tensor_parallel": tensor_parallel,
    "pipeline": pipeline,
    "compiled_inside_ddp": lambda: train(
        DDP(torch.compile(Net(), backend="aot_eager", fullgraph=True))
    ),
    "compiled_around_ddp": lambda: train(torch.compile(DDP(Net()), backend="aot_eager")),
    "compiled_function": compiled_function,
    "amp": amp,
    "checkpointing": lambda: train(DDP(Net(recompute=False))),
    "reentrant_checkpointing": lambda: train(DDP(Net(recompute=True))),
    "closure": closure,
    "optimizer_in_backward": optimizer_in_backward,
    "no_optimizer": no_optimizer,
    "sparse_and_tied": sparse_and_tied,
}


def outcome(name, recording):
    """The weights, what the compiler did, and the warnings."""
    torch.manual_seed(0)
    torch.compiler.reset()
    counters.clear()
    gc.freeze()  # or each recording would search all that the imports have made
    with warnings.catch_warnings(record=True) as caught, recording:
        warnings.simplefilter("always")
        model = STACKS[name]()
    digest = hashlib.sha256()
    for parameter in model.parameters():
        local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
        digest.update(local.detach().clone().numpy().tobytes())
    return {
        "weights": digest.hexdigest(),
        "graphs": counters["stats"]["unique_graphs"],
        "graph breaks": sorted(
            reason.splitlines()[0] for reason in counters["graph_break"].elements()
        ),
        "warnings": sorted({str(each.message)[:80] for each in caught}),
    }


names = sys.argv[1:] or list(STACKS)
outcomes = {name: {"plain": outcome(name, nullcontext())} for name in names}
for level in ("step", "module", "op"):
    options = (
        {"snapshot_every": 1, "keep": "weights,grads,inputs,optimizer"} if level == "module" else {}
    )
    for name in names:
        outcomes[name][level] = outcome(
            name, ranktrace.record(f"{name}-{level}", level=level, **options)
        )
with open(f"outcomes{RANK}.json", "w") as file:
    json.dump(outcomes, file)
dist.barrier()
dist.destroy_process_group()
