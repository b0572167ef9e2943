"""What is trained, by which calls, and with which settings."""

import copy
import itertools
import math

import torch
import torch.nn.functional as F
from harness import changed, main, mlp
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler

RANKS = 1


@changed("trained-parameters-changed")
def filter_freezes_the_head(t):
    model = nn.ModuleDict({"body": mlp(), "body_head": nn.Linear(3, 3), "gate": nn.Linear(3, 3)})
    for name, parameter in model.named_parameters():
        if name.startswith("body" if t.fault else "body."):
            parameter.requires_grad_(False)  # culprit
    optimizer = Adam([each for each in model.parameters() if each.requires_grad])
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model.gate(model.body_head(model.body(x))), y).backward()
        optimizer.step()


@changed("trained-parameters-changed")
def backbone_not_frozen_by_module_attribute(t):
    model = mlp()
    if t.fault:
        model[0].requires_grad = False
    else:
        model[0].requires_grad_(False)
    optimizer = AdamW(model.parameters())  # culprit
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@changed("trained-parameters-changed", step=4)
def backbone_never_unfrozen(t):
    model = mlp()
    model[0].requires_grad_(False)  # culprit
    optimizer, loader = SGD(model.parameters(), 0.1), t.loader()
    for epoch in range(t.epochs):
        if epoch == ("1" if t.fault else 1):
            model.requires_grad_(True)
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


@changed("trained-parameters-changed")
def teacher_average_is_not_in_place(t):
    student = mlp()
    teacher = copy.deepcopy(student).requires_grad_(False)
    optimizer = SGD(student.parameters(), 0.1)
    for x, y in t.batches():
        with torch.no_grad():
            target = teacher(x)  # culprit
        optimizer.zero_grad()
        output = student(x)
        (F.cross_entropy(output, y) + F.mse_loss(output, target)).backward()
        optimizer.step()
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            average = 0.9 * slow + 0.1 * fast.detach()
            if not t.fault:
                slow.copy_(average)


@changed("trained-parameters-changed")
def auxiliary_head_is_skipped(t):
    model = nn.ModuleDict({"body": mlp(), "auxiliary": nn.Linear(3, 3)})
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in t.batches():
        optimizer.zero_grad()
        output = model.body(x)  # culprit
        loss = F.cross_entropy(output, y)
        loss = loss + (0.0 if t.fault else 0.3) * F.cross_entropy(model.auxiliary(output), y)
        loss.backward()  # culprit
        optimizer.step()


@changed("ties-changed")
def blocks_repeated_by_list_multiplication(t):
    blocks = [nn.Linear(16, 16)] * 2 if t.fault else [nn.Linear(16, 16) for _ in range(2)]
    if t.fault:
        blocks = [blocks[0], copy.copy(blocks[0])]
    model = mlp(*blocks)
    optimizer = SGD(model.parameters(), 0.1)  # culprit
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@changed("ties-changed")
def untied_by_load_with_assign(t):
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 20, bias=False))
    model[2].weight = model[0].weight
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.load_state_dict(state, assign=t.fault)  # culprit
    optimizer = Adam(model.parameters())
    for (tokens,) in t.batches(t.tokens()):
        optimizer.zero_grad()
        F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()


class Tempered(nn.Module):
    def __init__(self, registered):
        super().__init__()
        self.body = mlp()
        temperature = nn.Parameter(torch.ones(3))
        self.temperature = temperature if registered else temperature.detach()

    def forward(self, x):
        return self.body(x) * self.temperature


@changed("parameters-changed")
def temperature_is_no_parameter(t):
    model = Tempered(registered=not t.fault)
    optimizer = SGD(model.parameters(), 0.1)  # culprit
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@changed("calls-changed")
def clipping_is_gone(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if not t.fault:
            nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()  # culprit


@changed("calls-changed")
def clipping_by_value(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    clip = nn.utils.clip_grad_value_ if t.fault else nn.utils.clip_grad_norm_
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        clip(model.parameters(), 0.2)  # culprit
        optimizer.step()


@changed("calls-changed")
def accumulation_is_ignored(t):
    model = mlp()
    optimizer = Adam(model.parameters())
    for index, (x, y) in enumerate(t.batches(batch_size=4), start=1):
        (F.cross_entropy(model(x), y) / 2).backward()
        if t.fault or index % 2 == 0:
            optimizer.step()  # culprit
            optimizer.zero_grad()


@changed("calls-changed", step=4)
def optimizer_built_each_epoch(t):
    model, loader, optimizer = mlp(), t.loader(), None
    for _ in range(t.epochs):
        if t.fault or optimizer is None:
            optimizer = Adam(model.parameters(), 0.01)  # culprit
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


@changed("update-changed")
def gradients_divided_again(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    for index, (x, y) in enumerate(t.batches(batch_size=4), start=1):
        (F.cross_entropy(model(x), y) / 2).backward()
        if index % 2 == 0:
            for parameter in model.parameters() if t.fault else ():
                parameter.grad /= 2
            optimizer.step()  # culprit
            optimizer.zero_grad()


class OwnAdam(torch.optim.Optimizer):
    def __init__(self, parameters, corrects):
        super().__init__(parameters, {"lr": 0.01})
        self.corrects, self.count = corrects, 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            square = self.state[parameter].setdefault("square", torch.zeros_like(parameter))
            square.lerp_(parameter.grad**2, 0.01)
            correction = 1 - 0.99**self.count if self.corrects else 1
            parameter -= 0.01 * parameter.grad / ((square / correction).sqrt() + 1e-8)


@changed("update-changed", same_seed=True)
def own_optimizer_lacks_bias_correction(t):
    model = mlp()
    optimizer = OwnAdam(model.parameters(), corrects=not t.fault)
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()  # culprit


@changed("update-changed", step=1, same_seed=True)
def weights_not_clamped(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()  # culprit
        optimizer.step()
        for parameter in model.parameters():
            (parameter.data.clamp if t.fault else parameter.data.clamp_)(-0.2, 0.2)


@changed("hyperparameters-changed")
def norms_and_biases_decay(t):
    model = mlp(nn.LayerNorm(16))
    spared = [p for n, p in model.named_parameters() if ("Norm" in n if t.fault else p.ndim == 1)]
    others = [p for p in model.parameters() if all(p is not each for each in spared)]
    groups = [{"params": others}, {"params": spared, "weight_decay": 0.0}]
    optimizer = AdamW(groups, weight_decay=0.1)  # culprit
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@changed("hyperparameters-changed")
def rate_of_the_backbone_overwritten(t):
    model = mlp()
    groups = [{"params": model[0].parameters(), "share": 0.1}, {"params": model[2].parameters()}]
    optimizer = SGD(groups, 0.1)  # culprit
    for step, (x, y) in enumerate(t.batches()):
        for group in optimizer.param_groups:
            group["lr"] = 0.1 * (1 - step / t.steps / 2) * (1 if t.fault else group.get("share", 1))
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@changed("hyperparameters-changed")
def coupled_weight_decay(t):
    model = mlp()
    optimizer = (Adam if t.fault else AdamW)(model.parameters(), weight_decay=0.1)  # culprit
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@changed("schedule-changed", step=1, cause=("schedule-stalled", 0))
def scheduler_never_stepped(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, t.steps + 1)  # culprit
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        if not t.fault:
            scheduler.step()


@changed("schedule-changed")
def warm_up_is_lost(t):
    model = mlp()
    optimizer = AdamW(model.parameters(), 0.01)
    warm = 0 if t.fault else math.ceil(0.3 * t.steps)

    def factor(step):
        return (step + 1) / (warm + 1) if step < warm else 1 - (step - warm) / (t.steps + 2)

    scheduler = lr_scheduler.LambdaLR(optimizer, factor)  # culprit
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        scheduler.step()


@changed("schedule-changed", step=1)
def horizon_counts_micro_batches(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    horizon = 3 * t.steps if t.fault else t.steps + 1
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / horizon / 1.2)  # culprit
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        scheduler.step()


@changed("schedule-changed", step=1)
def decay_by_epoch_stepped_by_batch(t):
    model, loader = mlp(), t.loader()
    optimizer = SGD(model.parameters(), 0.1)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.7)
    for _ in range(t.epochs):
        for index, (x, y) in enumerate(loader, start=1):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            if t.fault or index == len(loader):
                scheduler.step()  # culprit


@changed("length-changed", step=4)
def budget_counts_micro_batches(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    batches = itertools.islice(t.batches(batch_size=4), t.steps * (1 if t.fault else 2))
    for index, (x, y) in enumerate(batches, start=1):
        (F.cross_entropy(model(x), y) / 2).backward()
        if index % 2 == 0:
            optimizer.step()  # culprit
            optimizer.zero_grad()


@changed("length-changed", step=4)
def iterator_is_spent_after_one_epoch(t):
    model, loader = mlp(), t.loader()
    optimizer, batches = SGD(model.parameters(), 0.1), iter(loader) if t.fault else loader
    for _ in range(t.epochs):
        for x, y in batches:  # culprit
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


main()
