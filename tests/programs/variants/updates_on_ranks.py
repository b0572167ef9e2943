"""Programs for the rules on updates that need two ranks."""

import torch
import torch.distributed as dist
from harness import correct, faulty, main
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

RANKS = 2


def mlp():
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
    torch.manual_seed(1 + dist.get_rank())
    return model


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def batches(count):
    return [(torch.randn(8, 4), torch.randn(8, 2)) for _ in range(count)]


@faulty("shards-scaled-differently", step=0)
def clips_the_local_shards():
    model = sharded(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches(3):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        shards = [parameter.grad.to_local() for parameter in model.parameters()]
        norm = torch.stack([shard.norm() for shard in shards]).norm()
        for shard in shards:
            shard.mul_((0.01 / norm).clamp(max=1))
        optimizer.step()  # culprit


@correct("shards-scaled-differently", "gradients-discarded", "parameter-not-optimized")
def clips_shards_after_accumulating_without_reduction():
    model = sharded(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    for index, (x, y) in enumerate(batches(6)):
        model.set_requires_gradient_sync(index % 2 == 1)
        mse_loss(model(x), y).backward()
        if index % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()


@faulty("parameter-not-optimized", step=0)
def optimizer_made_before_sharding():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())  # culprit
    sharded(model)
    for x, y in batches(3):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()


@faulty("gradients-not-cleared", step=1)
def sharded_gradients_pile_up():
    model = mlp()
    for part in (model[0], model[2], model):
        sharded(part)
    optimizer = torch.optim.AdamW(model.parameters())
    for x, y in batches(3):
        mse_loss(model(x), y).backward()  # culprit
        optimizer.step()


@correct("scheduler-on-idle-optimizer", "gradients-not-cleared", "update-has-no-effect")
def partitioned_optimizer_with_bucket_views_and_a_schedule():
    model = DistributedDataParallel(mlp(), gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    for x, y in batches(5):
        optimizer.zero_grad(set_to_none=False)
        mse_loss(model(x), y).backward()
        optimizer.step()
        scheduler.step()


@faulty("non-finite", step=2, blame=[1])
def one_rank_has_no_valid_target():
    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    for step, (x, y) in enumerate(batches(4)):
        valid = torch.full((8, 2), float((step, dist.get_rank()) != (2, 1)))
        optimizer.zero_grad()
        loss = ((model(x) - y).square() * valid).sum() / valid.sum()  # culprit
        loss.backward()
        optimizer.step()


main()
