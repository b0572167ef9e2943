"""Gradients that are changed between the backward passes of one update."""

import torch
from harness import correct, faulty, main
from torch import nn

RANKS = 1


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def loss_of(model):
    return (model(torch.randn(8, 4)) - 3).square().mean()


def accumulate(after_each, after_last=lambda model: None):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        for _ in range(3):
            loss_of(model).backward()  # culprit
            after_each(model)
        after_last(model)
        optimizer.step()
        optimizer.zero_grad()


def multiply(model, factor):
    for parameter in model.parameters():
        parameter.grad *= factor


def norm_of(model):
    return torch.stack([parameter.grad.norm() for parameter in model.parameters()]).norm()


@faulty("accumulated-gradient-altered", step=0, remedy="Clip once")
def clips_the_norm_of_each_partial_sum():
    accumulate(lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.5))


@faulty("accumulated-gradient-altered", step=0)
def clips_the_values_of_each_partial_sum():
    accumulate(lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.1))


@faulty("accumulated-gradient-altered", step=0, severity="info")
def clips_each_partial_sum_at_a_limit_that_is_not_reached():
    accumulate(lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1000))


@faulty("accumulated-gradient-altered", step=0, remedy="Divide the loss")
def divides_by_the_count_after_each_micro_batch():
    accumulate(lambda model: multiply(model, 1 / 3))


@faulty("accumulated-gradient-altered", step=0, remedy="normalise")
def clips_by_hand_after_each_micro_batch():
    accumulate(lambda model: multiply(model, min(1, 0.5 / norm_of(model))))


@faulty("accumulated-gradient-altered", step=0, remedy="normalise")
def clamps_by_hand_after_each_micro_batch():
    accumulate(lambda model: [each.grad.clamp_(-0.1, 0.1) for each in model.parameters()])


@faulty("accumulated-gradient-altered", step=0, remedy="unscale_()")
def unscales_after_the_first_micro_batch():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", 16)
    optimizer = torch.optim.Adam(model.parameters())
    for index in range(4):
        scaler.scale(loss_of(model)).backward()
        if index % 2 == 0:
            scaler.unscale_(optimizer)  # culprit
        else:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


@faulty("accumulated-gradient-altered", step=0, remedy="Clear all")
def one_of_two_optimizers_is_cleared_for_each_micro_batch():
    model = mlp()
    for_body, for_head = (torch.optim.Adam(model[at].parameters()) for at in (0, 2))
    for _ in range(2):
        for_body.zero_grad()
        for _ in range(3):
            for_head.zero_grad()  # culprit
            loss_of(model).backward()
        for_body.step()
        for_head.step()


@faulty("accumulated-gradient-altered", step=2)
def slow_optimizer_is_clipped_with_each_update_of_the_fast_one():
    model = mlp()
    slow, fast = (torch.optim.Adam(model[at].parameters()) for at in (0, 2))
    for index in range(6):
        loss_of(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)  # culprit
        fast.step()
        fast.zero_grad()
        if index % 3 == 2:
            slow.step()
            slow.zero_grad()


@correct("accumulated-gradient-altered")
def divides_and_clips_after_the_last_micro_batch():
    def finish(model):
        multiply(model, 1 / 3)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    accumulate(lambda model: None, finish)


@correct("accumulated-gradient-altered")
def measures_the_norm_of_each_partial_sum():
    accumulate(lambda model: nn.utils.clip_grad_norm_(model.parameters(), float("inf")))


@correct("accumulated-gradient-altered")
def masks_pruned_weights_after_each_micro_batch():
    mask = torch.rand(8, 4) < 0.5
    accumulate(lambda model: model[0].weight.grad.mul_(mask))


@correct("accumulated-gradient-altered")
def keeps_a_running_mean():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        for count in (1, 2, 3):
            if count > 1:
                multiply(model, (count - 1) / count)
            (loss_of(model) / count).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()


@correct("accumulated-gradient-altered")
def limits_an_auxiliary_gradient_before_the_main_one():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        model(torch.randn(8, 4)).abs().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


@correct("accumulated-gradient-altered")
def surgery_on_the_trunk_while_the_head_accumulates():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        kept = []
        for sign in (1, -1):
            model[0].zero_grad()
            (model(torch.randn(8, 4)) - sign).square().mean().backward()
            kept.append([parameter.grad.clone() for parameter in model[0].parameters()])
        for parameter, first, second in zip(model[0].parameters(), *kept, strict=True):
            parameter.grad = torch.where(first * second > 0, first + second, first)
        optimizer.step()
        optimizer.zero_grad()


@correct("accumulated-gradient-altered")
def critic_is_clipped_and_stepped_while_the_actor_accumulates():
    actor, critic = mlp(), mlp()
    for_actor, for_critic = (torch.optim.Adam(each.parameters()) for each in (actor, critic))
    for index in range(4):
        (loss_of(actor) + loss_of(critic)).backward()
        nn.utils.clip_grad_norm_(critic.parameters(), 0.5)
        for_critic.step()
        for_critic.zero_grad()
        if index % 2:
            for_actor.step()
            for_actor.zero_grad()


@correct("accumulated-gradient-altered")
def unscales_once_and_clips():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", 16)
    optimizer = torch.optim.Adam(model.parameters())
    for index in range(4):
        scaler.scale(loss_of(model)).backward()
        if index % 2:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


main()
