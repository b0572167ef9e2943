"""Rollout models, tied weights and weights beside shards on two ranks, and state that DDP sends."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector, vector_to_parameters

RANKS = 2
STEPS = 6

# torch then fills new memory with NaN, so that what else goes wrong is the same in every run.
torch.use_deterministic_algorithms(True)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # culprit


def train(model, *, same_data=False):
    torch.manual_seed(1 if same_data else 1 + dist.get_rank())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(3):
        inputs = torch.randn(8, 4)
        update(optimizer, F.mse_loss(model(inputs), inputs))


# Rank 0 learns from what rank 1 generates.


def learn_from_rollouts(synchronise):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    first_weights = [each.detach().clone() for each in model.parameters()]
    for step in range(STEPS):
        synchronise(model, first_weights, step)
        rollout = torch.randn(8, 4)
        if dist.get_rank() == 1:
            with torch.no_grad():
                dist.send(model(rollout), dst=0)  # culprit
        else:
            dist.recv(rollout, src=1)
            update(optimizer, F.mse_loss(model(rollout), rollout))


@faulty("copy-does-not-follow", step=1)
def learner_sends_a_snapshot_from_before_the_loop():
    def synchronise(model, first_weights, _step):
        for parameter, first in zip(model.parameters(), first_weights, strict=True):
            dist.broadcast(parameter.data if dist.get_rank() else first, src=0)  # culprit

    learn_from_rollouts(synchronise)


@faulty("copy-does-not-follow", step=1)
def rollout_rank_drops_what_it_receives():
    def synchronise(model, _first_weights, _step):
        for parameter in model.parameters():
            dist.broadcast(parameter.detach().clone(), src=0)  # culprit

    learn_from_rollouts(synchronise)


@faulty("copy-does-not-follow", step=1)
def learner_sends_only_the_matrices():
    def synchronise(model, _first_weights, _step):
        for parameter in model.parameters():
            if parameter.dim() == 2:
                dist.broadcast(parameter.data, src=0)

    learn_from_rollouts(synchronise)


@correct("copy-does-not-follow")
def rollout_model_gets_one_flat_vector_now_and_then():
    def synchronise(model, _first_weights, step):
        if step % 3 == 0:
            vector = parameters_to_vector(model.parameters()).detach()
            dist.broadcast(vector, src=0)
            if dist.get_rank():
                vector_to_parameters(vector, model.parameters())

    learn_from_rollouts(synchronise)


@correct("copy-does-not-follow")
def other_rank_serves_a_frozen_reference():
    def synchronise(model, _first_weights, step):
        if step == 0:
            for parameter in model.parameters():
                dist.broadcast(parameter.data, src=0)

    learn_from_rollouts(synchronise)


@correct("copy-does-not-follow", "copy-aliases-source")
def sharded_reference_stays_gathered_after_its_first_call():
    mesh = init_device_mesh("cpu", (2,))
    policy, reference = network(), network().requires_grad_(False)
    reference.load_state_dict(policy.state_dict())
    policy, reference = fully_shard(policy, mesh=mesh), fully_shard(reference, mesh=mesh)
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(3):
        inputs = torch.randn(8, 4)
        with torch.no_grad():
            anchor = reference(inputs)
        update(optimizer, F.mse_loss(policy(inputs), anchor + inputs))


# Two pipeline stages, of which the first embeds tokens and the second predicts them.


def pipeline(*, broadcasts, sums_gradients, seeded_alike=False, decay=0.0):
    rank = dist.get_rank()
    torch.manual_seed(0 if seeded_alike else rank)
    stage = nn.Linear(4, 6, bias=False) if rank else nn.Embedding(6, 4)  # culprit
    nn.init.normal_(stage.weight, generator=torch.Generator().manual_seed(torch.initial_seed()))
    if broadcasts:
        dist.broadcast(stage.weight.data, src=0)  # culprit
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.1, weight_decay=decay * rank)
    torch.manual_seed(1)
    for _ in range(3):
        tokens, exchanged = torch.randint(6, (8,)), torch.empty(8, 4)
        optimizer.zero_grad()
        if rank == 0:
            hidden = stage(tokens)
            dist.send(hidden.detach(), dst=1)
            dist.recv(exchanged, src=1)
            hidden.backward(exchanged)
        else:
            dist.recv(exchanged, src=0)
            F.cross_entropy(stage(exchanged.requires_grad_()), (tokens + 1) % 6).backward()
            dist.send(exchanged.grad, dst=0)
        if sums_gradients:
            dist.all_reduce(stage.weight.grad)
        optimizer.step()


@faulty("tied-weights-diverged", step=0, remedy="Sum their gradients")
def tied_embeddings_keep_their_own_gradients():
    pipeline(broadcasts=True, sums_gradients=False)


@faulty("tied-weights-diverged", step=0, remedy="hyperparameters")
def tied_embeddings_decay_differently():
    pipeline(broadcasts=True, sums_gradients=True, decay=0.1)


@faulty("replicas-diverged", step=0)
def tied_embeddings_begin_apart():
    pipeline(broadcasts=False, sums_gradients=True)


@correct("tied-weights-diverged", "replicas-diverged")
def tied_embeddings_stay_tied():
    pipeline(broadcasts=True, sums_gradients=True)


@correct("tied-weights-diverged", "gradients-differ")
def stages_are_seeded_alike_and_not_tied():
    pipeline(broadcasts=False, sums_gradients=False, seeded_alike=True)


# Each rank has one of two experts, and both have the router.


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(_context, tensor):
        tensor = tensor.clone()
        dist.all_reduce(tensor)  # culprit
        return tensor

    @staticmethod
    def backward(_context, gradient):
        return gradient


class Mixture(nn.Module):
    def __init__(self, *, sums_in_backward, upcycled=False):
        super().__init__()
        self.router = nn.Linear(4, 2)
        self.expert = [nn.Linear(4, 4), nn.Linear(4, 4)][0 if upcycled else dist.get_rank()]
        self.sums_in_backward = sums_in_backward

    def forward(self, inputs):
        scores = self.router(inputs).softmax(-1)
        if self.sums_in_backward:
            scores.register_hook(Sum.apply)
        return Sum.apply(scores[:, [dist.get_rank()]] * self.expert(inputs))


@faulty("gradients-differ", step=0, remedy="in backward")
def router_learns_from_the_local_expert_only():
    train(Mixture(sums_in_backward=False), same_data=True)


@correct("gradients-differ", "replicas-diverged")
def router_learns_from_both_experts():
    train(Mixture(sums_in_backward=True), same_data=True)


@correct("gradients-differ", "replicas-diverged")
def experts_begin_as_copies_of_one_layer():
    train(Mixture(sums_in_backward=True, upcycled=True), same_data=True)


# State that nothing trains.


class Projected(nn.Linear):
    def __init__(self, projection):
        super().__init__(4, 4)
        self.register_buffer("projection", projection)

    def forward(self, inputs):
        return super().forward(inputs @ self.projection @ self.projection.T / 16)


@faulty("replicas-diverged", step=0, severity="warning")
def each_replica_draws_its_own_random_features():
    torch.manual_seed(dist.get_rank())  # culprit
    train(DistributedDataParallel(Projected(torch.randn(4, 16)), broadcast_buffers=False))


@faulty("replicas-diverged", step=0, severity="warning")
def only_trainable_weights_are_broadcast():
    torch.manual_seed(dist.get_rank())  # culprit
    model = network()
    model[0].requires_grad_(False)
    for parameter in model[2].parameters():
        dist.broadcast(parameter.data, src=0)
        parameter.register_post_accumulate_grad_hook(
            lambda each: dist.all_reduce(each.grad.div_(2))
        )
    train(model)


@correct("replicas-diverged", "buffers-diverged")
def each_replica_has_statistics_of_its_own_data():
    torch.manual_seed(dist.get_rank())
    spread = torch.randn(32, 4, 16).std(0)
    train(DistributedDataParallel(Projected(spread), broadcast_buffers=False))


@correct("replicas-diverged", "buffers-diverged")
def ddp_broadcasts_the_random_features():
    torch.manual_seed(dist.get_rank())
    train(DistributedDataParallel(Projected(torch.randn(4, 16))))


# Models that are built on the meta device.


def on_meta():
    with torch.device("meta"):
        return network()


@faulty("state-never-written", step=0)
def ddp_broadcasts_a_layer_that_nobody_initialised():
    model = on_meta().to_empty(device="cpu")  # culprit
    model[0].reset_parameters()
    train(DistributedDataParallel(model))


@correct("state-never-written")
def ddp_broadcasts_what_rank_zero_initialised():
    model = on_meta().to_empty(device="cpu")
    if dist.get_rank() == 0:
        model.load_state_dict(network().state_dict())
    train(DistributedDataParallel(model))


@faulty("state-never-written", step=0)
def shards_of_a_layer_stay_empty():
    model = fully_shard(on_meta(), mesh=init_device_mesh("cpu", (2,)))
    model.to_empty(device="cpu")  # culprit
    for parameter in model[0].parameters():
        parameter.detach().to_local().normal_()
    train(model)


@faulty("replicas-diverged", step=0)
def hybrid_replicas_initialise_their_own_shards():
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    model = fully_shard(on_meta(), mesh=mesh)  # culprit
    model.to_empty(device="cpu")
    generator = torch.Generator().manual_seed(dist.get_rank())
    for parameter in model.parameters():
        parameter.detach().to_local().normal_(generator=generator)
    train(model)


main()
