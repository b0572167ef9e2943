"""Programs for the rules on several ranks, under Accelerate and torch's own parallel APIs."""

import torch
import torch.distributed.nn.functional as differentiable
from accelerate import Accelerator
from distributed_parts import RANK, WORLD, batches, dataset, mlp, sgd, train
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
from torch.utils.data import DataLoader, DistributedSampler

RANKS = 3


def prepared(loader, **options):
    accelerator, model = Accelerator(cpu=True, **options), mlp()
    return accelerator, *accelerator.prepare(model, sgd(model), loader)


def accumulate(accelerator, model, optimizer, loader):
    for x, y in loader:
        with accelerator.accumulate(model):
            prediction = model(x)
            accelerator.gather_for_metrics(prediction)
            loss = mse_loss(prediction, y)
            accelerator.reduce(loss, "mean")
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()


@correct("gather-cuts-gradient", "backward-through-collective", "samplers-do-not-partition")
def accelerate_gathers_metrics_while_accumulating():
    accumulate(*prepared(DataLoader(dataset(58), 4, shuffle=True), gradient_accumulation_steps=2))


@correct("same-data-on-all-ranks", "samplers-do-not-partition")
def accelerate_dispatches_from_rank_zero():
    from accelerate import DataLoaderConfiguration

    config = DataLoaderConfiguration(dispatch_batches=True)
    accumulate(*prepared(DataLoader(dataset(), 4), dataloader_config=config))


@correct("same-data-on-all-ranks", "samplers-do-not-partition")
def accelerate_splits_each_batch():
    from accelerate import DataLoaderConfiguration

    config = DataLoaderConfiguration(split_batches=True)
    accumulate(*prepared(DataLoader(dataset(), 12, shuffle=True), dataloader_config=config))


@faulty("samplers-do-not-partition", step=0)
def accelerate_shards_a_sharded_loader():
    data = dataset(108)
    accumulate(*prepared(DataLoader(data, 4, sampler=DistributedSampler(data))))  # culprit


@faulty("same-data-on-all-ranks", step=0)
def accelerate_is_not_given_the_loader():
    loader = DataLoader(dataset(16), 4, shuffle=True)  # culprit
    accumulate(*prepared(loader)[:3], loader)


@faulty("ddp-wrapper-bypassed", step=0)
def accelerate_trains_the_unwrapped_model():
    accelerator, model, optimizer, loader = prepared(DataLoader(dataset(), 4))
    for x, y in loader:
        accelerator.backward(mse_loss(accelerator.unwrap_model(model)(x), y))  # culprit
        optimizer.step()
        optimizer.zero_grad()


@faulty("gather-cuts-gradient", step=0)
def accelerate_gathers_the_keys():
    accelerator, model, optimizer, loader = prepared(DataLoader(dataset(), 4))
    for x, _ in loader:
        queries, keys = model(x), model(x.flip(1))
        scores = queries @ accelerator.gather(keys).detach().T  # culprit
        accelerator.backward(nn.functional.cross_entropy(scores, torch.arange(4) + 4 * RANK))
        optimizer.step()
        optimizer.zero_grad()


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


@correct("replicas-diverged", "gradients-differ", "update-after-no-sync")
def accelerate_local_sgd():
    from accelerate.local_sgd import LocalSGD

    accelerator, model, optimizer, loader = prepared(DataLoader(dataset(60), 4))
    with LocalSGD(accelerator, model, local_sgd_steps=3) as local:
        for batch in loader:
            train(model, optimizer, [batch])
            local.step()


@faulty("update-after-no-sync", step=0)
def accelerate_never_leaves_no_sync():
    accelerator, model, optimizer, loader = prepared(DataLoader(dataset(), 4))
    for x, y in loader:
        with accelerator.no_sync(model):  # culprit
            accelerator.backward(mse_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()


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


main()
