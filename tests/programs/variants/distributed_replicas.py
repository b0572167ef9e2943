"""Programs for the rules on replicas."""

import copy

import torch
import torch.distributed as dist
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
from torch.distributed.algorithms.join import Join
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel as DDP

RANKS = 3


def train_without_ddp(model):
    optimizer = sgd(model)
    for x, y in batches(3):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()  # culprit
        average(gradients(model))
        optimizer.step()


@faulty("replicas-diverged", step=0, blame=[])
def never_broadcasts_the_initial_weights():
    torch.manual_seed(RANK)  # culprit
    train_without_ddp(mlp())


@faulty("replicas-diverged", step=0, blame=[0])
def loads_on_one_rank_without_ddp():
    model, pretrained = mlp(), mlp().state_dict()
    if RANK == 0:
        model.load_state_dict(pretrained)  # culprit
    train_without_ddp(model)


@faulty("replicas-diverged", step=0)
def turns_off_the_initial_broadcast():
    torch.manual_seed(RANK)
    model = DDP(mlp(), init_sync=False)  # culprit
    train(model, sgd(model), batches(2))


@faulty("replicas-diverged", step=2, blame=[0])
def prunes_on_the_main_rank():
    model = DDP(mlp())
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(4)):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()  # culprit
        optimizer.step()
        if RANK == 0 and step == 1:
            model.module[0].weight.data[:2] = 0


@faulty("replicas-diverged", step=2, blame=[0])
def restores_the_optimizer_on_one_rank():
    model = DDP(mlp())
    optimizer = sgd(model, momentum=0.9)
    train(model, optimizer, batches(2))
    state, optimizer = copy.deepcopy(optimizer.state_dict()), sgd(model, momentum=0.9)
    if RANK == 0:
        optimizer.load_state_dict(state)  # culprit
    train(model, optimizer, batches(2, RANK + 10))


@faulty("replicas-diverged", step=2, blame=[0])
def evaluates_the_average_and_keeps_it():
    model = DDP(mlp())
    optimizer, shadow = sgd(model), copy.deepcopy(model.module.state_dict())
    for epoch in range(2):
        train(model, optimizer, batches(2, RANK + 10 * epoch))
        if RANK == 0:
            model.module.load_state_dict(shadow)  # culprit
            with torch.no_grad():
                model.module(torch.ones(2, 6))


@correct("replicas-diverged")
def evaluates_the_average_and_swaps_back():
    model = DDP(mlp())
    optimizer, shadow = sgd(model), copy.deepcopy(model.module.state_dict())
    for epoch in range(2):
        train(model, optimizer, batches(2, RANK + 10 * epoch))
        if RANK == 0:
            live = copy.deepcopy(model.module.state_dict())
            model.module.load_state_dict(shadow)
            model.module(torch.ones(2, 6))  # without no_grad
            model.module.load_state_dict(live)
        dist.barrier()


@correct("replicas-diverged", "gradients-differ", "update-after-no-sync")
def sharpness_aware_with_a_local_first_pass():
    model = DDP(mlp())
    optimizer = sgd(model)
    for x, y in batches(3):
        with model.no_sync():
            mse_loss(model(x), y).backward()
        saved = [each.detach().clone() for each in model.parameters()]
        for parameter in model.parameters():
            parameter.data += 0.05 * parameter.grad
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        for parameter, old in zip(model.parameters(), saved, strict=True):
            parameter.data.copy_(old)
        optimizer.step()
        optimizer.zero_grad()


@faulty("gradients-differ", step=0)
def broadcasts_and_never_averages():
    model = mlp()
    broadcast(model)
    optimizer = sgd(model)
    for x, y in batches(3):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()  # culprit


@correct("replicas-diverged", "gradients-differ", "update-skipped-on-some-ranks")
def only_the_server_updates():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches(3):
        broadcast(model)
        optimizer.zero_grad()
        (mse_loss(model(x), y) / WORLD).backward()
        for gradient in gradients(model):
            dist.reduce(gradient, 0)
        if RANK == 0:
            optimizer.step()


@correct("replicas-diverged", "gradients-differ", "hyperparameters-differ")
def each_rank_updates_its_share_and_broadcasts():
    model = DDP(mlp())
    parameters = list(model.parameters())
    optimizer = torch.optim.Adam(parameters[RANK::WORLD])
    for x, y in batches(3):
        model.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()
        for index, parameter in enumerate(parameters):
            dist.broadcast(parameter.data, index % WORLD)


@faulty("gradients-differ", step=0)
def clips_after_ddp_by_its_own_loss():
    model = DDP(mlp())
    optimizer = sgd(model)
    for x, y in batches(3):
        optimizer.zero_grad()
        loss = mse_loss(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1 * loss.item())  # culprit
        optimizer.step()


@faulty("gradients-differ", step=0)
def averages_only_the_matrices():
    model = mlp()
    broadcast(model)
    optimizer = sgd(model)
    for x, y in batches(3):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        average(each for each in gradients(model) if each.dim() > 1)
        optimizer.step()  # culprit


@faulty("gradients-differ", step=0)
def learns_a_loss_weight_outside_the_wrapper():
    model, criterion = DDP(mlp()), nn.Linear(3, 3)
    optimizer = sgd(nn.ModuleList([model, criterion]))
    for x, y in batches(3):
        optimizer.zero_grad()
        mse_loss(criterion(model(x)), y).backward()
        optimizer.step()  # culprit


@faulty("hyperparameters-differ", step=1, blame=[0])
def steps_the_scheduler_where_it_logs():
    model = DDP(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for batch in batches(3):
        train(model, optimizer, [batch])
        if RANK == 0:
            scheduler.step()  # culprit


@faulty("hyperparameters-differ", step=1, blame=[2])
def decays_the_rate_of_one_shard():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(mlp(), mesh=init_device_mesh("cpu", (WORLD,)))
    optimizer = sgd(model)
    for x, y in batches(3):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()  # culprit
        if RANK == WORLD - 1:
            optimizer.param_groups[0]["lr"] /= 2


@correct("hyperparameters-differ", "update-skipped-on-some-ranks", "collective-mismatch")
def joins_over_two_epochs():
    model = DDP(mlp(nn.BatchNorm1d(12)))
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for epoch in range(2):
        with Join([model]):
            train(model, optimizer, batches(2 + (RANK + epoch) % 2, RANK + 10 * epoch))
        scheduler.step()


@faulty("update-skipped-on-some-ranks", step=1, blame=[2])
def skips_a_large_loss_after_accumulating():
    model = DDP(mlp())
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(4)):
        y = y + 30 * (RANK == 2 and step == 1)
        optimizer.zero_grad()
        for part, target in zip(x.chunk(2), y.chunk(2), strict=True):
            loss = mse_loss(model(part), target)
            loss.backward()
        if loss < 100:
            optimizer.step()  # culprit


@faulty("update-skipped-on-some-ranks", step=0, blame=[0])
def restores_the_scale_on_one_rank():
    model = DDP(mlp())
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=64.0)
    if RANK == 0:
        scaler.load_state_dict(scaler.state_dict() | {"scale": 8.0})
    for x, y in batches(3):
        optimizer.zero_grad()
        scaler.scale(mse_loss(model(x), y)).backward()  # culprit
        scaler.step(optimizer)
        scaler.update()


@correct("update-skipped-on-some-ranks")
def all_skip_by_a_shared_flag():
    model = DDP(mlp())
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(5)):
        optimizer.zero_grad()
        loss = mse_loss(model(x), y + 30 * (RANK == 2 and step == 1))
        loss.backward()
        worst = loss.detach().clone()
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        if worst < 100:
            optimizer.step()


class Centred(nn.Module):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce
        self.register_buffer("centre", torch.zeros(12))

    def forward(self, x):
        mean = x.detach().mean(0)
        average([mean] * self.reduce)
        self.centre = 0.9 * self.centre + 0.1 * mean
        return x - self.centre


@faulty("buffers-diverged", step=0)
def centres_by_the_local_batch():
    train_without_ddp(mlp(Centred(reduce=False)))


@correct("buffers-diverged")
def centres_by_the_global_batch():
    model = DDP(mlp(Centred(reduce=True), nn.BatchNorm1d(12)), broadcast_buffers=False)
    train(model, sgd(model), batches(3))


@correct("buffers-diverged")
def averages_its_buffers_after_each_epoch():
    model = DDP(mlp(Centred(reduce=False)), broadcast_buffers=False)
    optimizer = sgd(model)
    for epoch in range(2):
        train(model, optimizer, batches(3, RANK + 10 * epoch))
        average(model.buffers())


freeze_imports()
main()
