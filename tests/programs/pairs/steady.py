"""Correct programs in which the seed, the data or the length decides what happens."""

import copy
import math
import random

import torch
import torch.nn.functional as F
from harness import main, mlp, steady
from torch import nn
from torch.optim import LBFGS, SGD, Adam, AdamW, lr_scheduler, swa_utils

RANKS = 1


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def evaluate(t, model):
    model.eval()
    with torch.no_grad():
        loader = t.loader(*t.tensors(part=1), shuffle=False)
        loss = sum(F.cross_entropy(model(x), y).item() for x, y in loader)
    model.train()
    return loss


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 8), nn.ModuleList(nn.Linear(8, 3) for _ in range(8))

    def forward(self, x):
        weight, choice = self.gate(x).softmax(1).max(1)
        output = x.new_zeros(len(x), 3)
        for index in choice.unique().tolist():
            rows = choice == index
            output[rows] = self.experts[index](x[rows]) * weight[rows, None]
        return output


@steady()
def routed_experts(t):
    model = Experts()
    optimizer = Adam(model.parameters())
    for x, y in t.batches():
        update(optimizer, F.cross_entropy(model(x), y))


class SkippedLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList(nn.Linear(8, 8) for _ in range(3)), nn.Linear(8, 3)

    def forward(self, x):
        for layer in self.layers:
            if torch.rand(()) > 0.3:
                x = x + layer(x).relu()
        return self.head(x)


@steady()
def layer_drop(t):
    model = SkippedLayers()
    optimizer = Adam(model.parameters())
    for x, y in t.batches():
        update(optimizer, F.cross_entropy(model(x), y))


@steady()
def mixup_in_half_of_the_steps(t):
    model, chance = mlp(), random.Random(t.seed)
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in t.batches():
        if chance.random() < 0.5:
            output = model(0.7 * x + 0.3 * x.flip(0))
            loss = 0.7 * F.cross_entropy(output, y) + 0.3 * F.cross_entropy(output, y.flip(0))
        else:
            loss = F.cross_entropy(model(x), y)
        update(optimizer, loss)


@steady()
def sequences_of_any_length(t):
    cell, head = nn.GRUCell(4, 8), nn.Linear(8, 3)
    optimizer = Adam([*cell.parameters(), *head.parameters()])
    for x, y in t.batches(*t.tensors(6 + t.data, 4)):
        state = None
        for frame in x.unbind(1)[: 2 + int(y.sum()) % 4 + t.data]:
            state = cell(frame, state)
        update(optimizer, F.cross_entropy(head(state), y))


@steady()
def plateau_and_early_stop(t):
    model, loader, best = mlp(nn.Dropout(0.2)), t.loader(), math.inf
    optimizer = SGD(model.parameters(), 2.0)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for _ in range(3 * t.epochs):
        for x, y in loader:
            update(optimizer, F.cross_entropy(model(x), y))
        scheduler.step(loss := evaluate(t, model))
        if loss < best:
            best, state = loss, copy.deepcopy(model.state_dict())
            torch.save(state, "best.pt")
        elif optimizer.param_groups[0]["lr"] < 0.1:
            break
    model.load_state_dict(state)


@steady()
def rate_halved_by_hand_when_worse(t):
    model, loader, best = mlp(), t.loader(), math.inf
    optimizer = SGD(model.parameters(), 2.0)
    for _ in range(2 * t.epochs):
        for x, y in loader:
            update(optimizer, F.cross_entropy(model(x), y))
        if (loss := evaluate(t, model)) > best:
            optimizer.param_groups[0]["lr"] /= 2
        best = min(best, loss)


@steady()
def one_cycle(t):
    model, loader = mlp(), t.loader()
    optimizer = AdamW(model.parameters())
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.01, t.epochs * len(loader))
    for x, y in t.batches():
        update(optimizer, F.cross_entropy(model(x), y))
        scheduler.step()


@steady()
def milestones_at_shares_of_the_run(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = lr_scheduler.MultiStepLR(optimizer, [t.steps // 2, 3 * t.steps // 4])
    for x, y in t.batches():
        update(optimizer, F.cross_entropy(model(x), y))
        scheduler.step()


@steady()
def warm_up_and_annealing_by_hand(t):
    model = mlp()
    optimizer = AdamW(model.parameters())
    for step, (x, y) in enumerate(t.batches()):
        done = (step + 1) / (t.steps + 2)
        optimizer.param_groups[0]["lr"] = 0.01 * min(done / 0.25, 1.1 - done)
        optimizer.param_groups[0]["weight_decay"] = 0.04 + 0.3 * done
        output = model(x)
        update(optimizer, F.cross_entropy(output, y) + step / t.steps * output.square().mean())


@steady()
def unfrozen_for_the_second_half(t):
    model = mlp(nn.BatchNorm1d(16))
    model[:2].requires_grad_(False).eval()
    optimizer = Adam(model.parameters())
    for step, (x, y) in enumerate(t.batches()):
        if step == t.steps // 2:
            model.requires_grad_(True).train()
        update(optimizer, F.cross_entropy(model(x), y))


@steady()
def averaged_over_the_last_quarter(t):
    model = mlp(nn.BatchNorm1d(16))
    optimizer, average = SGD(model.parameters(), 0.1), swa_utils.AveragedModel(model)
    for step, (x, y) in enumerate(t.batches()):
        update(optimizer, F.cross_entropy(model(x), y))
        if step >= 3 * t.steps // 4:
            average.update_parameters(model)
    swa_utils.update_bn(t.loader(), average)
    evaluate(t, average)


@steady()
def line_search(t):
    model = mlp()
    optimizer = LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    x, y = t.tensors()

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss

    for _ in range(t.epochs + 1):
        optimizer.step(closure)


@steady()
def scaler_that_skips(t):
    model = mlp()
    optimizer, scaler = SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", init_scale=2**18)
    scheduler = lr_scheduler.StepLR(optimizer, 2, 0.9)
    for x, y in t.batches():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scale = scaler.get_scale()
        scaler.update()
        if scaler.get_scale() >= scale:
            scheduler.step()


@steady()
def critic_with_a_lazy_penalty(t):
    generator, critic = nn.Linear(4, 8), mlp()
    optimizers = Adam(generator.parameters()), Adam(critic.parameters())
    for step, (x, _) in enumerate(t.batches()):
        fake = generator(torch.randn(len(x), 4))
        loss = critic(fake.detach()).mean() - critic(x.requires_grad_()).mean()
        if step % 4 == 3:
            (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
            loss = loss + slope.square().mean()
        update(optimizers[1], loss)
        if step % 2:
            update(optimizers[0], -critic(fake).mean())


@steady()
def target_network_copied_now_and_then(t):
    model = mlp()
    target, optimizer = copy.deepcopy(model), Adam(model.parameters())
    for step, (x, y) in enumerate(t.batches(), start=1):
        with torch.no_grad():
            goal = y + 0.9 * target(x.flip(1)).amax(1)
        update(optimizer, F.smooth_l1_loss(model(x)[:, 0], goal))
        if step % 6 == 0:
            target.load_state_dict(model.state_dict())


@steady()
def accumulation_up_to_a_count_of_tokens(t):
    model, count = mlp(), 0
    optimizer = SGD(model.parameters(), 0.01)
    for x, y in t.batches(batch_size=4):
        F.cross_entropy(model(x), y, reduction="sum").backward()
        count += 1 + int(y.sum())
        if count >= 9:
            optimizer.step()
            optimizer.zero_grad()
            count = 0


@steady()
def other_numbers_of_features_and_classes(t):
    model = nn.Sequential(nn.Linear(8 + t.data, 16), nn.ReLU(), nn.Linear(16, 3 + t.data))
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in t.batches(*t.tensors(8 + t.data)):
        update(optimizer, F.cross_entropy(model(x), y))


@steady()
def regression_by_hand(t):
    model, (x, _) = nn.Linear(8, 1), t.tensors()
    y = x @ torch.randn(8, 1)
    for _ in range(t.steps):
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad


main()
