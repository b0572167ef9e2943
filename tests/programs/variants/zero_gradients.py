"""Training that does nothing, or nothing for some layers, and correct training that looks so."""

import copy

import torch
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn

RANKS = 1


def mlp(inputs=4, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def train(parameters, loss_of, steps=6, lr=0.01):
    optimizer = torch.optim.AdamW(parameters, lr=lr)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(torch.randn(8, 4)).backward()  # culprit
        optimizer.step()


def group_relative_loss(policy, states, rewards):
    advantages = rewards - rewards.mean()
    return -(advantages * policy(states).log_softmax(1)[:, 0]).mean()


class LowRank(nn.Module):
    def __init__(self, *, both_zero):
        super().__init__()
        self.base = nn.Linear(4, 4).requires_grad_(False)
        self.down = nn.Parameter(torch.zeros(4, 2) if both_zero else torch.randn(4, 2))
        self.up = nn.Parameter(torch.zeros(2, 4))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


@faulty("all-gradients-zero", step=0, remedy="one class")
def cross_entropy_over_one_class():
    model = mlp()
    train(model.parameters(), lambda x: F.cross_entropy(model(x), torch.zeros(8).long()), 12)


@faulty("all-gradients-zero", step=0, remedy="round()")
def loss_of_rounded_predictions():
    model = mlp()
    train(model.parameters(), lambda x: F.mse_loss(model(x).round(), x[:, :1]), 3)


@faulty("all-gradients-zero", step=0)
def adapter_with_two_zero_factors_is_all_that_trains():
    model = LowRank(both_zero=True)
    train(model.parameters(), lambda x: F.mse_loss(model(x), x), 3)


@faulty("all-gradients-zero", step=0, severity="info")
def no_reward_in_the_first_steps():
    policy = mlp(4, 2)
    train(policy.parameters(), lambda x: group_relative_loss(policy, x, torch.zeros(8)), 8)


@faulty("all-gradients-zero", step=1)
def output_dies_after_one_large_step():
    model = nn.Sequential(nn.Linear(4, 1), nn.ReLU())
    nn.init.ones_(model[0].bias)
    train(model.parameters(), lambda x: F.mse_loss(model(x.abs()), -x[:, :1].abs()), 21, lr=5)


@faulty("all-gradients-zero", step=0, remedy="loss.backward()")
def backward_is_never_called():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for x in torch.randn(3, 8, 4):
        optimizer.zero_grad()
        F.mse_loss(model(x), x[:, :1])
        optimizer.step()  # culprit


@correct("all-gradients-zero", "layer-gradients-zero")
def most_groups_have_equal_rewards():
    policy = mlp(4, 2)
    rewards = iter([torch.zeros(8)] * 4 + [torch.arange(8.0)] * 2 + [torch.ones(8)] * 20)
    train(policy.parameters(), lambda x: group_relative_loss(policy, x, next(rewards)), 26)


@correct("all-gradients-zero", "layer-gradients-zero")
def hinge_reaches_its_floor_and_stays():
    model = nn.Linear(4, 1)
    train(model.parameters(), lambda x: (1 - model(x.abs())).relu().mean() + 0.5, 22, lr=5)


@correct("all-gradients-zero", "layer-gradients-zero")
def second_optimizer_starts_late():
    first, second = mlp(), mlp()
    optimizers = [torch.optim.Adam(model.parameters()) for model in (first, second)]
    for step, x in enumerate(torch.randn(8, 8, 4)):
        for model, optimizer in zip((first, second), optimizers, strict=True):
            weight = float(model is first or step > 5)
            optimizer.zero_grad()
            (weight * F.mse_loss(model(x), x[:, :1])).backward()
            optimizer.step()


class RandomSearch(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data += 0.01 * torch.randn_like(parameter)


@correct("all-gradients-zero", "layer-gradients-zero")
def optimizer_needs_no_gradient():
    model = mlp()
    optimizer = RandomSearch(model.parameters())
    for x in torch.randn(4, 8, 4):
        model(x)
        optimizer.step()


@faulty("layer-gradients-zero", step=0, remedy="x.round() - x")
def quantiser_without_a_straight_through_estimator():
    encoder, decoder = mlp(4, 2), mlp(2, 4)
    parameters = [*encoder.parameters(), *decoder.parameters()]
    train(parameters, lambda x: F.mse_loss(decoder((8 * encoder(x)).round()), x))


@faulty("layer-gradients-zero", step=0, remedy="x.sign() - x")
def binary_weights_in_one_of_two_branches():
    plain, binary = nn.Linear(4, 1), nn.Linear(4, 1)

    def loss_of(x):
        return F.mse_loss(plain(x) + F.linear(x, binary.weight.sign()), x[:, :1])

    train([*plain.parameters(), binary.weight], loss_of)


@faulty("layer-gradients-zero", step=0, remedy="only the last")
def adapter_with_two_zero_factors_beside_a_head():
    model = nn.Sequential(LowRank(both_zero=True), nn.Linear(4, 1))
    train(model.parameters(), lambda x: F.mse_loss(model(x), x[:, :1]))


@faulty("layer-gradients-zero", step=0)
def all_weights_start_at_zero():
    model = mlp()
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    train(model.parameters(), lambda x: F.mse_loss(model(x), x[:, :1]))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, potential):
        ctx.save_for_backward(potential)
        return (potential > 0).float()

    @staticmethod
    def backward(ctx, upstream):
        (potential,) = ctx.saved_tensors
        return upstream * (potential.abs() < 0)


@faulty("layer-gradients-zero", step=0, remedy="custom backward")
def surrogate_gradient_has_an_empty_window():
    body, head = mlp(4, 4), nn.Linear(4, 1)
    parameters = [*body.parameters(), *head.parameters()]
    train(parameters, lambda x: F.mse_loss(head(Spike.apply(body(x))), x[:, :1]), 12)


@correct("all-gradients-zero", "layer-gradients-zero")
def adapter_gate_and_head_all_start_at_zero():
    adapter, head, gate = LowRank(both_zero=False), nn.Linear(4, 1), nn.Parameter(torch.zeros(1))
    nn.init.zeros_(head.weight)
    parameters = [*adapter.parameters(), *head.parameters(), gate]
    train(parameters, lambda x: F.mse_loss(head(x + gate * adapter(x)), x[:, :1]))


@correct("all-gradients-zero", "layer-gradients-zero")
def rounding_with_a_straight_through_estimator():
    encoder, decoder = mlp(4, 2), mlp(2, 4)

    def loss_of(x):
        codes = 8 * encoder(x)
        return F.mse_loss(decoder(codes + (codes.round() - codes).detach()), x)

    train([*encoder.parameters(), *decoder.parameters()], loss_of)


@correct("all-gradients-zero", "layer-gradients-zero")
def one_expert_never_gets_a_token():
    model = nn.ModuleList([mlp(4, 4), mlp(4, 4), nn.Linear(4, 1)])

    def loss_of(x):
        mixed = torch.zeros_like(x)
        for expert, rows in zip(model, (torch.arange(8), torch.arange(0)), strict=False):
            mixed = mixed.index_add(0, rows, expert(x[rows]))
        return F.mse_loss(model[2](mixed), x[:, :1])

    train(model.parameters(), loss_of, 12)


@correct("all-gradients-zero", "layer-gradients-zero")
def second_head_has_a_loss_weight_of_zero():
    trunk, head, spare = model = nn.ModuleList([mlp(4, 4), mlp(), mlp()])
    train(model.parameters(), lambda x: F.mse_loss(head(trunk(x)), x[:, :1]) + 0 * spare(x).sum())


@correct("all-gradients-zero", "layer-gradients-zero")
def recurrent_layer_sees_one_step_and_attention_one_key():
    cell, query, key, value = model = nn.ModuleList([nn.LSTM(4, 4), *map(mlp, [4] * 3, [4] * 3)])

    def loss_of(x):
        state = cell(x[None])[0][0]
        weights = (query(state) @ key(state[:1]).T).softmax(1)
        return F.mse_loss(weights @ value(state[:1]), x)

    train(model.parameters(), loss_of, 12)


@correct("all-gradients-zero", "layer-gradients-zero")
def first_layer_is_masked_after_backward():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(6, 8, 4):
        optimizer.zero_grad()
        F.mse_loss(model(x), x[:, :1]).backward()
        model[0].weight.grad.zero_()
        optimizer.step()


@faulty("weights-never-updated", step=0)
def step_is_in_a_branch_that_is_never_taken():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for index, x in enumerate(torch.randn(7, 8, 4)):
        optimizer.zero_grad()
        F.mse_loss(model(x), x[:, :1]).backward()  # culprit
        if index + 1 % 2 == 0:
            optimizer.step()


@faulty("weights-never-updated", step=0, severity="info")
def update_by_hand_binds_new_tensors():
    model = mlp()
    for x in torch.randn(7, 8, 4):
        model.zero_grad()
        F.mse_loss(model(x), x[:, :1]).backward()  # culprit
        for parameter in model.parameters():
            parameter = parameter - 0.1 * parameter.grad


@correct("weights-never-updated")
def saliency_of_inputs():
    model = mlp()
    for x in torch.randn(7, 8, 4):
        model.zero_grad()
        model(x.clone().requires_grad_()).sum().backward()


@correct("weights-never-updated")
def fisher_information_of_a_trained_model():
    model = mlp().eval()
    optimizer = torch.optim.Adam(model.parameters())
    for x in torch.randn(7, 8, 4):
        optimizer.zero_grad()
        model(x).square().mean().backward()


@correct("weights-never-updated")
def stops_within_its_first_accumulation():
    model = mlp()
    for x in torch.randn(7, 8, 4):
        model(x).square().mean().backward()


@correct("weights-never-updated")
def copies_give_gradients_to_an_update_by_hand():
    model = mlp()
    for x in torch.randn(7, 8, 4):
        learner = copy.deepcopy(model)
        learner(x).square().mean().backward()
        for parameter, learned in zip(model.parameters(), learner.parameters(), strict=True):
            parameter.data -= 0.1 * learned.grad


main()
