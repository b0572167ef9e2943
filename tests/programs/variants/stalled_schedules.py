"""Schedules that do not advance, and correct ones that have not advanced yet."""

import itertools

import torch
from harness import correct, faulty, main
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader

RANKS = 1


def start():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def learn(batches):
        for x in batches:
            optimizer.zero_grad()
            loss = (model(x) - 1).square().mean()
            loss.backward()
            optimizer.step()  # culprit
        return loss.item()

    return optimizer, learn


def loader(batches):
    return DataLoader(torch.randn(4 * batches, 4), 4)


@faulty("schedule-stalled", step=0)
def plateau_scheduler_is_never_given_a_metric():
    optimizer, learn = start()
    schedulers.ReduceLROnPlateau(optimizer)
    for _ in range(2):
        learn(loader(3))


@faulty("schedule-stalled", step=0)
def one_cycle_as_long_as_a_run_that_ends_within_an_epoch():
    optimizer, learn = start()
    schedulers.OneCycleLR(optimizer, 0.05, total_steps=20)
    learn(itertools.islice(loader(30), 20))


@faulty("schedule-stalled", step=0)
def full_batch_training_never_steps_its_decay():
    optimizer, learn = start()
    schedulers.ExponentialLR(optimizer, 0.9)
    learn([torch.randn(8, 4)] * 4)


@faulty("schedule-stalled", step=0)
def warm_up_of_a_scheduler_that_is_not_torchs():
    optimizer, learn = start()
    optimizer.param_groups[0].update(initial_lr=0.05, lr=1e-4)
    learn(loader(4))


@faulty("schedule-stalled", step=0, severity="info")
def warm_up_has_not_moved_within_the_first_epoch():
    optimizer, learn = start()
    schedulers.LinearLR(optimizer, 0.1, total_iters=5)
    learn(itertools.islice(loader(30), 4))


@faulty("schedule-stalled", step=0)
def epochs_are_shuffled_by_hand():
    optimizer, learn = start()
    schedulers.StepLR(optimizer, 2)
    data = torch.randn(40, 4)
    for _ in range(4):
        learn(data[torch.randperm(40)].split(8))


@faulty("schedule-stalled", step=0)
def schedule_is_as_long_as_a_run_on_a_stream():
    optimizer, learn = start()
    schedulers.CosineAnnealingLR(optimizer, 24)
    learn(torch.randn(24, 8, 4))


@faulty("schedule-stalled", step=0, severity="info")
def run_on_a_stream_may_have_ended_within_its_first_epoch():
    optimizer, learn = start()
    schedulers.CosineAnnealingLR(optimizer, 90)
    learn(torch.randn(24, 8, 4))


@faulty("schedule-stalled", step=2, remedy="before the loop")
def scheduler_is_made_in_every_epoch():
    optimizer, learn = start()
    for _ in range(3):
        scheduler = schedulers.StepLR(optimizer, 2)  # culprit
        learn(loader(2))
        scheduler.step()


@faulty("schedule-stalled", step=2, remedy="takes a metric")
def cosine_is_given_the_loss():
    optimizer, learn = start()
    scheduler, batches = schedulers.CosineAnnealingLR(optimizer, 4), loader(2)
    for _ in range(4):
        scheduler.step(learn(batches))  # culprit


@faulty("schedule-stalled", step=2, remedy="position that grows")
def scheduler_is_given_the_first_epoch_each_time():
    optimizer, learn = start()
    scheduler, first_epoch = schedulers.StepLR(optimizer, 1), 0
    for _ in range(3):
        learn(loader(2))
        scheduler.step(first_epoch)  # culprit


@faulty("schedule-stalled", step=1, remedy="sets the rate again")
def old_line_resets_the_rate_before_each_update():
    optimizer, learn = start()
    scheduler = schedulers.LambdaLR(optimizer, lambda step: 0.9**step)
    for x in loader(5):
        optimizer.param_groups[0]["lr"] = 0.05
        learn([x])
        scheduler.step()  # culprit


@correct("schedule-stalled")
def run_is_shorter_than_an_epoch():
    optimizer, learn = start()
    schedulers.CosineAnnealingLR(optimizer, 100)
    learn(itertools.islice(loader(30), 21))


@correct("schedule-stalled")
def small_dataset_is_cycled_within_the_first_epoch_of_a_large_one():
    optimizer, learn = start()
    schedulers.StepLR(optimizer, 30)
    small = itertools.chain.from_iterable(itertools.repeat(loader(2)))
    learn(itertools.islice(map(torch.cat, zip(loader(30), small, strict=False)), 6))


@correct("schedule-stalled")
def constant_schedule_needs_no_step():
    optimizer, learn = start()
    schedulers.LambdaLR(optimizer, lambda _: 1.0)
    learn(loader(4))


@correct("schedule-stalled")
def rate_is_set_by_hand_before_the_scheduler_takes_over():
    optimizer, learn = start()
    schedulers.CosineAnnealingLR(optimizer, 100)
    for epoch in (1, 2):
        optimizer.param_groups[0]["lr"] = 0.01 * epoch
        learn(loader(2))


@correct("schedule-stalled")
def weight_averaging_has_not_begun():
    optimizer, learn = start()
    torch.optim.swa_utils.SWALR(optimizer, 0.01)
    learn(loader(4))


@correct("schedule-stalled")
def first_milestone_is_not_reached():
    optimizer, learn = start()
    scheduler = schedulers.MultiStepLR(optimizer, [30, 60])
    for _ in range(4):
        learn(loader(1))
        scheduler.step()


@correct("schedule-stalled")
def fractional_epochs_are_positions():
    optimizer, learn = start()
    scheduler = schedulers.CosineAnnealingWarmRestarts(optimizer, 1)
    for index, x in enumerate(loader(6)):
        learn([x])
        scheduler.step((index + 0.5) / 4)


@correct("schedule-stalled")
def each_epoch_has_a_cosine_of_its_own():
    optimizer, learn = start()
    for _ in range(3):
        optimizer.param_groups[0]["lr"] = 0.05
        scheduler = schedulers.CosineAnnealingLR(optimizer, 3)
        for x in loader(3):
            learn([x])
            scheduler.step()


main()
