"""Programs for the rules on loaders, in one process."""

import itertools
import random

import numpy as np
import torch
from harness import correct, faulty, main
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

RANKS = 1


def learner():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def learn(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return learn


def prefetched(loader):
    batches = iter(loader)  # culprit
    ahead = next(batches)
    for batch in batches:
        yield ahead
        ahead = batch
    yield ahead


@faulty("shuffle-repeats", step=3)
def generator_seeded_in_each_epoch():
    learn, data = learner(), torch.randn(24, 4)
    for _ in range(2):
        generator = torch.Generator().manual_seed(1)
        for x in prefetched(DataLoader(data, 8, shuffle=True, generator=generator)):
            learn(x)


@faulty("shuffle-repeats", step=3)
def endless_loader_never_sets_the_epoch():
    learn, data = learner(), torch.randn(48, 4)
    sampler = DistributedSampler(data, num_replicas=1, rank=0)  # culprit
    loader = DataLoader(data, 16, sampler=sampler, num_workers=1, persistent_workers=True)
    for x in itertools.islice((x for _ in itertools.count() for x in loader), 7):
        learn(x)


@faulty("shuffle-repeats", step=3)
def subset_sampler_seeded_in_each_epoch():
    learn, data, generator = learner(), torch.randn(32, 4), torch.Generator()
    loader = DataLoader(data, 8, sampler=SubsetRandomSampler(range(24), generator))
    for _ in range(2):
        generator.manual_seed(5)
        for x in loader:  # culprit
            learn(x)


@correct("shuffle-repeats", "same-batch-every-step")
def fixed_orders_and_weighted_draws():
    learn, data = learner(), torch.randn(24, 4)
    fixed = DataLoader(data, 8, sampler=torch.randperm(24).tolist())
    weighted = DataLoader(data, 8, sampler=WeightedRandomSampler(torch.rand(24), 24))
    for loader in (fixed, fixed, weighted, weighted):
        for x in loader:
            learn(x)


@correct("shuffle-repeats")
def paired_loaders_share_a_seed():
    learn = learner()
    first, second = (
        DataLoader(torch.randn(24, 4), 8, shuffle=True, generator=torch.Generator().manual_seed(1))
        for _ in range(2)
    )
    for _ in range(2):
        for loader in (first, second):
            for x in loader:
                learn(x)


@correct("shuffle-repeats", "reseeded-every-step", "same-batch-every-step")
def sweep_repeats_the_seed_for_each_trial():
    data = torch.randn(24, 4)
    for _ in range(4):
        torch.manual_seed(3)
        learn = learner()
        for x in DataLoader(data, 8, shuffle=True):
            learn(x + torch.randn_like(x))


class Stream(IterableDataset):
    def __iter__(self):
        generator = torch.Generator().manual_seed(0)
        return (torch.randn(4, generator=generator) for _ in range(64))


@faulty("same-batch-every-step", step=1)
def restarts_a_stream_for_every_batch():
    learn, loader = learner(), DataLoader(Stream(), batch_size=8)
    for _ in range(4):
        learn(next(iter(loader)))  # culprit


@faulty("same-batch-every-step", step=1)
def loop_trains_on_the_batch_that_was_peeked_at():
    learn, loader = learner(), DataLoader(torch.randn(40, 4), batch_size=8, shuffle=True)
    x = next(iter(loader))
    for _batch in loader:  # culprit
        learn(x)


@correct("same-batch-every-step")
def first_batch_of_a_fresh_shuffle():
    learn, data = learner(), torch.randn(32, 4)
    shuffled, whole = DataLoader(data, 8, shuffle=True), DataLoader(data, 32)
    for loader in [shuffled] * 4 + [whole] * 4:
        learn(next(iter(loader)))


@correct("same-batch-every-step")
def watches_a_fixed_batch_while_training():
    model, watched = nn.Linear(4, 1), DataLoader(torch.randn(32, 4), 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x in DataLoader(torch.randn(40, 4), 8):
        loss = model(x).square().mean()
        next(iter(watched)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@correct("same-batch-every-step")
def echoes_each_batch():
    learn = learner()
    for x in DataLoader(torch.randn(24, 4), 8):
        for _ in range(4):
            learn(x)


def sequences():
    return [{"tokens": torch.randn(3 + index % 4, 4)} for index in range(12)]


@faulty("batch-collapsed", step=0)
def collate_returns_inside_its_loop():
    def collate(samples):  # noqa: RET503
        rows = []
        for sample in samples:
            rows.append(sample["tokens"])
            return nn.utils.rnn.pad_sequence(rows, batch_first=True)

    learn = learner()
    for x in DataLoader(sequences(), 4, collate_fn=collate):  # culprit
        learn(x)


@correct("batch-collapsed")
def packs_into_one_row():
    def collate(samples):
        return torch.cat([sample["tokens"] for sample in samples])[None]

    learn = learner()
    for workers in (0, 1):
        for x in DataLoader(sequences(), 4, collate_fn=collate, num_workers=workers):
            learn(x)


@correct("batch-collapsed")
def packs_and_drops_padding_and_other_columns():
    def collate(samples):
        return torch.cat([sample["tokens"][sample["mask"]] for sample in samples])[None]

    data = [{"tokens": torch.randn(16, 4), "mask": torch.arange(16) < 5 + n % 3} for n in range(12)]
    learn = learner()
    for x in DataLoader(data, 4, collate_fn=collate):
        learn(x)


class Noise(Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.tensor([self.draw() for _ in range(4)])


@faulty("workers-repeat-each-other", step=1)
def workers_inherit_one_generator():
    learn, data = learner(), Noise(np.random.default_rng(0).random)
    for x in DataLoader(data, 8, num_workers=2):  # culprit
        learn(x)


@faulty("workers-repeat-each-other", step=1)
def stream_is_not_split_among_workers():
    learn = learner()
    for x in DataLoader(Stream(), 16, num_workers=2):  # culprit
        learn(x)


@correct("workers-repeat-each-other")
def workers_draw_from_the_global_generator():
    learn = learner()
    for x in DataLoader(Noise(random.random), 8, num_workers=2):
        learn(x)


main()
