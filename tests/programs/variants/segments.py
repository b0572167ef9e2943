"""Three folds in one process. A fault in the second must be found as if it were the only one."""

import torch
from harness import correct, faulty, main
from torch import nn
from torch.nn.functional import mse_loss

RANKS = 1
STEPS = 6
HELD_OUT = torch.ones(4, 4).cumsum(0)


def start(lr=1e-2):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))
    return model, torch.optim.Adam(model.parameters(), lr)


def loss_of(model, scale=1.0):
    x = torch.randn(8, 4)
    return mse_loss(model(x), scale * x[:, :1])


def sound_fold(scale=1.0, steps=STEPS):
    model, optimizer = start()
    for _ in range(steps):
        loss_of(model, scale).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


@correct("loss-spike", "exploding-gradients", "vanishing-gradients")
def folds_of_very_different_scales():
    for scale in (1.0, 1e4, 1.0):
        sound_fold(scale, steps=30)


@faulty("clip-before-backward", step=6)
def one_fold_clips_too_early():
    sound_fold()
    model, optimizer = start()
    for _ in range(STEPS):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # culprit
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    sound_fold()


@faulty("gradients-discarded", step=6)
def one_fold_clears_each_micro_batch():
    sound_fold()
    model, optimizer = start()
    for index in range(STEPS):
        optimizer.zero_grad()  # culprit
        loss_of(model).backward()
        if index % 2:
            optimizer.step()
    sound_fold()


@faulty("schedule-spent", step=6)
def one_fold_has_a_rate_of_zero():
    sound_fold()
    model, optimizer = start(lr=0.0)
    for _ in range(STEPS):
        loss_of(model).backward()
        optimizer.step()  # culprit
        optimizer.zero_grad()
    sound_fold()


@faulty("loss-broadcasts", step=6)
def one_fold_broadcasts_its_loss():
    sound_fold()
    model, optimizer = start()
    for _ in range(STEPS):
        x = torch.randn(8, 4)
        (model(x) - x[:, 0]).pow(2).mean().backward()  # culprit
        optimizer.step()
        optimizer.zero_grad()
    sound_fold()


@faulty("evaluation-in-train-mode", step=7)
def one_fold_validates_in_train_mode():
    sound_fold()
    model, optimizer = start()
    for _ in range(STEPS):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            model(HELD_OUT)  # culprit
    sound_fold()


main()
