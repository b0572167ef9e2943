"""Programs in which ranks save and resume their own state, or decide for all of them."""

import copy

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANKS = 2


def mixture():
    """A shared layer, and an expert that is each rank's own."""
    torch.manual_seed(0)
    shared = nn.Linear(4, 4)
    torch.manual_seed(1 + dist.get_rank())
    model = nn.Sequential(shared, nn.Tanh(), nn.Linear(4, 3))
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def replicated(model=None):
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(model or nn.Linear(4, 3))
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


DATA = torch.Generator()


def train(model, optimizer, averaged=(), steps=3):
    averaged = list(averaged)
    for _ in range(steps):
        DATA.manual_seed(int(torch.randint(1 << 30, (), generator=DATA)) + dist.get_rank())
        F.mse_loss(model(torch.randn(8, 4, generator=DATA)), torch.ones(8, 3)).backward()
        for parameter in averaged:
            dist.all_reduce(parameter.grad)
            parameter.grad /= RANKS
        optimizer.step()
        optimizer.zero_grad()


def trained_mixture():
    model, optimizer = mixture()
    train(model, optimizer, model[0].parameters())
    return model, optimizer


def resume_mixture(weights_of, state_of):
    model, optimizer = trained_mixture()
    torch.save([model.state_dict(), optimizer.state_dict()], f"rank{dist.get_rank()}.pt")
    dist.barrier()
    model, optimizer = mixture()
    model.load_state_dict(torch.load(f"rank{weights_of}.pt")[0])  # culprit
    optimizer.load_state_dict(torch.load(f"rank{state_of}.pt")[1])  # culprit
    train(model, optimizer, model[0].parameters())


@faulty("trained-weights-not-saved", step=3)
def rank_0_saves_only_its_own_expert():
    model, _ = trained_mixture()
    torch.save(torch.get_rng_state(), f"rng{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), "mixture.pt")  # culprit


@faulty("ranks-overwrite-checkpoint", step=3)
def experts_go_to_one_file():
    model, _ = trained_mixture()
    torch.save(model.state_dict(), "experts.pt")  # culprit


@faulty("ranks-overwrite-checkpoint", step=3, remedy="DTensors")
def distributed_checkpoint_takes_experts_for_replicas():
    model, _ = trained_mixture()
    dcp.save({"model": model.state_dict()}, checkpoint_id="experts")  # culprit


@faulty("ranks-overwrite-checkpoint", step=3)
def optimizer_shards_go_to_one_file():
    model, optimizer = trained_mixture()
    torch.save(model.state_dict(), f"weights{dist.get_rank()}.pt")
    torch.save(optimizer.state_dict(), "optimizer.pt")  # culprit


@faulty("resume-with-wrong-state", step=3)
def all_ranks_load_the_expert_of_rank_0():
    resume_mixture(weights_of=0, state_of=0)


@faulty("resume-with-wrong-state", step=3)
def all_ranks_load_the_optimizer_of_rank_0():
    resume_mixture(weights_of=dist.get_rank(), state_of=0)


@correct("trained-weights-not-saved", "ranks-overwrite-checkpoint", "resume-with-wrong-state")
def each_rank_loads_its_own_file():
    resume_mixture(weights_of=dist.get_rank(), state_of=dist.get_rank())


@correct("trained-weights-not-saved", "ranks-overwrite-checkpoint", "resume-with-wrong-state")
def experts_are_gathered_before_the_save():
    model, _ = trained_mixture()
    states = [None] * RANKS
    dist.all_gather_object(states, model.state_dict())
    if dist.get_rank() == 0:
        torch.save(states, "gathered.pt")


@correct("trained-weights-not-saved", "ranks-overwrite-checkpoint", "resume-with-wrong-state")
def experts_have_their_own_names_in_a_distributed_checkpoint():
    model, _ = trained_mixture()
    state = {"shared": model[0].state_dict(), f"expert{dist.get_rank()}": model[2].state_dict()}
    dcp.save(state, checkpoint_id="named")


@correct("trained-weights-not-saved", "ranks-overwrite-checkpoint", "resume-with-wrong-state")
def replicas_write_the_same_file():
    model, optimizer = replicated(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))
    train(model, optimizer)
    torch.save([model.state_dict(), optimizer.state_dict(), torch.get_rng_state()], "same.pt")


@correct("trained-weights-not-saved", "ranks-overwrite-checkpoint", "resume-with-wrong-state")
def replicas_resume_from_rank_0():
    model, optimizer = replicated()
    train(model, optimizer)
    if dist.get_rank() == 0:
        torch.save([model.state_dict(), optimizer.state_dict()], "replica.pt")
    dist.barrier()
    model, optimizer = replicated()
    for part, state in zip((model, optimizer), torch.load("replica.pt"), strict=True):
        part.load_state_dict(state)
    train(model, optimizer)


@correct("trained-weights-not-saved", "ranks-overwrite-checkpoint", "resume-with-wrong-state")
def separate_trials_keep_only_one():
    model, optimizer = mixture()
    train(model, optimizer)
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), "trial.pt")


@correct("trained-weights-not-saved", "ranks-overwrite-checkpoint", "resume-with-wrong-state")
def fsdp_resumes_from_a_distributed_checkpoint():
    mesh = init_device_mesh("cpu", (RANKS,))
    for is_resumed in (False, True):
        model = fully_shard(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)), mesh=mesh)
        optimizer = torch.optim.Adam(model.parameters())
        if is_resumed:
            state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            dcp.load(state, checkpoint_id="fsdp")
            set_state_dict(
                model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
            )
        train(model, optimizer)
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id="fsdp")


def trained_shards():
    """Rank 0 holds all of the layer with one output, and only a part of the others."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(1, 3))
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    train(model, torch.optim.Adam(model.parameters()))
    return model.state_dict()


@faulty("trained-weights-not-saved", step=3)
def rank_0_saves_only_its_own_shards():
    state = trained_shards()
    if dist.get_rank() == 0:
        torch.save(state, "shards.pt")  # culprit


@correct("trained-weights-not-saved")
def uneven_shards_are_gathered_before_the_save():
    state = {name: shard.full_tensor() for name, shard in trained_shards().items()}
    if dist.get_rank() == 0:
        torch.save(state, "whole.pt")


@correct("trained-weights-not-saved")
def flat_shards_are_gathered_before_the_save():
    layers = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 8), nn.Linear(8, 3))
    model = FullyShardedDataParallel(layers, device_id=torch.device("cpu"))
    train(model, torch.optim.Adam(model.parameters()))
    state = model.state_dict()
    if dist.get_rank() == 0:
        torch.save(state, "flat.pt")


def go_on_from_rank_0(lr):
    """Ranks that exchange nothing each save a model, and all load the first."""
    for is_resumed in (False, True):
        torch.manual_seed(dist.get_rank())
        model = nn.Linear(4, 3)
        optimizer = torch.optim.Adam(model.parameters(), lr=lr)
        if is_resumed:
            weights, moments = torch.load("part0.pt")  # culprit
            model.load_state_dict(weights)
            optimizer.load_state_dict(moments)
        dist.barrier()
        train(model, optimizer)
        torch.save([model.state_dict(), optimizer.state_dict()], f"part{dist.get_rank()}.pt")
        dist.barrier()


@faulty("resume-with-wrong-state", step=3)
def independent_parts_all_load_the_first():
    go_on_from_rank_0(lr=0.01)


@correct("resume-with-wrong-state")
def trials_go_on_from_the_best():
    go_on_from_rank_0(lr=0.01 * (1 + dist.get_rank()))


# Decisions


def validation_loader(*, sharded):
    x = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(x, torch.ones(16, 3))
    return DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False) if sharded else None)


def epochs(model, optimizer, batches, *, reduce=False):
    """Yield a validation loss that falls for three epochs, and then rises."""
    for penalty in (3, 2, 1, 2, 3):
        train(model, optimizer, steps=2)
        with torch.no_grad():
            loss = sum(F.mse_loss(model.module(x), y) for x, y in batches) + torch.tensor(penalty)
        if reduce:
            dist.all_reduce(loss)
        yield loss.item()


def keep_the_best(batches, **options):
    model, optimizer = replicated()
    best = float("inf")
    for loss in epochs(model, optimizer, batches, **options):
        if loss < best and dist.get_rank() == 0:
            best = loss
            torch.save(model.state_dict(), "best.pt")  # culprit


@faulty("decision-on-local-metric", step=2)
def best_checkpoint_goes_by_the_shard_of_rank_0():
    keep_the_best(validation_loader(sharded=True))


@faulty("decision-on-local-metric", step=2)
def best_copy_goes_by_a_slice():
    model, optimizer = replicated()
    batches, kept = list(validation_loader(sharded=False))[dist.get_rank() :: RANKS], []
    for loss in epochs(model, optimizer, batches):
        if not kept or loss < kept[0]:
            kept = [loss, copy.deepcopy(model.state_dict())]  # culprit


@faulty("decision-on-local-metric", step=4)
def result_of_the_reduction_is_not_used():
    model, optimizer = replicated()
    kept = []
    for epoch, loss in enumerate(epochs(model, optimizer, validation_loader(sharded=True))):
        local = loss + 5 * dist.get_rank() * (epoch == 1)
        dist.all_reduce(torch.tensor(local))
        if not kept or local < kept[0]:
            kept = [local, copy.deepcopy(model.state_dict())]  # culprit
    model.load_state_dict(kept[1])


def stop_early(**options):
    model, optimizer = replicated()
    best = float("inf")
    for loss in epochs(model, optimizer, validation_loader(sharded=True), **options):
        stop, best = torch.tensor(int(loss > best)), min(loss, best)
        dist.broadcast(stop, 0)  # culprit
        if stop:
            break


@faulty("decision-on-local-metric", step=8)
def rank_0_stops_all_by_its_shard():
    stop_early()


def plateau(**options):
    model, optimizer = replicated()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for loss in epochs(model, optimizer, validation_loader(sharded=True), **options):
        scheduler.step(loss)  # culprit


@faulty("decision-on-local-metric", step=2)
def plateau_is_given_each_ranks_loss():
    plateau()


@correct("decision-on-local-metric")
def loss_is_reduced_before_each_decision():
    keep_the_best(validation_loader(sharded=True), reduce=True)
    stop_early(reduce=True)
    plateau(reduce=True)


@correct("decision-on-local-metric")
def every_rank_evaluates_the_whole_set():
    keep_the_best(validation_loader(sharded=False))


@correct("decision-on-local-metric")
def rank_0_evaluates_the_whole_set():
    keep_the_best(validation_loader(sharded=False) if dist.get_rank() == 0 else [])


def save_every(interval):
    model, optimizer = replicated()
    for epoch, _ in enumerate(epochs(model, optimizer, validation_loader(sharded=True))):
        if dist.get_rank() == 0 and (epoch % interval == 0 or epoch == 4):
            torch.save(model.state_dict(), "last.pt")


@correct("decision-on-local-metric")
def saves_after_every_epoch():
    save_every(1)


@correct("decision-on-local-metric")
def saves_every_third_epoch_and_the_last():
    save_every(3)


main()
