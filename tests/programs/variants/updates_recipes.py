"""Longer training recipes, in one process: wrappers, phases, and several passes for an update."""

import copy

import torch
from harness import correct, faulty, main
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, TensorDataset

RANKS = 1


def mlp(inputs=4, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def loader(count):
    return DataLoader(TensorDataset(torch.randn(4 * count, 4), torch.randn(4 * count, 1)), 4)


def train(model, optimizer, count, scheduler=None):
    for x, y in loader(count):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


class Lookahead(torch.optim.Optimizer):
    def __init__(self, base):
        super().__init__(base.param_groups, base.defaults)
        self.base, self.count = base, 0
        self.slow = {p: p.detach().clone() for p in base.param_groups[0]["params"]}

    def step(self):
        self.base.step()
        self.count += 1
        for fast, slow in self.slow.items() if self.count % 2 == 0 else ():
            fast.data.copy_(slow.lerp_(fast.data, 0.5))


@correct("scheduler-on-idle-optimizer", "gradient-applied-twice")
def lookahead_shares_its_groups():
    model = mlp()
    optimizer = Lookahead(torch.optim.Adam(model.parameters()))
    train(model, optimizer, 6, schedulers.CosineAnnealingLR(optimizer, 6))


@faulty("scheduler-on-idle-optimizer", step=0)
def loading_parts_a_wrapper_from_its_groups():
    model = mlp()
    base = torch.optim.Adam(model.parameters())  # culprit
    optimizer = Lookahead(base)
    scheduler = schedulers.CosineAnnealingLR(optimizer, 6)
    base.load_state_dict(base.state_dict())
    train(model, optimizer, 6, scheduler)


@faulty("scheduler-on-idle-optimizer", step=0)
def optimizer_rebuilt_before_two_epochs():
    model = mlp()
    scheduler = schedulers.StepLR(torch.optim.SGD(model.parameters(), lr=0.1), 1)  # culprit
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.01)
    for _ in range(2):
        train(model, optimizer, 3)
        scheduler.step()


class Accumulating(torch.optim.SGD):
    calls = 0

    def step(self):
        self.calls += 1
        if self.calls % 4 == 0:
            super().step()

    def zero_grad(self):
        if self.calls % 4 == 0:
            super().zero_grad()


@correct("gradients-not-cleared", "update-has-no-effect")
def optimizer_accumulates_by_itself():
    model = mlp()
    train(model, Accumulating(model.parameters(), lr=0.1), 11)


@correct("gradient-applied-twice", "parameter-not-optimized", "scheduler-too-fast")
def muon_for_matrices_and_adam_for_the_rest():
    model = mlp()
    optimizers = [
        kind([p for p in model.parameters() if p.dim() == dims])
        for kind, dims in ((torch.optim.Muon, 2), (torch.optim.AdamW, 1))
    ]
    both = [schedulers.LinearLR(optimizer, 1, 0, total_iters=5) for optimizer in optimizers]
    for x, y in loader(5):
        mse_loss(model(x), y).backward()
        for optimizer, scheduler in zip(optimizers, both, strict=True):
            optimizer.step()
            scheduler.step()
        model.zero_grad()


@correct("gradients-not-cleared", "scheduler-too-fast", "scheduler-before-optimizer")
def architecture_search_on_two_loaders():
    model = mlp()
    for_weights, for_choices = (torch.optim.Adam(model[at].parameters()) for at in (0, 2))
    scheduler = schedulers.CosineAnnealingLR(for_weights, 6)
    for index, ((x, y), (u, v)) in enumerate(zip(loader(6), loader(6), strict=True)):
        for_weights.zero_grad()
        mse_loss(model(x), y).backward()
        for_weights.step()
        scheduler.step()
        if index % 2:
            for_choices.zero_grad()
            mse_loss(model(u), v).backward()
            for_choices.step()


@correct("schedule-spent", "schedule-unfinished", "gradients-not-cleared")
def range_test_and_then_folds():
    model = mlp()
    initial = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-7)
    train(model, optimizer, 6, schedulers.ExponentialLR(optimizer, 10))
    for _ in range(2):
        model.load_state_dict(initial)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        train(model, optimizer, 6, schedulers.OneCycleLR(optimizer, 0.1, total_steps=6))


@correct("gradients-discarded")
def estimates_fisher_information_between_tasks():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    importance = 0
    for _ in range(3):
        train(model, optimizer, 2)
        for x, y in loader(3):
            model.zero_grad()
            mse_loss(model(x), y).backward()
            importance += model[0].weight.grad.square()


@correct("gradients-discarded", "clip-before-backward")
def private_sgd_clips_each_sample():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, targets in loader(4):
        sums = [0.01 * torch.randn_like(parameter) for parameter in model.parameters()]
        for x, y in zip(inputs, targets, strict=True):
            optimizer.zero_grad()
            mse_loss(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for total, parameter in zip(sums, model.parameters(), strict=True):
                total += parameter.grad
        for total, parameter in zip(sums, model.parameters(), strict=True):
            parameter.grad = total / len(inputs)
        optimizer.step()


@correct("gradients-discarded")
def sharpness_aware_climbs_on_half_the_batch():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        x = torch.randn(8, 4)
        mse_loss(model(x[:4]), x[:4, :1]).backward()
        shifts = {parameter: 0.05 * parameter.grad for parameter in model.parameters()}
        for parameter, shift in shifts.items():
            parameter.data += shift
        optimizer.zero_grad()
        mse_loss(model(x), x[:, :1]).backward()
        for parameter, shift in shifts.items():
            parameter.data -= shift
        optimizer.step()
        optimizer.zero_grad()


@correct("parameter-without-gradient", "parameter-not-optimized")
def pruned_and_reparametrised_in_mid_training():
    model = nn.Sequential(mlp(4, 4), nn.TransformerEncoderLayer(4, 1, 8, 0), nn.LazyLinear(1))
    parametrizations.spectral_norm(model[0][2])
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, 3)
    prune.l1_unstructured(model[0][0], "weight", 0.5)
    train(model, optimizer, 3)
    prune.remove(model[0][0], "weight")
    train(model, optimizer, 3)


@correct("parameter-not-optimized")
def encoder_accumulates_and_then_adds_a_penalty():
    encoder, head = mlp(4, 4), mlp()
    fast, slow = (torch.optim.Adam(part.parameters()) for part in (head, encoder))
    for index, (x, y) in enumerate(loader(9)):
        mse_loss(head(encoder(x)), y).backward()
        fast.step()
        fast.zero_grad()
        if index % 3 == 2:
            encoder(x).square().mean().backward()
            slow.step()
            slow.zero_grad()


@correct("clip-before-backward")
def hinge_loss_is_met_and_clipping_finds_zeros():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for step, (x, _) in enumerate(loader(6)):
        optimizer.zero_grad()
        (model(x) + (5 if step < 2 else -5)).relu().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


class BuildsItsHeadLate(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(4, 4), None

    def forward(self, x):
        self.head = self.head or nn.Linear(4, 1)
        return self.head(self.body(x))


@faulty("parameter-not-optimized", step=0)
def head_is_built_in_the_first_forward():
    model = BuildsItsHeadLate()
    train(model, torch.optim.Adam(model.parameters()), 4)  # culprit


@faulty("parameter-not-optimized", step=3)
def weights_are_assigned_anew_by_a_load():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())  # culprit
    train(model, optimizer, 3)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    train(model, optimizer, 4)


@faulty("parameter-not-optimized", step=3)
def embedding_is_grown_in_mid_training():
    model = nn.Sequential(nn.Embedding(6, 4), mlp())
    optimizer = torch.optim.Adam(model.parameters())  # culprit
    for step in range(7):
        if step == 3:
            model[0] = nn.Embedding(8, 4)
        optimizer.zero_grad()
        mse_loss(model(torch.randint(6, (8,))), torch.randn(8, 1)).backward()
        optimizer.step()


@faulty("parameter-without-gradient", step=3)
def thawed_encoder_is_still_detached():
    encoder, head = mlp(4, 4), mlp()
    optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()])
    encoder.requires_grad_(False)
    for step, (x, y) in enumerate(loader(8)):
        if step == 3:
            encoder.requires_grad_(True)
        optimizer.zero_grad()
        mse_loss(head(encoder(x).detach()), y).backward()  # culprit
        optimizer.step()


@faulty("gradients-not-cleared", step=1)
def clears_once_an_epoch_under_a_scaler():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", 256)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        for x, y in loader(3):
            scaler.scale(mse_loss(model(x), y)).backward()  # culprit
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()


main()
