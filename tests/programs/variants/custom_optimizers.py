"""Optimizers of the program's own: wrong ones, and ones that depart from torch's on purpose."""

import collections

import torch
from harness import correct, faulty, main
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

RANKS = 1
ADAM = {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8}


class Custom(torch.optim.Optimizer):
    """Subtracts `update(parameter, group, state)` from each parameter."""

    def __init__(self, parameters, update, **defaults):
        super().__init__(parameters, defaults)
        self.update = update

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state.setdefault(parameter, collections.defaultdict(float))
                parameter -= self.update(parameter, group, state)


def mlp(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.LayerNorm(width), nn.Tanh(), nn.Linear(width, 1))


def loss_of(model):
    x = torch.randn(16, 4)
    return (model(x) - x[:, :1] - 2).square().mean()


def train(update, *, decay=1.0, width=8, steps=6, **defaults):
    model = mlp(width)
    optimizer = Custom(model.parameters(), update, **defaults)
    scheduler = ExponentialLR(optimizer, decay)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()  # culprit
        scheduler.step()


def moments(parameter, state, *, count=None, around_mean=False):
    """Return Adam's two moments with their bias corrected for `count` updates."""
    state["count"] += 1
    count = count or state["count"]
    state["first"] = 0.9 * state["first"] + 0.1 * parameter.grad
    spread = parameter.grad - state["first"] if around_mean else parameter.grad
    state["second"] = 0.999 * state["second"] + 0.001 * spread**2
    return state["first"] / (1 - 0.9**count), state["second"] / (1 - 0.999**count)


def adam(parameter, state, **options):
    first, second = moments(parameter, state, **options)
    return first / (second.sqrt() + 1e-8)


def momentum(parameter, state):
    state["velocity"] = 0.9 * state["velocity"] + parameter.grad
    return state["velocity"]


@faulty("update-size-wrong", step=1, remedy="count of steps")
def adam_never_counts_its_steps_and_has_one_small_tensor():
    train(lambda p, group, state: group["lr"] * adam(p, state, count=1), width=40, **ADAM)


@faulty("update-size-wrong", step=0, severity="info")
def adam_without_bias_correction():
    train(lambda p, group, state: group["lr"] * adam(p, state, count=10**6), **ADAM)


@faulty("update-size-wrong", step=0, remedy="root of the second moment")
def adam_without_the_root():
    def update(parameter, group, state):
        first, second = moments(parameter, state)
        return group["lr"] * first / (second + 1e-8)

    train(update, **ADAM | {"lr": 1e-5})


@faulty("update-size-wrong", step=0, remedy="weight decay")
def weight_decay_without_the_rate():
    def update(parameter, group, state):
        return group["lr"] * adam(parameter, state) + group["weight_decay"] * parameter

    train(update, weight_decay=0.05, **ADAM | {"lr": 1e-3})


@faulty("update-size-wrong", step=1, remedy='group["lr"]')
def momentum_keeps_the_rate_that_it_was_made_with():
    train(lambda p, _, state: 0.01 * momentum(p, state), decay=0.8, lr=0.01, momentum=0.9)


@faulty("update-size-wrong", step=0, remedy="own group")
def every_group_gets_the_rate_of_the_first():
    model = mlp()
    groups = [{"params": model[3].parameters()}, {"params": model[:3].parameters(), "lr": 0.001}]
    optimizer = Custom(groups, lambda p, _, state: 0.01 * adam(p, state), **ADAM)
    for _ in range(4):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()  # culprit


@faulty("update-size-wrong", step=0, remedy="each gradient once")
def update_by_hand_was_left_beside_the_optimizer():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(4):
        optimizer.zero_grad()
        loss_of(model).backward()
        for parameter in model.parameters():
            parameter.data -= 0.01 * parameter.grad
        optimizer.step()  # culprit


@faulty("update-size-wrong", step=0, remedy="own group")
def every_group_gets_the_low_rate_of_the_last():
    model = mlp()
    groups = [{"params": model[3].parameters()}, {"params": model[:3].parameters(), "lr": 0.001}]
    optimizer = Custom(groups, lambda p, *_: 0.001 * p.grad, lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()  # culprit


@faulty("update-size-wrong", step=0, remedy="once")
def rate_is_in_the_velocity_and_in_the_update():
    train(lambda p, group, state: group["lr"] ** 2 * momentum(p, state), lr=0.01, momentum=0.9)


@faulty("update-size-wrong", step=3, remedy="decay of each moment")
def velocity_is_added_to_itself():
    def update(parameter, group, state):
        state["velocity"] += group["momentum"] * state["velocity"] + parameter.grad
        return group["lr"] * state["velocity"]

    train(update, steps=7, lr=1e-3, momentum=0.9)


@faulty("update-goes-uphill", step=0)
def sign_method_adds_its_update():
    train(lambda p, group, _: -group["lr"] * p.grad.sign(), lr=0.01, betas=(0.9, 0.99))


@faulty("update-goes-uphill", step=0)
def velocity_is_negated_twice():
    train(lambda p, group, state: -group["lr"] * momentum(p, state), lr=1e-3, momentum=0.9)


@faulty("update-goes-uphill", step=0, severity="info")
def multiplier_ascends_while_the_model_descends():
    model, multiplier = mlp(), nn.Linear(1, 1, bias=False)
    descent = torch.optim.SGD(model.parameters(), lr=0.01)
    ascent = Custom(multiplier.parameters(), lambda p, group, _: -group["lr"] * p.grad, lr=0.01)
    for _ in range(4):
        (loss_of(model) + multiplier(model[0].weight.norm()[None])).backward()
        descent.step()
        ascent.step()  # culprit
        descent.zero_grad()
        ascent.zero_grad()


@correct("update-size-wrong", "update-goes-uphill")
def adam_as_published_with_a_schedule():
    train(lambda p, group, state: group["lr"] * adam(p, state), decay=0.8, **ADAM)


@correct("update-size-wrong", "update-goes-uphill")
def adam_with_a_warm_up_of_its_own():
    train(lambda p, group, state: adam(p, state) * group["lr"] * state["count"] / 10, **ADAM)


@correct("update-size-wrong", "update-goes-uphill")
def adabelief():
    train(lambda p, group, state: group["lr"] * adam(p, state, around_mean=True), steps=20, **ADAM)


@correct("update-size-wrong", "update-goes-uphill")
def lamb():
    def update(parameter, group, state):
        direction = adam(parameter, state)
        return group["lr"] * direction * (parameter.norm() / direction.norm() or 1)

    train(update, steps=12, **ADAM)


@correct("update-size-wrong", "update-goes-uphill")
def cautious_adam():
    def update(parameter, group, state):
        direction = adam(parameter, state)
        agrees = (direction * parameter.grad > 0).float()
        return group["lr"] * direction * agrees / agrees.mean().clamp(min=1e-3)

    train(update, steps=12, **ADAM)


@correct("update-size-wrong", "update-goes-uphill")
def normalised_gradient_descent():
    train(lambda p, group, _: group["lr"] * p.grad / p.grad.norm(), decay=0.8, lr=0.01)


@correct("update-size-wrong", "update-goes-uphill")
def momentum_is_a_moving_average():
    train(lambda p, group, state: group["lr"] * 0.1 * momentum(p, state), lr=0.1, momentum=0.9)


@correct("update-size-wrong", "update-goes-uphill")
def velocity_holds_the_rate():
    def update(parameter, group, state):
        state["velocity"] = 0.9 * state["velocity"] + group["lr"] * parameter.grad
        return state["velocity"]

    train(update, decay=0.5, steps=10, lr=0.01, momentum=0.9)


@correct("update-size-wrong", "update-goes-uphill")
def group_has_a_multiplier_for_its_rate():
    train(lambda p, group, _: group["lr"] * group["scale"] * p.grad, lr=0.001, scale=4.0)


@correct("update-size-wrong", "update-goes-uphill")
def ascent_is_declared():
    train(lambda p, group, _: -group["lr"] * p.grad, lr=0.001, maximize=True)


@correct("update-size-wrong", "update-goes-uphill")
def langevin_noise_before_the_update():
    model = mlp()
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-4)
    for _ in range(6):
        optimizer.zero_grad()
        loss_of(model).backward()
        for parameter in model.parameters():
            parameter.data += 0.02 * torch.randn_like(parameter)
        optimizer.step()


@correct("update-size-wrong", "update-goes-uphill")
def sharpness_aware_around_a_custom_optimizer():
    model = mlp()
    optimizer = Custom(model.parameters(), lambda p, group, s: group["lr"] * adam(p, s), **ADAM)
    for x in torch.randn(5, 8, 4):
        model(x).square().mean().backward()
        shifts = {parameter: parameter.grad.sign() for parameter in model.parameters()}
        for parameter, shift in shifts.items():
            parameter.data += shift
        optimizer.zero_grad()
        model(x).square().mean().backward()
        for parameter, shift in shifts.items():
            parameter.data -= shift
        optimizer.step()
        optimizer.zero_grad()


@correct("update-size-wrong", "update-goes-uphill")
def each_of_torchs_optimizers_on_a_layer_of_its_own():
    kinds = [torch.optim.NAdam, torch.optim.RAdam, torch.optim.Adamax, torch.optim.Adagrad]
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in kinds))
    optimizers = [kind(layer.parameters()) for kind, layer in zip(kinds, model, strict=True)]
    for _ in range(6):
        model.zero_grad()
        loss_of(model).backward()
        for optimizer in optimizers:
            optimizer.step()


main()
