"""Programs whose ranks each split the data into a training and a validation set."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset, random_split

RANKS = 2


def split(seed):
    x = torch.randn(192, 6, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(x, (x[:, 0] > 0).long())
    return random_split(data, [128, 64], torch.Generator().manual_seed(seed))


def fit(training, *evaluated):
    model = DistributedDataParallel(nn.Linear(6, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    sampler = DistributedSampler(training)
    loader = DataLoader(training, 32, sampler=sampler)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        for validation in evaluated:
            with torch.no_grad():
                for x, _ in validation:
                    model.module(x)


@faulty("evaluation-on-training-data", step=2, remedy="same seed on every rank")
def each_rank_draws_its_own_split():
    training, validation = split(seed=dist.get_rank())
    fit(training, DataLoader(validation, 64))  # culprit


@faulty("evaluation-on-training-data", step=2, remedy="same seed on every rank")
def only_one_rank_evaluates_its_own_split():
    training, validation = split(seed=dist.get_rank())
    loaders = [DataLoader(validation, 64)] if dist.get_rank() == 0 else []  # culprit
    fit(training, *loaders)


@correct("evaluation-on-training-data")
def ranks_share_a_split_and_measure_training_accuracy():
    training, validation = split(seed=0)
    parts = (Subset(training, range(64)), validation)
    fit(
        training,
        *(DataLoader(part, 32, sampler=DistributedSampler(part, shuffle=False)) for part in parts),
    )


main()
