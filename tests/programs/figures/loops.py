"""Training loops that work out their own loss and gradient norm, to compare with the trace's.

Each is recorded into a run of its name. NAME.json has a loss and a norm for each of its updates.
"""

import gc
import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_ as imported_early

import ranktrace

STEPS = 3
LOOPS = {}


def loop(function):
    LOOPS[function.__name__] = function
    return function


def make(optimizer=torch.optim.SGD, **options):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
    return model, optimizer(model.parameters(), lr=0.01, **options)


def loss_of(model, x=None):
    x = torch.randn(8, 4) if x is None else x
    return 10 * (model(x) - 1).square().mean()


def norm_of(*holders):
    groups = [holder.param_groups[0]["params"] for holder in holders]
    return torch.cat([each.grad.flatten() for group in groups for each in group]).norm().item()


def accumulate(model, scale=lambda loss: loss):
    total = 0.0
    for _ in range(4):
        loss = loss_of(model) / 4
        scale(loss).backward()
        total += loss.item()
    return total


def clipped_by(clip, before=lambda parameters: None):
    def train():
        model, optimizer = make()
        for _ in range(STEPS):
            total = accumulate(model)
            before(list(model.parameters()))
            yield total, norm_of(optimizer)
            clip(list(model.parameters()))
            optimizer.step()
            optimizer.zero_grad()

    return train


def with_norm(parameters, norm_type=2):
    norm = nn.utils.get_total_norm([each.grad for each in parameters], norm_type)
    nn.utils.clip_grads_with_norm_(parameters, 0.1, norm)


def by_hand(parameters):
    norm = sum(each.grad.square().sum() for each in parameters).sqrt()
    for each in parameters:
        each.grad.data.mul_(0.1 / norm)


def divide(parameters):
    for each in parameters:
        each.grad /= 7


def by_norm(parameters, limit=0.1, **options):
    nn.utils.clip_grad_norm_(parameters, limit, **options)


LOOPS |= {
    "unclipped": clipped_by(lambda parameters: None),
    "by_norm": clipped_by(by_norm),
    "imported_early": clipped_by(lambda parameters: imported_early(parameters, 0.1)),
    "with_norm": clipped_by(with_norm),
    "with_l1_norm": clipped_by(lambda parameters: with_norm(parameters, 1)),
    "by_largest_element": clipped_by(lambda parameters: by_norm(parameters, norm_type="inf")),
    "by_value": clipped_by(lambda parameters: nn.utils.clip_grad_value_(parameters, 0.01)),
    "each_parameter": clipped_by(lambda parameters: [by_norm(each) for each in parameters]),
    "one_layer": clipped_by(lambda parameters: by_norm(parameters[:2])),
    "measured_first": clipped_by(lambda each: [by_norm(each, float("inf")), by_norm(each)]),
    "by_hand": clipped_by(by_hand),
    "divided": clipped_by(lambda parameters: None, before=divide),
    "divided_and_clipped": clipped_by(by_norm, before=divide),
}


def scaled(clips, **options):
    def train():
        model, optimizer = make(torch.optim.Adam, **options)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=1)
        for _ in range(STEPS):
            yield accumulate(model, scaler.scale), norm_of(optimizer) / scaler.get_scale()
            if clips:
                scaler.unscale_(optimizer)
                clips(list(model.parameters()))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    return train


LOOPS |= {
    "scaler": scaled(by_norm),
    "scaler_and_by_hand": scaled(by_hand),
    "scaler_and_fused": scaled(None, fused=True),
}


@loop
def scaled_before_either_backward():
    model, optimizer = make()
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for _ in range(STEPS):
        losses = [loss_of(model), loss_of(model)]
        for each in [scaler.scale(loss) for loss in losses]:
            each.backward()
        yield sum(losses).item(), norm_of(optimizer) / 1024
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@loop
def gan():
    (generator, for_generator), (critic, for_critic) = make(), make()
    for step in range(4):
        critic.zero_grad()
        real, fake = critic(torch.randn(8, 4)).mean(), critic(generator(torch.randn(8, 4))).mean()
        real.backward(torch.tensor(-1.0))
        fake.backward(torch.tensor(1.0))
        yield (fake - real).item(), norm_of(for_critic)
        by_norm(critic.parameters())
        for_critic.step()
        if step % 2:
            generator.zero_grad()
            loss = loss_of(critic, generator(torch.randn(8, 4)))
            loss.backward()
            yield loss.item(), norm_of(for_generator)
            for_generator.step()


@loop
def backwards_before_all_updates():
    """As in SAC, where the temperature is a tensor of no module."""
    (actor, for_actor), (critic, for_critic) = make(), make()
    temperature = torch.ones((), requires_grad=True)
    optimizers = [for_actor, for_critic, torch.optim.SGD([temperature], lr=0.1)]
    for _ in range(STEPS):
        losses = [loss_of(actor), loss_of(critic), 3 * temperature]
        for loss in losses:
            loss.backward()
        for loss, optimizer in zip(losses, optimizers, strict=True):
            yield loss.item(), norm_of(optimizer)
            optimizer.step()
            optimizer.zero_grad()


@loop
def accumulates_over_the_others_updates():
    (fast, often), (slow, seldom) = make(), make()
    total = 0.0
    for step in range(6):
        own, other = loss_of(fast), loss_of(slow)
        own.backward()
        other.backward()
        total += other.item()
        yield own.item(), norm_of(often)
        often.step()
        often.zero_grad()
        if step % 3 == 2:
            yield total, norm_of(seldom)
            seldom.step()
            seldom.zero_grad()
            total = 0.0


@loop
def one_backward_for_two():
    model, _ = make()
    optimizers = [
        torch.optim.SGD(model[0].parameters(), lr=0.02),
        torch.optim.AdamW(model[2].parameters(), lr=0.001),
    ]
    for _ in range(STEPS):
        total = accumulate(model)
        yield from [(total, norm_of(optimizer)) for optimizer in optimizers]
        by_norm(model.parameters())
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()


@loop
def several_losses_in_one_call():
    model, optimizer = make()
    for _ in range(STEPS):
        losses = [loss_of(model), loss_of(model)]
        torch.autograd.backward(losses)
        yield sum(losses).item(), norm_of(optimizer)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


@loop
def micro_batch_without_a_gradient():
    model, optimizer = make()
    for _ in range(STEPS):
        losses = [loss_of(model).clamp(min=floor) for floor in (1000, 0, 1000)]
        for loss in losses:
            loss.backward()
        yield sum(losses).item(), norm_of(optimizer)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


@loop
def closure():
    model, optimizer = make(torch.optim.LBFGS, max_iter=3)
    x, seen = torch.randn(8, 4), []

    def evaluate():
        optimizer.zero_grad()
        loss = loss_of(model, x)
        loss.backward()
        seen.append((loss.item(), norm_of(optimizer)))
        return loss

    for _ in range(STEPS):
        optimizer.step(evaluate)
        yield seen[-1]


@loop
def sharpness_aware():
    model, optimizer = make()
    for _ in range(STEPS):
        x = torch.randn(8, 4)
        loss_of(model, x).backward()
        shifts = [0.01 * each.grad for each in model.parameters()]
        for each, shift in zip(model.parameters(), shifts, strict=True):
            each.data += shift
        optimizer.zero_grad()
        (loss := loss_of(model, x)).backward()
        for each, shift in zip(model.parameters(), shifts, strict=True):
            each.data -= shift
        yield loss.item(), norm_of(optimizer)
        optimizer.step()
        optimizer.zero_grad()


@loop
def combined_by_hand():
    model, optimizer = make()
    for _ in range(STEPS):
        x = torch.randn(8, 4)
        (first := loss_of(model, x)).backward()
        kept = [each.grad for each in model.parameters()]
        optimizer.zero_grad()
        (second := model(x).sin().mean()).backward()
        for each, gradient in zip(model.parameters(), kept, strict=True):
            each.grad += gradient
        yield (first + second).item(), norm_of(optimizer)
        optimizer.step()
        optimizer.zero_grad()


def adversarial(only_to_the_input):
    def train():
        model, optimizer = make()
        for _ in range(STEPS):
            x = torch.randn(8, 4, requires_grad=True)
            loss_of(model, x).backward(inputs=[x] if only_to_the_input else None)
            if not only_to_the_input:
                optimizer.zero_grad()
            (loss := loss_of(model, (x + 0.1 * x.grad.sign()).detach())).backward()
            yield loss.item(), norm_of(optimizer)
            optimizer.step()
            optimizer.zero_grad()

    return train


LOOPS |= {"adversarial": adversarial(False), "adversarial_input_only": adversarial(True)}


@loop
def optimizers_inside_backward():
    model, _ = make()
    optimizers = {each: torch.optim.SGD([each], lr=0.01) for each in model.parameters()}
    norms = []

    def update(parameter):
        norms.append(parameter.grad.norm())
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for each in model.parameters():
        each.register_post_accumulate_grad_hook(update)
    for _ in range(STEPS):
        norms.clear()
        (loss := loss_of(model)).backward()
        yield loss.item(), torch.stack(norms).norm().item()


def record(loops, suffix=""):
    for name in sys.argv[1:] or loops:
        gc.collect()
        gc.freeze()  # or each recording would search all that the imports have made
        torch.manual_seed(0)
        with ranktrace.record(name):
            expected = list(loops[name]())
        Path(f"{name}{suffix}.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    record(LOOPS)
