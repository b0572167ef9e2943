"""Programs for the rules on what each rank is given: data, noise and settings."""

import random

import numpy as np
import torch
from distributed_parts import RANK, WORLD, batches, dataset, freeze_imports, mlp, sgd, train
from harness import correct, faulty, main
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler, Subset

RANKS = 3


def fit(data, *middle):
    model = DDP(mlp(*middle))
    train(model, sgd(model), data)


def sharded_loader():
    return DataLoader(dataset(), 4, sampler=DistributedSampler(dataset()))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(dataset(16))


class TextModel(nn.Linear):
    def forward(self, texts, weights):
        codes = torch.tensor([list(text.encode()) for text in texts]) / 100
        return (super().forward(codes)[:, 0] * weights).square().mean()


def fit_on_texts(is_sharded):
    data = [{"text": f"{number:04}", "weight": 1.0 + number // 12} for number in range(48)]
    sampler = DistributedSampler(data, shuffle=False) if is_sharded else None
    model = DDP(TextModel(4, 1))
    optimizer = sgd(model)
    for batch in DataLoader(data, 4, sampler=sampler):  # culprit
        optimizer.zero_grad()
        model(batch["text"], batch["weight"]).backward()
        optimizer.step()


@faulty("same-data-on-all-ranks", step=0)
def loads_the_same_texts():
    fit_on_texts(is_sharded=False)


@faulty("same-data-on-all-ranks", step=0)
def notes_the_rank_in_equal_batches():
    model = DDP(nn.Linear(4, 1))
    optimizer = sgd(model)
    data = [{"x": x, "loaded by": f"rank {RANK}"} for x in torch.arange(64.0).view(16, 4) / 64]
    for batch in DataLoader(data, 4):  # culprit
        optimizer.zero_grad()
        model(batch["x"]).square().mean().backward()
        optimizer.step()


@correct("same-data-on-all-ranks")
def loads_its_own_texts_with_equal_weights():
    fit_on_texts(is_sharded=True)


@faulty("same-data-on-all-ranks", step=0)
def streams_everything_under_fsdp2():
    model = fully_shard(mlp(), mesh=init_device_mesh("cpu", (WORLD,)))
    train(model, sgd(model), DataLoader(Stream(), 4))  # culprit


@faulty("same-data-on-all-ranks", step=0)
def gives_the_sampler_the_rank_on_its_node():
    data = dataset()
    fit(DataLoader(data, 4, sampler=DistributedSampler(data, WORLD, RANK % 2)))  # culprit


@faulty("same-data-on-all-ranks", step=0)
def draws_offsets_with_one_seed_under_fsdp1():
    model = FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"))
    optimizer, data = sgd(model), dataset()
    for _ in range(3):
        x, y = data[torch.randint(48, (8,))]
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()  # culprit
        optimizer.step()


@correct("same-data-on-all-ranks", "samplers-do-not-partition")
def slices_the_global_batch():
    loader = DataLoader(dataset(), 12, shuffle=True)
    fit((x[RANK::WORLD], y[RANK::WORLD]) for x, y in loader)


@correct("same-data-on-all-ranks")
def same_inputs_with_targets_of_its_own():
    fit((x, y + RANK) for x, y in batches(3, seed=0))


@faulty("samplers-do-not-partition", step=0)
def own_sampler_shuffles_by_rank():
    class Shuffled(Sampler):
        def __iter__(self):
            order = torch.randperm(48, generator=torch.Generator().manual_seed(RANK))
            return iter(order[RANK::WORLD].tolist())

    fit(DataLoader(dataset(), 4, sampler=Shuffled()))  # culprit


@faulty("samplers-do-not-partition", step=4)
def sets_the_epoch_on_the_main_rank():
    data = dataset()
    sampler = DistributedSampler(data)  # culprit
    model, loader = DDP(mlp()), DataLoader(data, 4, sampler=sampler)
    optimizer = sgd(model)
    for epoch in range(2):
        sampler.set_epoch(epoch + epoch * (RANK == 0))
        train(model, optimizer, loader)


@faulty("samplers-do-not-partition", step=0)
def counts_more_replicas_than_there_are():
    data = dataset()
    fit(DataLoader(data, 2, sampler=DistributedSampler(data, 2 * WORLD, RANK)))  # culprit


@correct("samplers-do-not-partition", "same-data-on-all-ranks")
def pads_and_drops_the_last():
    data = dataset(23)
    fit(DataLoader(data, 5, sampler=DistributedSampler(data), drop_last=True))


@correct("samplers-do-not-partition", "same-data-on-all-ranks")
def each_rank_has_a_subset():
    fit(DataLoader(Subset(dataset(), range(RANK, 48, WORLD)), 4, shuffle=True))


@correct("samplers-do-not-partition")
def draws_with_replacement_on_each_rank():
    generator = torch.Generator().manual_seed(RANK)
    sampler = torch.utils.data.WeightedRandomSampler(torch.ones(48), 16, generator=generator)
    fit(DataLoader(dataset(), 4, sampler=sampler))


@faulty("same-noise-on-all-ranks", step=0)
def masks_the_same_features():
    torch.manual_seed(1)  # culprit
    fit((x * (torch.rand_like(x) > 0.3), y) for x, y in sharded_loader())


@faulty("same-noise-on-all-ranks", step=0, severity="info")
def adds_the_same_noise_without_a_loader():
    torch.manual_seed(1)  # culprit
    x, y = dataset()[RANK::WORLD]
    fit(
        (part + torch.randn_like(part), target)
        for part, target in zip(x.chunk(4), y.chunk(4), strict=True)
    )


@faulty("same-noise-on-all-ranks", step=0, severity="info")
def drops_the_same_units():
    torch.manual_seed(1)  # culprit
    fit(sharded_loader(), nn.Dropout(0.2))


@correct("ranks-differ-in-setup")
def agrees_on_a_random_scale():
    random.seed(1)
    torch.manual_seed(RANK)
    fit((x * random.choice([1, 2]) + torch.randn_like(x), y) for x, y in sharded_loader())


@correct()
def draws_the_global_batch_and_takes_its_slice():
    fit((x[RANK::WORLD], x[RANK::WORLD, :3]) for x in (torch.randn(12, 6) for _ in range(4)))


@faulty("same-noise-on-all-ranks", step=0)
def draws_the_same_time_steps_without_a_loader():
    class Denoiser(nn.Linear):
        def forward(self, x, time):
            return super().forward(x) * time

    model = DDP(Denoiser(6, 6))
    optimizer = sgd(model)
    torch.manual_seed(1)  # culprit
    for x, _ in batches(4):
        noise, time = torch.randn_like(x), torch.rand(8, 1)
        optimizer.zero_grad()
        mse_loss(model(x.lerp(noise, time), time), noise).backward()
        optimizer.step()


@faulty("same-noise-on-all-ranks", step=0)
def augments_with_numpy_seeded_alike():
    def augment(samples):
        x, y = torch.utils.data.default_collate(samples)
        return x + torch.from_numpy(np.random.randn(*x.shape)).float(), y

    torch.manual_seed(RANK)
    np.random.seed(1)  # culprit
    fit(DataLoader(dataset(), 4, sampler=DistributedSampler(dataset()), collate_fn=augment))


@correct("samplers-do-not-partition", "same-data-on-all-ranks")
def own_sampler_repeats_for_augmentation():
    order = torch.randperm(48).repeat_interleave(2)[:48]
    fit(DataLoader(dataset(), 4, sampler=order[RANK::WORLD].tolist()))


@faulty("ranks-differ-in-setup", step=0, blame=[2], severity="info")
def one_rank_multiplies_less_exactly():
    torch.set_float32_matmul_precision("high" if RANK == 2 else "highest")
    model = DDP(mlp())
    mse_loss(model(torch.ones(2, 6) * RANK), torch.ones(2, 3)).backward()  # culprit
    torch.set_float32_matmul_precision("highest")


freeze_imports()
main()
