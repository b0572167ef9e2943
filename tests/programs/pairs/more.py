"""Faults of particular kinds of training, and correct programs of the same kinds."""

import copy
import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F
from harness import changed, main, mlp, steady
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

RANKS = 1


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()  # culprit
    optimizer.step()


@changed("loss-changed")
def divergence_averaged_over_the_classes(t):
    student, teacher = mlp(), mlp().eval()
    optimizer = Adam(student.parameters())
    for x, _ in t.batches():
        with torch.no_grad():
            target = teacher(x).softmax(1)
        reduction = "mean" if t.fault else "batchmean"
        update(optimizer, F.kl_div(student(x).log_softmax(1), target, reduction=reduction))


@changed("loss-changed", same_seed=True)
def sign_of_the_entropy_bonus(t):
    policy = mlp()
    optimizer = Adam(policy.parameters())
    for x, y in t.batches():
        actions = torch.distributions.Categorical(logits=policy(x))
        bonus = (-0.01 if t.fault else 0.01) * actions.entropy().mean()
        update(optimizer, -actions.log_prob(y).mean() - bonus)


@changed("loss-changed")
def stop_gradient_is_gone(t):
    model = nn.ModuleDict({"encoder": mlp(), "predictor": nn.Linear(3, 3)})
    optimizer = SGD(model.parameters(), 0.1)
    for x, _ in t.batches():
        a, b = (model.encoder(x + 0.1 * torch.randn_like(x)) for _ in range(2))
        target = b if t.fault else b.detach()
        update(optimizer, -F.cosine_similarity(model.predictor(a), target).mean())


@changed("loss-changed", same_seed=True)
def short_last_group_divided_as_a_full_one(t):
    model, loader = mlp(), t.loader(batch_size=7)
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(t.epochs):
        batches = iter(loader)
        while group := list(itertools.islice(batches, 3)):
            optimizer.zero_grad()
            total = sum(len(x) for x, _ in group)
            for x, y in group[::-1]:
                weight = 1 / 4 if t.fault else len(x) / total
                (F.cross_entropy(model(x), y) * weight).backward()  # culprit
            optimizer.step()


@changed("calls-changed")
def first_update_after_one_micro_batch(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    for index, (x, y) in enumerate(t.batches(batch_size=4), start=0 if t.fault else 1):
        (F.cross_entropy(model(x), y) / 2).backward()
        if index % 2 == 0:
            optimizer.step()  # culprit
            optimizer.zero_grad()


@changed("calls-changed", step=4)
def evaluated_without_the_average(t):
    model, loader = mlp(), t.loader()
    average, optimizer = copy.deepcopy(model).requires_grad_(False), Adam(model.parameters())
    for _ in range(t.epochs):
        for x, y in loader:
            update(optimizer, F.cross_entropy(model(x), y))
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.1)
        with torch.no_grad():
            (model if t.fault else average)(x)  # culprit


@changed("update-changed", step=1, same_seed=True)
def decay_of_the_average_is_swapped(t):
    model = mlp()
    teacher, optimizer = copy.deepcopy(model).requires_grad_(False), SGD(model.parameters(), 0.1)
    for x, y in t.batches():
        target, output = teacher(x), model(x)  # culprit
        update(optimizer, F.cross_entropy(output, y) + F.mse_loss(output, target))
        for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.99 if t.fault else 0.01)


@changed("ties-changed")
def target_network_is_not_copied(t):
    model, target = mlp(), mlp().requires_grad_(False)
    for slow, fast in zip(target.parameters(), model.parameters(), strict=True):
        slow.lerp_(fast.detach(), 0.0 if t.fault else 1.0)
    optimizer = Adam(model.parameters())
    for x, y in t.batches():
        goal = y + target(x.flip(1)).amax(1)  # culprit
        update(optimizer, F.mse_loss(model(x)[:, 0], goal))


@changed("update-changed", same_seed=True)
def momentum_of_the_norm_as_in_keras(t):
    model = mlp(nn.BatchNorm1d(16, momentum=0.99 if t.fault else 0.01))
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in t.batches():
        update(optimizer, F.cross_entropy(model(x), y))


@changed("trained-parameters-changed")
def reentrant_checkpoint_behind_a_frozen_layer(t):
    model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8), nn.Linear(8, 3))
    optimizer = SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    for x, y in t.batches():
        hidden = checkpoint(model[1], model[0](x), use_reentrant=t.fault)  # culprit
        update(optimizer, F.cross_entropy(model[2](hidden), y))


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@changed("parameters-changed")
def adapters_reach_too_few_layers(t):
    model = mlp(nn.Linear(16, 16)).requires_grad_(False)
    for index in (0, 3) if t.fault else (0, 1, 3):
        model[index] = Adapted(model[index])
    optimizer = Adam([each for each in model.parameters() if each.requires_grad])  # culprit
    for x, y in t.batches():
        update(optimizer, F.cross_entropy(model(x), y))


@changed("hyperparameters-changed")
def frozen_by_a_rate_of_zero(t):
    model = mlp()
    rate = 1 // 10 if t.fault else 1 / 10
    groups = [{"params": model[0].parameters(), "lr": rate}, {"params": model[2].parameters()}]
    optimizer = SGD(groups, 0.1)  # culprit
    for x, y in t.batches():
        update(optimizer, F.cross_entropy(model(x), y))


@changed("schedule-changed", step=4, same_seed=True)
def plateau_watches_the_wrong_way(t):
    model, loader = mlp(), t.loader()
    optimizer = SGD(model.parameters(), 0.1)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, "max" if t.fault else "min", patience=0)
    scheduler.step(10.0)  # culprit
    for epoch in range(t.epochs):
        for x, y in loader:
            update(optimizer, F.cross_entropy(model(x), y))
        scheduler.step(1 / (1 + epoch))  # culprit


@changed("schedule-changed", step=2)
def decay_compounds(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)  # culprit
    for step, (x, y) in enumerate(t.batches()):
        group = optimizer.param_groups[0]
        group["lr"] = (group["lr"] if t.fault else 0.1) * 0.9**step
        update(optimizer, F.cross_entropy(model(x), y))


def resumed(t, *, forgets):
    model, loader = mlp(nn.Dropout(0.2)), t.loader(shuffle=False)
    optimizer, batches = AdamW(model.parameters()), iter(list(loader) * t.epochs)
    for step in range(t.steps):
        if step == 2:
            state = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
            generator = torch.get_rng_state()
            model = mlp(nn.Dropout(0.2))
            optimizer = AdamW(model.parameters())
            model.load_state_dict(state[0])
            optimizer.load_state_dict(state[1])  # culprit
            if forgets != "generator":
                torch.set_rng_state(generator)
            if forgets == "position":
                batches = iter(
                    list(zip(*(e.split(8) for e in t.tensors()), strict=True)) * t.epochs
                )
        x, y = next(batches)
        update(optimizer, F.cross_entropy(model(x), y))


@changed("checkpoints-changed", step=2, same_seed=True)
def resume_starts_the_data_again(t):
    resumed(t, forgets="position" if t.fault else None)


@changed("checkpoints-changed", step=2, same_seed=True)
def resume_forgets_the_generator(t):
    resumed(t, forgets="generator" if t.fault else None)


@changed("precision-changed")
def targets_rounded_to_bfloat16(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.001)
    for x, _ in t.batches():
        with torch.autocast("cpu", torch.bfloat16):
            output = model(x)[:, 0]
        target = 30 + x[:, 0]
        error = output - target.to(output.dtype) if t.fault else output.float() - target
        update(optimizer, error.square().mean())


@changed("precision-changed")
def doubles_from_numpy_cast_to_halves(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in t.batches():
        with torch.autocast("cpu", torch.float16 if t.fault else torch.bfloat16):
            output = model(x)  # culprit
        update(optimizer, F.cross_entropy(output.float(), y))


@changed("inputs-changed", same_seed=True)
def normalised_twice_without_a_loader(t):
    model, (x, y) = mlp(), t.tensors()
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(t.steps):
        rows = torch.randint(len(x), (8,))
        batch = (x[rows] - 0.1) / 0.7
        batch = (batch - 0.1) / 0.7 if t.fault else batch
        update(optimizer, F.cross_entropy(model(batch), y[rows]))  # culprit


@changed("loading-changed")
def balancing_sampler_is_dropped(t):
    model, (x, y) = mlp(), t.tensors()
    optimizer, sampler = SGD(model.parameters(), 0.1), WeightedRandomSampler(1.0 + y, len(y))
    options = {"shuffle": True} if t.fault else {"sampler": sampler}
    loader = DataLoader(TensorDataset(x, y), 8, **options)  # culprit
    for _ in range(t.epochs):
        for x, y in loader:
            update(optimizer, F.cross_entropy(model(x), y))


@changed("inputs-changed", step=4, same_seed=True, cause=("evaluation-on-training-data", 4))
def validation_split_overlaps(t):
    model, dataset = (
        mlp(),
        TensorDataset(*(torch.cat(p) for p in zip(t.tensors(), t.tensors(part=1), strict=True))),
    )
    optimizer = SGD(model.parameters(), 0.1)
    training = DataLoader(Subset(dataset, range(t.size)), 8, shuffle=True)
    start = 0 if t.fault else t.size
    held_out = DataLoader(Subset(dataset, range(start, start + t.size)), 8)  # culprit
    for _ in range(t.epochs):
        for x, y in training:
            update(optimizer, F.cross_entropy(model(x), y))
        with torch.no_grad():
            for x, _ in held_out:  # culprit
                model(x)


@changed("computation-changed")
def dropout_before_the_norm(t):
    layers = [nn.BatchNorm1d(16), nn.Dropout(0.3)]
    model = mlp(*layers[:: -1 if t.fault else 1])
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in t.batches():
        update(optimizer, F.cross_entropy(model(x), y))  # culprit


@changed("inputs-changed", step=1, same_seed=True)
def hidden_state_is_reset_for_each_window(t):
    model = nn.ModuleDict({"rnn": nn.GRU(4, 8, batch_first=True), "head": nn.Linear(8, 3)})
    optimizer, state = Adam(model.parameters()), torch.zeros(1, 4, 8)
    for x, y in t.batches(*t.tensors(3, 4), batch_size=4):
        outputs, last = model.rnn(x, state)  # culprit
        state = state if t.fault else last.detach()
        update(optimizer, F.cross_entropy(model.head(outputs[:, -1]), y))


@changed("mode-changed", step=4)
def validation_with_gradients_on(t):
    model, loader = mlp(nn.Dropout(0.1)), t.loader()
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(t.epochs):
        model.train()
        for x, y in loader:
            update(optimizer, F.cross_entropy(model(x), y))
        model.eval()
        with torch.set_grad_enabled(t.fault):
            model(t.tensors(part=1)[0])  # culprit


@changed("magnitudes-changed")
def residual_branches_not_scaled_by_depth(t):
    model = mlp(nn.Linear(16, 16), nn.Linear(16, 16))
    for layer in model[1:3]:
        nn.init.normal_(layer.weight, std=0.2 / (1 if t.fault else math.sqrt(2 * 4)))
    optimizer = SGD(model.parameters(), 0.1)  # culprit
    for x, y in t.batches():
        update(optimizer, F.cross_entropy(model(x), y))


@changed("loading-changed", same_seed=True)
def split_is_taken_twice(t):
    model, dataset = mlp(), TensorDataset(*t.tensors())
    for _ in range(2 if t.fault else 1):
        dataset = Subset(dataset, range(3 * len(dataset) // 4))
    optimizer, loader = SGD(model.parameters(), 0.1), DataLoader(dataset, 8)  # culprit
    for _ in range(t.epochs):
        for x, y in loader:
            update(optimizer, F.cross_entropy(model(x), y))


@changed("length-changed", step=6, same_seed=True)
def budget_and_schedule_are_both_short(t):
    model, budget = mlp(), t.steps - 2 * t.fault
    optimizer = SGD(model.parameters(), 0.1)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, budget)
    for step, (x, y) in enumerate(t.batches()):
        if step == budget:
            break
        update(optimizer, F.cross_entropy(model(x), y))
        scheduler.step()


@steady()
def triplets_when_there_are_any(t):
    model = mlp()
    optimizer = Adam(model.parameters())
    for x, y in t.batches(batch_size=4):
        output = model(x)
        loss = F.cross_entropy(output, y)
        if y[0] == y[1]:
            loss = loss + F.triplet_margin_loss(output[:1], output[1:2], output[2:3])
        update(optimizer, loss)


@steady()
def policy_updates_until_it_has_moved_enough(t):
    policy, random = mlp(), np.random.default_rng(t.data)
    optimizer = Adam(policy.parameters(), 0.02)
    for _ in range(t.epochs + 1):
        states = torch.tensor(random.normal(size=(int(random.integers(8, 30)), 8))).float()
        with torch.no_grad():
            old = torch.distributions.Categorical(logits=policy(states))
        actions = old.sample()
        gain = states[:, 0] * (actions - 1)
        for _ in range(6):
            ratio = (policy(states).log_softmax(1) - old.logits).gather(1, actions[:, None]).exp()
            if (ratio - 1).abs().mean() > 0.1:
                break
            update(optimizer, -(ratio[:, 0].clamp(0.8, 1.2) * gain).mean())


@steady()
def clipped_only_when_large(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if nn.utils.get_total_norm([each.grad for each in model.parameters()]) > 0.7:
            nn.utils.clip_grad_norm_(model.parameters(), 0.7)
        optimizer.step()


@steady()
def images_that_grow(t):
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    )
    optimizer = SGD(model.parameters(), 0.1)
    for step, (x, y) in enumerate(t.batches(*t.tensors(1, 4, 4))):
        x = F.interpolate(x, size=4 + 6 * step // t.steps)
        update(optimizer, F.cross_entropy(model(x), y))


@steady()
def noise_of_a_random_level(t):
    model = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 8))
    optimizer = Adam(model.parameters())
    for x, _ in t.batches():
        level, noise = (1.2 * torch.randn(())).exp(), torch.randn_like(x)
        update(optimizer, F.mse_loss(model(x + level * noise), x) / level**2)


@steady()
def folds(t):
    for fold in range(2):
        model = mlp()
        optimizer = Adam(model.parameters())
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, t.steps + 1)
        for x, y in t.batches(*t.tensors(part=fold)):
            update(optimizer, F.cross_entropy(model(x), y))
            scheduler.step()


@steady()
def pretraining_and_then_a_new_head(t):
    body, decoder, head = mlp(), nn.Linear(3, 8), nn.Linear(3, 3)
    optimizer = Adam([*body.parameters(), *decoder.parameters()])
    for x, _ in t.batches():
        update(optimizer, F.mse_loss(decoder(body(x)), x))
    body.requires_grad_(False).eval()
    optimizer = SGD(head.parameters(), 0.1)
    for x, y in t.batches():
        update(optimizer, F.cross_entropy(head(body(x)), y))


@steady()
def restarts_and_pruning(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, max(t.steps // 3, 2))
    for step, (x, y) in enumerate(t.batches()):
        update(optimizer, F.cross_entropy(model(x), y))
        scheduler.step()
        weight = model[0].weight.data
        weight[weight.abs() < weight.abs().quantile(0.5 * (step + 1) / t.steps)] = 0


@steady()
def bias_and_weights_of_classes_from_the_data(t):
    model, (x, y) = mlp(), t.tensors()
    counts = torch.bincount(y, minlength=3) + 1.0
    model[2].bias.data = (counts / counts.mean()).log()
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in t.batches(shuffle=False):
        update(optimizer, F.cross_entropy(model(x), y, weight=1 / counts))


main()
