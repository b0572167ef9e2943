"""Loops whose steps are hard to count. Each logs its own step number before every backward pass.

With no argument, each is recorded into a run of its name, with the gradients of step 7 kept.
"""

import itertools
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

import ranktrace

STEPS = 12
LOOPS = {}


def loop(function):
    LOOPS[function.__name__] = function
    return function


def trainable():
    model = nn.Linear(4, 4)
    return model, torch.optim.Adam(model.parameters(), 1e-2)


def backward(model, step, x=None):
    loss = model(torch.randn(8, 4) if x is None else x).square().mean()
    if step is not None:
        ranktrace.log("step", step)
    loss.backward()
    return loss


def update(model, optimizer, step, x=None):
    optimizer.zero_grad()
    backward(model, step, x)
    optimizer.step()


def descend(model):
    for parameter in model.parameters():
        parameter.data.sub_(0.1 * parameter.grad.data)
        parameter.grad.data.zero_()


def batches():
    return iter(DataLoader(torch.randn(800, 4), batch_size=8))


def delayed_actor(every, first):
    critic, actor, temperature = trainable(), trainable(), trainable()
    for step in range(STEPS):
        update(*critic, step)
        if step % every == first:
            for _ in range(every):
                update(*actor, step)
                update(*temperature, step)


@loop
def actor_in_every_second_step():
    delayed_actor(every=2, first=1)


@loop
def actor_from_the_first_step():
    delayed_actor(every=3, first=0)


@loop
def two_generator_updates():
    discriminator, generator, loader = trainable(), trainable(), batches()
    for step in range(STEPS):
        update(*discriminator, step, next(loader))
        update(*generator, step)
        update(*generator, step)


@loop
def generator_at_irregular_steps():
    discriminator, generator = trainable(), trainable()
    for step in range(STEPS):
        update(*discriminator, step)
        if step in (1, 2, 6, 7):
            update(*generator, step)


@loop
def calibration_before_the_optimizer():
    model = nn.Linear(4, 4)
    for _ in range(20):
        backward(model, None)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(STEPS):
        update(model, optimizer, step)


@loop
def calibration_that_clears():
    model, optimizer = trainable()
    for x in itertools.islice(batches(), 20):
        optimizer.zero_grad()
        backward(model, None, x)
    for step in range(STEPS):
        update(model, optimizer, step)


@loop
def calibration_and_no_optimizer():
    model = nn.Linear(4, 4)
    for _ in range(20):
        backward(model, None)
        model.zero_grad()
    for step in range(STEPS):
        backward(model, step)
        descend(model)
    model(torch.randn(8, 4))


@loop
def optimizer_constructed_in_a_later_step():
    model = nn.Linear(4, 4)
    for step in range(STEPS):
        if step == 3:
            optimizer = torch.optim.Adam(model.parameters())
        model.zero_grad()
        backward(model, step)
        if step >= 3:
            optimizer.step()


@loop
def guard_that_drops_gradients():
    model, optimizer = trainable()
    for step in range(STEPS):
        backward(model, step)
        if step not in (2, 3):
            optimizer.step()
        optimizer.zero_grad()


@loop
def guard_that_zeroes_gradients():
    (model, optimizer), loader = trainable(), batches()
    for step in range(STEPS):
        model.zero_grad(set_to_none=False)
        backward(model, step, next(loader))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if step != 3:
            optimizer.step()


@loop
def gradients_combined_by_hand():
    model, optimizer = trainable()
    for step in range(STEPS):
        gradients = []
        for _task in range(2):
            optimizer.zero_grad()
            backward(model, step)
            gradients.append([parameter.grad for parameter in model.parameters()])
        for parameter, first, second in zip(model.parameters(), *gradients, strict=True):
            parameter.grad = first + second
        optimizer.step()


@loop
def first_pass_that_moves_the_weights():
    model, optimizer = trainable()
    for step in range(STEPS):
        optimizer.zero_grad()
        backward(model, step)
        shift = 0.05 * model.weight.grad
        model.weight.data += shift
        optimizer.zero_grad()
        backward(model, step)
        model.weight.data -= shift
        optimizer.step()


@loop
def closure_that_is_called_many_times():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=5)
    for step in range(STEPS):
        x = torch.randn(8, 4)

        def closure(step=step, x=x):
            optimizer.zero_grad()
            return backward(model, step, x)

        optimizer.step(closure)


@loop
def accumulation_without_an_optimizer():
    model = nn.Linear(4, 4)
    for step in range(STEPS):
        for _ in range(3):
            backward(model, step)
        descend(model)
    model(torch.randn(8, 4))


@loop
def by_hand_and_then_an_optimizer():
    model = nn.Linear(4, 4)
    for step in range(3):
        backward(model, step)
        descend(model)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(3, STEPS):
        update(model, optimizer, step)


@loop
def an_optimizer_for_each_step():
    model = nn.Linear(4, 4)
    for step in range(STEPS):
        update(model, torch.optim.SGD(model.parameters(), 0.1), step)


@loop
def folds():
    for fold in range(3):
        model, optimizer = trainable()
        for step in range(4 * fold, 4 * fold + 4):
            update(model, optimizer, step)


@loop
def folds_of_one_model():
    model = nn.Linear(4, 4)
    for fold in range(3):
        model.reset_parameters()
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(4 * fold, 4 * fold + 4):
            update(model, optimizer, step)


@loop
def folds_that_end_without_an_update():
    loader = batches()
    for fold in range(3):
        model, optimizer = trainable()
        for step in range(4 * fold, 4 * fold + 4):
            if step in (3, 7):
                optimizer.zero_grad()
                backward(model, step, next(loader))
            else:
                update(model, optimizer, step, next(loader))


@loop
def pretraining_and_then_a_new_head():
    encoder, optimizer = trainable()
    for step in range(6):
        update(encoder, optimizer, step)
    head = nn.Linear(4, 4)
    optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()])
    for step in range(6, STEPS):
        update(lambda x: head(encoder(x)), optimizer, step)


@loop
def folds_that_share_a_frozen_tensor():
    model = nn.Linear(4, 4)
    model.bias.requires_grad_(False)
    for fold in range(3):
        nn.init.normal_(model.weight)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(4 * fold, 4 * fold + 4):
            update(model, optimizer, step)


@loop
def trials_built_beforehand():
    trials, loader = [trainable() for _ in range(3)], batches()
    for step in range(STEPS):
        update(*trials[step // 4], step, next(loader))


@loop
def another_optimizer_for_the_same_model():
    model, adam = trainable()
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(STEPS):
        update(model, adam if step < 6 else sgd, step)


if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[1:]:
        LOOPS[sys.argv[1]]()
    else:
        for name, function in LOOPS.items():
            with ranktrace.record(name, keep="grads", steps="7", snapshot_every=5):
                function()
