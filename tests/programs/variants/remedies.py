"""Faults whose remedy depends on the evidence. test_variants.py checks a part of each."""

import torch
import torch.distributed as dist
from distributed_parts import (
    RANK,
    WORLD,
    average,
    batches,
    broadcast,
    dataset,
    freeze_imports,
    gradients,
    mlp,
    sgd,
    train,
)
from harness import faulty, main
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

RANKS = 2


def by_hand(before_update=lambda model: None, after_update=lambda model: None, steps=3):
    model = mlp()
    broadcast(model)
    optimizer = sgd(model)
    for x, y in batches(steps):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        before_update(model)
        optimizer.step()  # culprit
        after_update(model)


@faulty("gradients-differ", step=0, remedy="All-reduce these gradients")
def reduces_only_the_loss():
    by_hand(lambda model: dist.all_reduce(torch.ones(())))


@faulty("gradients-differ", step=0, remedy="Copy the result back")
def reduces_a_flat_copy():
    by_hand(lambda model: average([nn.utils.parameters_to_vector(gradients(model))]))


@faulty("gradients-differ", step=0, remedy="Copy the result back")
def reduces_clones():
    by_hand(lambda model: average(each.clone() for each in gradients(model)))


@faulty("gradients-differ", step=0, remedy="Copy the result back")
def reduces_a_copy_and_begins_alike_by_one_seed():
    torch.manual_seed(0)
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches(3):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        average([nn.utils.parameters_to_vector(gradients(model))])
        optimizer.step()  # culprit


@faulty("gradients-differ", step=9, remedy="All-reduce these gradients")
def second_fold_reduces_nothing():
    by_hand(lambda model: average(gradients(model)), steps=9)
    by_hand()


@faulty("replicas-diverged", step=9, remedy="one seed")
def second_fold_is_never_broadcast():
    by_hand(lambda model: average(gradients(model)), steps=9)
    torch.manual_seed(RANK)  # culprit
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches(3):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        average(gradients(model))
        optimizer.step()


@faulty("gradients-differ", step=0, remedy="Move this call")
def reduces_after_the_update():
    by_hand(after_update=lambda model: average(gradients(model)))


@faulty("gradients-differ", step=0, remedy="trace replay --step 0")
def divides_by_its_own_count():
    def reduce(model):
        for gradient in gradients(model):
            dist.all_reduce(gradient)
            gradient /= 2 + RANK

    by_hand(reduce)


@faulty("gradients-differ", step=0, remedy="the group of all replicas")
def reduces_in_a_group_of_its_own():
    group, _ = dist.new_subgroups(1)
    by_hand(lambda model: [dist.all_reduce(each, group=group) for each in gradients(model)])


@faulty("gradients-differ", step=0, remedy="all_reduce in its place")
def reduces_to_one_rank():
    by_hand(lambda model: [dist.reduce(each, 0) for each in gradients(model)])


@faulty("gradients-differ", step=0, remedy="All-reduce these gradients")
def leaves_out_the_biases():
    by_hand(lambda model: average(each for each in gradients(model) if each.dim() > 1))


@faulty("gradients-differ", step=0, remedy="before wrapping")
def converts_after_the_wrap():
    model = DDP(mlp())
    model.double()  # culprit
    train(model, sgd(model), ((x.double(), y.double()) for x, y in batches(3)))


@faulty("gradients-differ", step=0, remedy="before wrapping")
def swaps_the_data_after_the_wrap():
    model = DDP(mlp(), find_unused_parameters=True)  # culprit
    for parameter in model.parameters():
        parameter.data = parameter.data.double()
    train(model, sgd(model), ((x.double(), y.double()) for x, y in batches(3)))


@faulty("parameter-added-after-wrap", step=0, remedy="before wrapping")
def loads_by_assignment_after_the_wrap():
    model = DDP(mlp())
    model.module.load_state_dict(mlp().state_dict(), assign=True)  # culprit
    train(model, sgd(model), batches(3))


@faulty("gradients-differ", step=0, remedy="find_unused_parameters")
def never_uses_a_parameter():
    inner = mlp()
    inner.spare = nn.Parameter(torch.ones(3))
    model = DDP(inner)  # culprit
    train(model, sgd(model), batches(1))


@faulty("gradients-differ", step=0, remedy="call backward once")
def goes_backward_twice_through_one_forward():
    model = DDP(mlp())
    optimizer = sgd(model)
    for x, y in batches(3):
        optimizer.zero_grad()
        output = model(x)
        mse_loss(output, y).backward(retain_graph=True)
        output.abs().mean().backward()  # culprit
        optimizer.step()


@faulty("gradients-differ", step=0, remedy="the module that it wraps")
def learns_outside_the_wrapper():
    model, criterion = DDP(mlp()), nn.Linear(3, 3)
    optimizer = sgd(nn.ModuleList([model, criterion]))
    for x, y in batches(3):
        optimizer.zero_grad()
        mse_loss(criterion(model(x)), y).backward()
        optimizer.step()  # culprit


@faulty("replicas-diverged", step=0, remedy="or broadcast them before training")
def skips_the_initial_broadcast():
    torch.manual_seed(RANK)  # culprit
    model = DDP(mlp(), init_sync=False)
    train(model, sgd(model), batches(2))


@faulty("replicas-diverged", step=0, remedy="The broadcast in the trace")
def initialises_after_the_wrap():
    model = DDP(mlp())
    torch.manual_seed(RANK)  # culprit
    nn.init.normal_(model.module[0].weight, std=0.1)
    train(model, sgd(model), batches(2))


@faulty("replicas-diverged", step=0, remedy="Initialise them with one seed")
def initialises_hybrid_shards_apart():
    mesh = init_device_mesh("cpu", (WORLD, 1), mesh_dim_names=("replicate", "shard"))
    with torch.device("meta"):
        model = mlp()
    fully_shard(model, mesh=mesh)
    model.to_empty(device="cpu")  # culprit
    generator = torch.Generator().manual_seed(RANK)
    for parameter in model.parameters():
        parameter.detach().to_local().normal_(std=0.1, generator=generator)
    train(model, sgd(model), batches(2))


@faulty("replicas-diverged", step=0, remedy="Load the same state")
def loads_different_weights_on_every_rank():
    model = DDP(mlp())
    torch.manual_seed(RANK)
    model.module.load_state_dict(mlp().state_dict())  # culprit
    train(model, sgd(model), batches(2))


@faulty("replicas-diverged", step=0, remedy="does not show why")
def adds_its_own_noise_in_the_update():
    class Noisy(torch.optim.SGD):
        def step(self):
            super().step()
            for parameter in self.param_groups[0]["params"]:
                parameter.data += 0.01 * torch.randn_like(parameter)

    model = DDP(mlp())
    torch.manual_seed(RANK)
    optimizer = Noisy(model.parameters(), 0.05)
    for x, y in batches(2):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()  # culprit


def fit(data):
    model = DDP(mlp())
    train(model, sgd(model), data)


@faulty("same-data-on-all-ranks", step=0, remedy="from one seed")
def draws_offsets_with_one_seed():
    torch.manual_seed(7)  # culprit
    data = dataset()
    fit(data[torch.randint(48, (8,))] for _ in range(3))


@faulty("same-data-on-all-ranks", step=0, remedy="from one seed")
def generates_a_stream_with_one_seed():
    class Noise(IterableDataset):
        def __iter__(self):
            return ((torch.randn(6), torch.randn(3)) for _ in range(12))

    torch.manual_seed(7)  # culprit
    fit(DataLoader(Noise(), 4))


@faulty("same-data-on-all-ranks", step=0, remedy="from one seed")
def draws_with_replacement_and_one_seed():
    torch.manual_seed(7)  # culprit
    data = dataset()
    fit(DataLoader(data, 4, sampler=RandomSampler(data, True, 12)))


@faulty("same-data-on-all-ranks", step=0, remedy="does not show where")
def draws_from_a_generator_of_its_own():
    model = DDP(mlp())
    optimizer = sgd(model)
    for x, y in batches(3, seed=0):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()  # culprit
        optimizer.step()


@faulty("same-data-on-all-ranks", step=0, remedy="DistributedSampler")
def shuffles_without_a_sampler():
    fit(DataLoader(dataset(12), 4, shuffle=True))  # culprit


@faulty("same-data-on-all-ranks", step=0, remedy="its global rank")
def gives_every_sampler_one_rank():
    data = dataset(24)
    fit(DataLoader(data, 4, sampler=DistributedSampler(data, WORLD, 0)))  # culprit


@faulty("same-data-on-all-ranks", step=0, remedy="stream by rank")
def streams_one_file():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(zip(*dataset(12).tensors, strict=True))

    fit(DataLoader(Stream(), 4))  # culprit


freeze_imports()
main()
