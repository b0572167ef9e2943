"""Programs under torch's own parallel APIs, and replicas that part on purpose."""

import copy

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from distributed_parts import (
    RANK,
    WORLD,
    average,
    batches,
    broadcast,
    freeze_imports,
    gradients,
    mlp,
    sgd,
    train,
)
from harness import correct, faulty, main
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, distribute_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel as DDP

RANKS = 3


@correct("replicas-diverged", "gradients-differ", "hyperparameters-differ")
def outer_optimizer_on_averaged_deltas():
    model = mlp()
    broadcast(model)
    anchor = copy.deepcopy(model)
    inner, outer = torch.optim.AdamW(model.parameters()), sgd(anchor, momentum=0.9)
    for round_ in range(2):
        train(model, inner, batches(3, RANK + 10 * round_))
        for old, new in zip(anchor.parameters(), model.parameters(), strict=True):
            old.grad = old.data - new.data
        average(gradients(anchor))
        outer.step()
        model.load_state_dict(anchor.state_dict())


@correct("replicas-diverged", "gradients-differ", "hyperparameters-differ")
def sweeps_the_rate_and_compares_losses():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 / (1 + RANK))
    for x, y in batches(3, seed=0):
        optimizer.zero_grad()
        loss = mse_loss(model(x), y)
        loss.backward()
        dist.all_reduce(loss.detach().clone(), dist.ReduceOp.MIN)
        optimizer.step()


@correct("replicas-diverged", "gradients-differ")
def federated_averaging():
    model = mlp()
    broadcast(model)
    for round_ in range(2):
        train(model, sgd(model), batches(3, RANK + 10 * round_))
        average(each.data for each in model.parameters())


@correct("replicas-diverged", "update-skipped-on-some-ranks", "collective-mismatch")
def zero_redundancy_under_join():
    model = DDP(mlp())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    with Join([model, optimizer]):
        for x, y in batches(2 + RANK):
            mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()


@correct("same-data-on-all-ranks", "collective-mismatch", "async-collective-not-awaited")
def gpipe_over_three_stages():
    layer = nn.Linear(6, 6)
    stage = PipelineStage(layer, RANK, WORLD, torch.device("cpu"))
    schedule, optimizer = ScheduleGPipe(stage, 4, loss_fn=mse_loss), sgd(layer)
    for x, _ in batches(3, seed=0):
        optimizer.zero_grad()
        schedule.step(*[x] * (RANK == 0), target=x if RANK == WORLD - 1 else None)
        optimizer.step()


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (WORLD,)))


@faulty("update-skipped-on-some-ranks", step=1, blame=[0])
def fsdp2_skips_by_its_own_shard():
    model = sharded(mlp())
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(4)):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        if step != 1 or RANK:
            optimizer.step()  # culprit


@correct("update-after-no-sync", "gradients-differ", "collective-wrong-result")
def fsdp2_accumulates_without_synchronising():
    model = sharded(mlp())
    optimizer = sgd(model)
    for index, (x, y) in enumerate(batches(6)):
        model.set_requires_gradient_sync(index % 2 == 1)
        mse_loss(model(x), y).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()


@correct("update-after-no-sync", "gradients-differ", "gradients-wrongly-scaled")
def fsdp1_replicates_and_accumulates():
    model = FSDP(mlp(), sharding_strategy=ShardingStrategy.NO_SHARD, device_id=torch.device("cpu"))
    optimizer = sgd(model)
    for x, y in batches(3):
        with model.no_sync():
            mse_loss(model(x[:4]), y[:4]).backward()
        mse_loss(model(x[4:]), y[4:]).backward()
        optimizer.step()
        optimizer.zero_grad()


@correct("gradients-differ", "gradients-wrongly-scaled", "ddp-wrapper-bypassed")
def composable_replicate():
    model = replicate(mlp())
    train(model, sgd(model), batches(3))


@correct("gradients-differ", "replicas-diverged", "collective-wrong-result")
def ddp_ignores_a_head_of_its_own():
    model = mlp()
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["2.weight", "2.bias"])
    train(DDP(model), sgd(model), batches(3))


@correct("gradients-differ", "gather-cuts-gradient")
def ddp_feeds_a_sharded_classifier():
    body, classes = DDP(nn.Linear(6, 6)), nn.Linear(6, 1)
    optimizer = sgd(nn.ModuleList([body, classes]))
    for x, _ in batches(3):
        features = torch.cat(differentiable.all_gather(body(x)))
        optimizer.zero_grad()
        (classes(features) - RANK).square().mean().backward()
        optimizer.step()


@faulty("gradients-differ", step=0)
def dtensor_calls_different_data_replicated():
    norm, layer = nn.LayerNorm(6), nn.Linear(6, 3)
    mesh = init_device_mesh("cpu", (WORLD,))
    model = nn.Sequential(norm, distribute_module(layer, mesh))
    optimizer = sgd(model, foreach=False)
    for x, y in batches(3):
        optimizer.zero_grad()
        mse_loss(layer(DTensor.from_local(norm(x), mesh, run_check=False)).to_local(), y).backward()
        optimizer.step()  # culprit


freeze_imports()
main()
