"""Sequences or weights that are sharded over two ranks, for the experiments on targets."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

RANKS = 2
VOCAB, WIDTH, LENGTH, BATCH = 30, 8, 16, 4


class Decoder(nn.Module):
    def __init__(self, is_causal=True):
        super().__init__()
        self.is_causal = is_causal
        self.embed, self.mix = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        x = self.mix(self.embed(ids))
        x = x + F.scaled_dot_product_attention(x, x, x, is_causal=self.is_causal)  # culprit
        return self.head(x)


def fit(model, loss_of):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(4):
        loss_of(torch.randint(VOCAB, (BATCH, LENGTH))).backward()
        optimizer.step()
        optimizer.zero_grad()


def own_shard(tensor):
    return tensor.chunk(RANKS, dim=1)[dist.get_rank()].contiguous()


def own_samples(tensor):
    return tensor.chunk(RANKS)[dist.get_rank()]


@faulty("target-shift", says="next shard")
def shards_are_shifted():
    model = DistributedDataParallel(Decoder())

    def loss_of(ids):
        ids = own_shard(ids)
        return F.cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:])  # culprit

    fit(model, loss_of)


@faulty("target-shift", says="wrap")
def shards_are_rolled():
    model = DistributedDataParallel(Decoder())

    def loss_of(ids):
        ids = own_shard(ids)
        return F.cross_entropy(model(ids).mT, ids.roll(-1, 1))  # culprit

    fit(model, loss_of)


@correct("target-shift", "reads-own-target", "end-not-scored")
def sequence_is_shifted_and_then_sharded():
    model = DistributedDataParallel(Decoder())

    def loss_of(ids):
        labels = F.pad(ids[:, 1:], (0, 1), value=-100)
        return F.cross_entropy(model(own_shard(ids)).mT, own_shard(labels))

    fit(model, loss_of)


def fit_fully_sharded(model):
    for module in (model.mix, model):
        fully_shard(module)

    def loss_of(ids):
        ids = own_samples(ids)
        return F.cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:])

    fit(model, loss_of)


@faulty("reads-own-target")
def fully_sharded_without_causal_mask():
    fit_fully_sharded(Decoder(is_causal=False))


@correct("target-shift", "reads-own-target", "samples-mix", "input-ignored")
def fully_sharded_decoder():
    fit_fully_sharded(Decoder())


main()
