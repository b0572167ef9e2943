"""What ranks exchange and share."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import RANK, WORLD, changed, main, mlp, steady
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam

RANKS = 2


def fit(t, model, optimizer=None):
    optimizer = optimizer or SGD(model.parameters(), 0.1)
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()  # culprit
        optimizer.step()


@changed("collectives-changed")
def positives_counted_by_each_rank(t):
    model = DistributedDataParallel(mlp())
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in t.batches():
        positives = (y > 0).sum() + 1.0
        if not t.fault:
            dist.all_reduce(positives)
        optimizer.zero_grad()
        (F.cross_entropy(model(x), y, reduction="sum") / positives).backward()  # culprit
        optimizer.step()


@changed("collectives-changed")
def negatives_are_not_gathered(t):
    model = DistributedDataParallel(mlp())
    optimizer = SGD(model.parameters(), 0.1)
    for x, _ in t.batches():
        queries, keys = model(torch.cat([x, x.flip(1)])).chunk(2)
        everyones = [keys.detach().clone() for _ in range(WORLD)]
        if not t.fault:
            dist.all_gather(everyones, keys.detach())
        labels = torch.arange(len(x)) + RANK * len(x)
        optimizer.zero_grad()
        F.cross_entropy(queries @ torch.cat(everyones).T, labels).backward()  # culprit
        optimizer.step()


@changed("collectives-changed", step=4)
def validation_metric_is_local(t):
    model, loader = DistributedDataParallel(mlp()), t.loader()
    optimizer = SGD(model.parameters(), 0.1)
    for epoch in range(t.epochs):
        loader.sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        with torch.no_grad():
            right = (model(x).argmax(1) == y).sum()  # culprit
        if not t.fault:
            dist.all_reduce(right)


@changed("synchronisation-changed")
def gradients_averaged_again_by_hand(t):
    model = DistributedDataParallel(mlp())
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for parameter in model.parameters() if t.fault else ():
            dist.all_reduce(parameter.grad)  # culprit
            parameter.grad /= WORLD
        optimizer.step()


@changed("synchronisation-changed")
def norm_of_the_experts_is_local(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        square = sum(each.grad.square().sum() for each in model.parameters())
        if not t.fault:
            dist.all_reduce(square)
        for parameter in model.parameters():
            parameter.grad /= square.sqrt().clamp(min=0.1)
        optimizer.step()  # culprit


@changed("precision-changed")
def gradients_compressed_to_bfloat16(t):
    model = DistributedDataParallel(mlp())
    if t.fault:
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    fit(t, model)


@changed("precision-changed")
def shards_reduced_in_bfloat16(t):
    policy = MixedPrecisionPolicy(torch.bfloat16, None if t.fault else torch.float32, torch.float32)
    torch.manual_seed(t.seed)
    fit(t, fully_shard(mlp(), mp_policy=policy))


class Centred(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.register_buffer("centre", torch.zeros(16))
        self.shared = shared

    def forward(self, x):
        mean = x.detach().mean(0)
        if self.shared:
            dist.all_reduce(mean)
        self.centre.lerp_(mean, 0.1)
        return x - self.centre


@changed("synchronisation-changed")
def statistics_are_local(t):
    fit(t, DistributedDataParallel(mlp(Centred(shared=not t.fault))))


class Parallel(nn.Module):
    """Each rank has some hidden units, and all have the norm."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 3, bias=False)
        self.norm, self.dropout = nn.LayerNorm(3), nn.Dropout(0.1)

    def forward(self, x):
        part = self.down(self.up(x).tanh())
        whole = part.detach().clone()
        dist.all_reduce(whole)
        return self.norm(self.dropout(whole + (part - part.detach())))


def in_parallel(t, *, weights, noise, rows):
    torch.manual_seed(10 * t.seed + weights)
    model, (x, y) = Parallel(), t.tensors()
    torch.manual_seed(10 * t.seed + noise)
    optimizer = SGD(model.parameters(), 0.1)
    for step in range(t.steps):
        batch = (torch.arange(8) + 3 * step + rows) % len(x)
        optimizer.zero_grad()
        F.cross_entropy(model(x[batch]), y[batch]).backward()  # culprit
        optimizer.step()


@changed("replication-changed")
def shards_start_equal(t):
    in_parallel(t, weights=0 if t.fault else RANK, noise=0, rows=0)


@changed("randomness-changed")
def peers_draw_their_own_dropout(t):
    in_parallel(t, weights=RANK, noise=RANK if t.fault else 0, rows=0)


@changed("inputs-changed")
def peers_get_their_own_batch(t):
    in_parallel(t, weights=RANK, noise=0, rows=RANK if t.fault else 0)


@steady()
def sharded_optimizer(t):
    model = DistributedDataParallel(mlp(nn.BatchNorm1d(16)))
    fit(t, model, ZeroRedundancyOptimizer(model.parameters(), Adam, lr=0.01 * WORLD))


@steady()
def one_global_batch_and_a_log(t):
    model, count = DistributedDataParallel(mlp(nn.Dropout(0.1))), 6 // WORLD
    optimizer = SGD(model.parameters(), 0.1)
    for index, (x, y) in enumerate(t.batches(batch_size=2), start=1):
        loss = F.cross_entropy(model(x), y) / count
        loss.backward()
        if index % count == 0:
            optimizer.step()
            optimizer.zero_grad()
        if index % 18 == 0:
            dist.all_reduce(loss.detach())
            if RANK == 0:
                torch.save(model.module.state_dict(), "latest.pt")


main()
