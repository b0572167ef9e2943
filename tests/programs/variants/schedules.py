"""Programs for the rules on learning-rate schedules, in one process."""

import copy
import math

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
