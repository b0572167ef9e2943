"""Programs for the rules on schedules, with Accelerate on two processes and DeepSpeed's own."""

import math
import os

import torch
import transformers
from accelerate import Accelerator
from distributed_parts import WORLD, batches, dataset, mlp
from harness import correct, faulty, main
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

RANKS = 2
EPOCHS, BATCHES = 2, 23  # before the loader is divided among the processes


def train(make_scheduler, accumulation=1):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    model, loader = mlp(), DataLoader(dataset(2 * BATCHES), 2)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = make_scheduler(optimizer)  # culprit
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    for _ in range(EPOCHS):
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(mse_loss(model(x), y))
                optimizer.step()
                scheduler.step()  # culprit
                optimizer.zero_grad()


def closure(warm, total):
    def factor(step):
        if step < warm:
            return step / warm
        return (1 + math.cos(math.pi * min(1, (step - warm) / (total - warm)))) / 2

    return lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


@correct("scheduler-too-fast", "schedule-unfinished")
def laid_out_for_the_undivided_loader():
    train(lambda each: transformers.get_linear_schedule_with_warmup(each, 5, EPOCHS * BATCHES))


@correct("scheduler-too-fast", "schedule-unfinished")
def closure_stretched_by_the_processes():
    train(closure(2 * WORLD, 12 * WORLD), accumulation=2)


@faulty("scheduler-too-fast", step=1)
def closure_left_in_updates():
    train(closure(2, 12), accumulation=2)


@faulty("schedule-unfinished", step=0)
def closure_in_batches_of_the_undivided_loader():
    train(closure(8, EPOCHS * BATCHES), accumulation=4)


@faulty("schedule-unfinished", step=0)
def deepspeed_schedule_counts_micro_batches():
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.runtime.lr_schedules import WarmupCosineLR

    model = torch.nn.parallel.DistributedDataParallel(mlp())
    optimizer = torch.optim.AdamW(model.parameters())  # culprit
    scheduler = WarmupCosineLR(optimizer, 36, warmup_num_steps=2)
    for index, (x, y) in enumerate(batches(36), start=1):
        mse_loss(model(x), y).backward()
        if index % 3 == 0:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()


main()
