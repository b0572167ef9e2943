"""Programs for the rules on learning-rate schedules, in one process."""

import copy
import functools
import math
import types

import torch
from harness import correct, faulty, main
from torch import nn
from torch.optim import lr_scheduler as schedulers

RANKS = 1


def start(lr=0.1):
    model = nn.Linear(4, 1)
    return model, torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)


def loss_of(model):
    return (model(torch.randn(8, 4)) - torch.randn(8, 1)).square().mean()


def train(model, optimizer, updates=1):
    for _ in range(updates):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()


def warm_cosine(optimizer, warm, total):
    parts = [
        schedulers.LinearLR(optimizer, 0.1, total_iters=warm),
        schedulers.CosineAnnealingLR(optimizer, total - warm),
    ]
    return schedulers.SequentialLR(optimizer, parts, [warm])  # culprit


@faulty("scheduler-too-fast", step=0)
def advances_for_each_micro_batch():
    model, optimizer = start()
    scheduler = warm_cosine(optimizer, 2, 6)
    for index in range(18):
        loss_of(model).backward()
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()  # culprit


@faulty("scheduler-too-fast", step=4)
def advances_after_each_batch_and_each_epoch():
    model, optimizer = start()
    scheduler = schedulers.ExponentialLR(optimizer, 0.9)
    for _ in range(4):
        for _ in range(4):
            train(model, optimizer)
            scheduler.step()
        scheduler.step()  # culprit


@correct("scheduler-too-fast", "schedule-spent", "schedule-unfinished")
def sequential_warm_up_and_cosine():
    model, optimizer = start()
    scheduler = warm_cosine(optimizer, 3, 8)
    for _ in range(8):
        train(model, optimizer)
        scheduler.step()


@correct("scheduler-too-fast", "schedule-spent", "scheduler-before-optimizer")
def warm_restarts_by_fractional_epoch():
    model, optimizer = start()
    scheduler = schedulers.CosineAnnealingWarmRestarts(optimizer, 1)
    for step in range(9):
        scheduler.step(step / 3)
        train(model, optimizer)


@correct("scheduler-too-fast", "schedule-unfinished", "schedule-spent")
def warms_up_by_step_and_decays_by_epoch():
    model, optimizer = start()
    warm = schedulers.LinearLR(optimizer, 0.1, total_iters=3)
    decay = schedulers.CosineAnnealingLR(optimizer, 3)
    for epoch in range(3):
        for _ in range(4):
            train(model, optimizer)
            if epoch == 0:
                warm.step()
        decay.step()


@correct("scheduler-too-fast", "scheduler-before-optimizer", "schedule-spent")
def scheduler_advances_while_the_scaler_skips():
    model, optimizer = start()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
    scheduler = schedulers.OneCycleLR(optimizer, 0.1, total_steps=10)
    for _ in range(10):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()


@faulty("scheduler-before-optimizer", step=0)
def advances_at_the_start_of_each_epoch():
    model, optimizer = start()
    scheduler = schedulers.MultiStepLR(optimizer, [1, 2])
    for _ in range(3):
        scheduler.step()  # culprit
        train(model, optimizer, 2)


@correct("scheduler-before-optimizer", "scheduler-too-fast")
def catches_up_with_one_finished_epoch():
    model, optimizer = start()
    scheduler = schedulers.StepLR(optimizer, 1)
    for _ in range(1):
        scheduler.step()
    for _ in range(1, 4):
        train(model, optimizer, 2)
        scheduler.step()


@correct("scheduler-before-optimizer", "scheduler-on-idle-optimizer", "schedule-spent")
def second_model_joins_late():
    pairs = [start(), start()]
    both = [schedulers.ExponentialLR(optimizer, 0.9) for _, optimizer in pairs]
    for step in range(7):
        for model, optimizer in pairs[: 1 + (step > 0)]:
            train(model, optimizer)
        for scheduler in both:
            scheduler.step()


@correct("scheduler-before-optimizer", "schedule-unfinished", "schedule-spent")
def resumes_in_mid_schedule():
    saved = None
    for _ in range(2):
        model, optimizer = start()
        scheduler = schedulers.CosineAnnealingLR(optimizer, 8)
        parts = (model, optimizer, scheduler)
        for part, state in zip(parts, saved or (), strict=False):
            part.load_state_dict(state)
        for _ in range(4):
            train(model, optimizer)
            scheduler.step()
        saved = copy.deepcopy([part.state_dict() for part in parts])


@faulty("schedule-spent", step=3)
def cosine_in_epochs_advances_by_batch():
    model, optimizer = start()
    scheduler = schedulers.CosineAnnealingLR(optimizer, T_max=3, eta_min=1e-4)  # culprit
    for _ in range(12):
        train(model, optimizer)
        scheduler.step()


@faulty("schedule-spent", step=6)
def sequential_cosine_is_too_short():
    model, optimizer = start()
    scheduler = warm_cosine(optimizer, 2, 6)
    for _ in range(12):
        train(model, optimizer)
        scheduler.step()


@faulty("schedule-spent", step=3)
def step_decay_in_epochs_advances_by_batch():
    model, optimizer = start()
    scheduler = schedulers.StepLR(optimizer, 1, gamma=0.01)
    for _ in range(12):
        train(model, optimizer)
        scheduler.step()  # culprit


@faulty("schedule-spent", step=6)
def rate_set_by_hand_runs_out():
    model, optimizer = start()
    for step in range(10):
        optimizer.param_groups[0]["lr"] = 0.1 * max(0, 1 - step / 6)
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()  # culprit


def train_in_rounds(rates, updates):
    """An actor and a critic, whose rate is set once for each round."""
    pairs = [start(), start()]
    for rate in rates:
        for _ in range(updates):
            for model, optimizer in pairs:
                optimizer.param_groups[0]["lr"] = rate
                optimizer.zero_grad()
                loss_of(model).backward()
                optimizer.step()  # culprit


@correct("schedule-spent")
def two_optimizers_reach_zero_in_the_last_step():
    train_in_rounds([0.03, 0.02, 0.01, 0], updates=1)


@correct("schedule-spent")
def the_last_of_many_rounds_is_at_zero():
    train_in_rounds([0.01 * left for left in reversed(range(10))], updates=2)


@faulty("schedule-spent", step=6)
def the_last_of_few_rounds_is_at_zero():
    train_in_rounds([0.03, 0.02, 0.01, 0], updates=2)


@faulty("schedule-spent", step=18)
def the_last_two_rounds_are_at_zero():
    train_in_rounds([0.01 * max(left, 0) for left in reversed(range(-1, 10))], updates=2)


@faulty("schedule-spent", step=18)
def the_last_round_is_below_zero():
    train_in_rounds([0.01 * (left - 0.5) for left in reversed(range(10))], updates=2)


@faulty("schedule-spent", step=0)
def warm_up_from_zero_never_advances():
    model, optimizer = start()
    schedulers.LambdaLR(optimizer, lambda step: min(1, step / 3))
    for _ in range(6):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()  # culprit


@correct("schedule-spent")
def epochs_of_warm_up_begin_at_zero_and_the_floor_stays():
    model, optimizer = start()
    scheduler = schedulers.LambdaLR(optimizer, lambda n: n and max(0.1, math.cos(min(n, 4) / 2)))
    for _ in range(6):
        train(model, optimizer, 2)
        scheduler.step()


@faulty("schedule-unfinished", step=0)
def sequential_in_updates_advances_by_epoch():
    model, optimizer = start()
    scheduler = warm_cosine(optimizer, 4, 12)
    for _ in range(3):
        train(model, optimizer, 4)
        scheduler.step()  # culprit


@faulty("schedule-unfinished", step=0)
def one_cycle_counts_micro_batches():
    model, optimizer = start()
    scheduler = schedulers.OneCycleLR(optimizer, 0.1, total_steps=20)  # culprit
    for index in range(20):
        loss_of(model).backward()
        if index % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()


@correct("schedule-unfinished")
def stops_early_in_a_schedule_of_epochs():
    model, optimizer = start()
    scheduler = schedulers.CosineAnnealingLR(optimizer, 50)
    for _ in range(3):
        train(model, optimizer, 3)
        scheduler.step()


def accumulate(model, optimizer, advance, batches=48, every=4):
    for index in range(1, batches + 1):
        loss_of(model).backward()
        if index % every == 0:
            optimizer.step()  # culprit
            optimizer.zero_grad()
            advance()  # culprit


def cosine(step, total, warm=2):
    if step < warm:
        return (step + 1) / warm
    return (1 + math.cos(math.pi * (step - warm) / (total - warm))) / 2


def train_by_lambda(function, **options):
    model, optimizer = start()
    accumulate(model, optimizer, schedulers.LambdaLR(optimizer, function).step, **options)
    return model, optimizer


def train_by_hand(function, **options):
    model, optimizer = start()
    steps = iter(range(1000))

    def advance():
        optimizer.param_groups[0]["lr"] = 0.1 * function(next(steps))

    advance()
    accumulate(model, optimizer, advance, **options)


@faulty("schedule-unfinished", step=0)
def closure_counts_micro_batches():
    total = 48
    train_by_lambda(lambda step: cosine(step, total))


@faulty("schedule-unfinished", step=0)
def partial_ends_in_its_warm_up():
    train_by_lambda(functools.partial(cosine, total=48, warm=16))


class Trapezoid:
    def __init__(self, total):
        self.settings = types.SimpleNamespace(total=total, seed=1234)

    def __call__(self, step):
        return min(1, (step + 1) / 3, self.left(step) / 5)

    def left(self, step):
        return self.settings.total - step

    def __getattr__(self, name):
        raise SystemExit(f"the program never asks for {name}")


@faulty("schedule-unfinished", step=0)
def callable_object_ends_on_its_plateau():
    train_by_lambda(Trapezoid(48))


@faulty("schedule-unfinished", step=0)
def accumulates_two_and_saves_the_weights():
    model, _ = train_by_lambda(lambda step: cosine(step, 48), every=2)
    torch.save(model.state_dict(), "weights.pt")


@faulty("schedule-unfinished", step=0, severity="info")
def accumulates_two_and_saves_for_a_resume():
    _, optimizer = train_by_lambda(lambda step: cosine(step, 48), every=2)
    torch.save(optimizer.state_dict(), "optimizer.pt")


@faulty("schedule-unfinished", step=0)
def sequential_with_a_lambda_counts_micro_batches():
    model, optimizer = start()
    parts = [
        schedulers.LinearLR(optimizer, 0.1, total_iters=3),
        schedulers.LambdaLR(optimizer, lambda step: 1 - step / 45),
    ]
    accumulate(model, optimizer, schedulers.SequentialLR(optimizer, parts, [3]).step)


@faulty("schedule-unfinished", step=0)
def cosine_by_hand_counts_micro_batches():
    train_by_hand(lambda step: 0.1 + 0.9 * cosine(step, 48))


@faulty("schedule-unfinished", step=0)
def line_by_hand_counts_two_micro_batches():
    train_by_hand(lambda step: 1 - step / 48, every=2)


@correct("schedule-unfinished")
def schedules_of_updates_under_accumulation():
    train_by_lambda(lambda step: cosine(4 * step, 48))
    train_by_lambda(lambda step: 1 - 0.5 * step / 24, every=2)
    train_by_lambda(lambda step: min(1, (step + 1) / 4))
    train_by_lambda(lambda step: 0.98**step)
    train_by_hand(lambda step: math.cos(math.pi / 2 * step / 24), every=2)
    train_by_hand(lambda step: cosine(step, 200))  # stops early


class OwnCount(schedulers.LRScheduler):
    """Has none of torch's attributes, and a property that the program never reads."""

    def __init__(self, optimizer, total):
        self.target, self.length, self.count = optimizer, total, 0

    @property
    def total_steps(self):
        raise SystemExit("the program never asks for total_steps")

    def step(self):
        self.count += 1
        self.target.param_groups[0]["lr"] = 0.1 * cosine(self.count, self.length)


class Delegating(schedulers.LRScheduler):
    def __init__(self, inner):
        self.inner, self.lr_lambdas, self._schedulers = inner, None, None

    def step(self):
        self.inner.step()


@faulty("schedule-unfinished", step=0)
def subclass_with_its_own_count():
    model, optimizer = start()
    accumulate(model, optimizer, OwnCount(optimizer, 48).step)


@faulty("schedule-unfinished", step=0)
def wrapper_around_a_scheduler():
    model, optimizer = start()
    inner = schedulers.CosineAnnealingLR(optimizer, 48.0)  # culprit
    accumulate(model, optimizer, Delegating(inner).step)


@correct("schedule-unfinished", "schedule-spent", "scheduler-before-optimizer")
def subclass_and_wrapper_of_the_right_length():
    for make in (OwnCount, lambda *given: Delegating(schedulers.CosineAnnealingLR(*given))):
        model, optimizer = start()
        accumulate(model, optimizer, make(optimizer, 12).step)


@faulty("scheduler-on-idle-optimizer", step=4)
def optimizer_made_anew_for_fine_tuning():
    model, optimizer = start()
    scheduler = schedulers.ExponentialLR(optimizer, 0.8)
    for epoch in range(5):
        if epoch == 2:
            optimizer = torch.optim.Adam(model.parameters())  # culprit
        train(model, optimizer, 2)
        scheduler.step()


@correct("scheduler-on-idle-optimizer", "schedule-spent", "scheduler-before-optimizer")
def each_phase_has_its_own_pair():
    model = nn.Linear(4, 1)
    for kind in (torch.optim.Adam, torch.optim.SGD):
        optimizer = kind(model.parameters(), lr=0.01)
        scheduler = schedulers.PolynomialLR(optimizer, 4)
        for _ in range(4):
            train(model, optimizer)
            scheduler.step()


@correct("schedule-spent", "schedule-unfinished", "scheduler-too-fast")
def plateau_and_then_weight_averaging():
    model, optimizer = start()
    plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0)
    average = torch.optim.swa_utils.AveragedModel(model)
    annealing = torch.optim.swa_utils.SWALR(optimizer, 0.01, anneal_epochs=2)
    for epoch in range(6):
        train(model, optimizer, 2)
        if epoch < 3:
            plateau.step(1.0)
        else:
            average.update_parameters(model)
            annealing.step()


main()
