"""Small training loops for the tests of analyzer/training. Each is recorded under its name."""

import copy
import gc

import torch
from torch import nn
from torch.utils.data import DataLoader

import ranktrace

STEPS = 4


class Student(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 2))


class Teacher(Student):
    pass


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def train(model, optimizer, steps=STEPS):
    for _ in range(steps):
        update(optimizer, model(torch.randn(6, 4)).square().mean())


def distil():
    student, teacher = Student(), Teacher()
    optimizer = adam(student)
    for _ in range(STEPS):
        inputs = torch.randn(6, 4)
        with torch.no_grad():
            targets = teacher(inputs)
        update(optimizer, (student(inputs) - targets).square().mean())


def validates(*, in_eval_mode=True, with_gradients=False):
    model = Student()
    optimizer = adam(model)
    training = DataLoader(torch.randn(12, 4), batch_size=6)
    validation = DataLoader(torch.randn(8, 4), batch_size=4)
    for _ in range(2):
        model.train()
        for inputs in training:
            update(optimizer, model(inputs).square().mean())
        model.train(not in_eval_mode)
        with torch.set_grad_enabled(with_gradients):
            for inputs in validation:
                model(inputs)


def freezes_its_norm():
    model = Student()
    model[1].eval()
    train(model, adam(model))


def accumulates_and_clips(*, overflows=False):
    model = Student()
    optimizer = adam(model)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for step in range(2):
        for _ in range(2):
            loss = model(torch.randn(6, 4)).square().mean()
            scaler.scale(loss * 1e37 if overflows and step == 0 else loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), float("inf"))  # only measures
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def clears_too_early():
    model = Student()
    optimizer = adam(model)
    for _ in range(2):
        model(torch.randn(6, 4)).square().mean().backward()
        optimizer.zero_grad()
        optimizer.step()


def resumes():
    model = Student()
    optimizer = adam(model)
    train(model, optimizer, 2)
    state = model.state_dict()
    del state["3.bias"]
    torch.save({"model": state, "optimizer": optimizer.state_dict()}, "checkpoint.pt")
    train(model, optimizer, 1)

    model = Student()
    model.load_state_dict(torch.load("checkpoint.pt")["model"], strict=False)
    train(model, adam(model), 2)


def goes_back(keep):
    model = Student()
    optimizer = adam(model)
    train(model, optimizer, 1)
    best = keep(model.state_dict())
    train(model, optimizer, 2)
    model.load_state_dict(best)
    model(torch.randn(6, 4))


PROGRAMS = {
    "own_teacher": distil,
    "validates": validates,
    "validates_in_train_mode": lambda: validates(in_eval_mode=False),
    "validates_with_gradients": lambda: validates(with_gradients=True),
    "freezes_its_norm": freezes_its_norm,
    "accumulates_and_clips": accumulates_and_clips,
    "overflows": lambda: accumulates_and_clips(overflows=True),
    "clears_too_early": clears_too_early,
    "resumes": resumes,
    "goes_back_to_a_copy": lambda: goes_back(copy.deepcopy),
    "goes_back_to_a_reference": lambda: goes_back(lambda state: state),
}

for name, program in PROGRAMS.items():
    gc.collect()
    gc.freeze()  # or each recording would search all that the imports have made
    torch.manual_seed(0)
    with ranktrace.record(name):
        program()
