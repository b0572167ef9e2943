"""Settings of the frameworks that shard or wrap a model."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from harness import RANK, WORLD, changed, main, mlp, steady
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam

RANKS = 2


def fit(t, model):
    optimizer = Adam(model.parameters())  # culprit
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()  # culprit
        optimizer.step()


def with_deepspeed(t, model, **settings):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 2}} | settings
    optimizer = Adam([each for each in model.parameters() if each.requires_grad])  # culprit
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for x, y in t.batches():
        engine.backward(F.cross_entropy(engine(x), y))  # culprit
        engine.step()  # culprit


@changed("calls-changed")
def engine_does_not_accumulate(t):
    with_deepspeed(t, mlp(), gradient_accumulation_steps=1 if t.fault else 2)


@changed("trained-parameters-changed")
def frozen_under_the_engine(t):
    model = mlp()
    model[2].weight.requires_grad = not t.fault  # culprit
    with_deepspeed(t, model)


@changed("trained-parameters-changed")
def frozen_among_flat_parameters(t):
    torch.manual_seed(t.seed)
    model = mlp()
    model[0].weight.requires_grad = not t.fault  # culprit
    fit(t, FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True))


@changed("magnitudes-changed")
def shards_of_the_norm_left_at_zero(t):
    with torch.device("meta"):
        model = mlp(nn.LayerNorm(16))
    fully_shard(model).to_empty(device="cpu")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = name == "1.weight" and not t.fault
            parameter.to_local().normal_(is_gain, 0.02)
    fit(t, model)


@changed("synchronisation-changed", same_seed=True)
def shards_summed_and_not_averaged(t):
    torch.manual_seed(t.seed)
    model = fully_shard(mlp())
    model.set_force_sum_reduction_for_comms(True)
    model.set_gradient_divide_factor(1.0 if t.fault else float(WORLD))
    fit(t, model)


@changed("loss-changed")
def loss_divided_although_accelerate_does(t):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), mlp()
    model, optimizer = accelerator.prepare(model, SGD(model.parameters(), 0.1))
    for x, y in t.batches(batch_size=4):
        with accelerator.accumulate(model):
            loss = F.cross_entropy(model(x), y)
            accelerator.backward(loss / 2 if t.fault else loss)  # culprit
            optimizer.step()
            optimizer.zero_grad()


@changed("loss-changed", same_seed=True)
def gathered_negatives_with_local_labels(t):
    model = DistributedDataParallel(mlp())
    optimizer = SGD(model.parameters(), 0.1)
    for x, _ in t.batches():
        queries, keys = model(torch.cat([x, x.flip(1)])).chunk(2)
        everyones = torch.empty(WORLD * len(x), 3)
        dist.all_gather_into_tensor(everyones, keys.detach())
        labels = torch.arange(len(x)) + (0 if t.fault else RANK * len(x))
        optimizer.zero_grad()
        F.cross_entropy(queries @ everyones.T, labels).backward()  # culprit
        optimizer.step()


@steady()
def tensor_parallel(t):
    torch.manual_seed(t.seed)
    model = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 3))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (WORLD,)), plan)
    optimizer, (x, y) = SGD(model.parameters(), 0.1), t.tensors()
    for _ in range(t.steps):
        rows = torch.randint(len(x), (8,))
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()


@steady()
def uneven_inputs(t):
    model = DistributedDataParallel(mlp())
    optimizer = SGD(model.parameters(), 0.1)
    with model.join():
        for x, y in list(t.batches())[: t.steps - RANK * t.data]:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


main()
