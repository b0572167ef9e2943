"""Small training loops for the tests of analyzer/training. Each is recorded under its name."""

import copy
import gc

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import ranktrace

STEPS = 4


class Student(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 2))


class Teacher(Student):
    pass


class LanguageModel(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(10, 8), nn.Linear(8, 10))


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def train(model, optimizer, steps=STEPS):
    for _ in range(steps):
        update(optimizer, model(torch.randn(6, 4)).square().mean())


def distil(follow=None, *, is_copy=True, teacher_has_gradients=False):
    """The teacher sees other inputs than the student, as a target network does."""
    student, teacher = Student(), Teacher()
    if is_copy:
        teacher.load_state_dict(student.state_dict())
    optimizer = adam(student)
    for step in range(STEPS):
        inputs = torch.randn(6, 4)
        with torch.set_grad_enabled(teacher_has_gradients):
            targets = teacher(inputs + 1 if is_copy else inputs)
        update(optimizer, (student(inputs) - targets).square().mean())
        if follow:
            follow(teacher, student, step)


def copy_now_and_then(teacher, student, step):
    if step % 2:
        teacher.load_state_dict(student.state_dict())


@torch.no_grad()
def average(teacher, student, _step):
    for old, new in zip(teacher.parameters(), student.parameters(), strict=True):
        old.lerp_(new, 0.1)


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


def validates_a_copy_after_each_step():
    model = Student()
    average = copy.deepcopy(model).eval()
    optimizer, held_out = adam(model), torch.randn(6, 4)
    for _ in range(STEPS):
        train(model, optimizer, 1)
        with torch.no_grad():
            average(held_out)


def generates(*, with_cache):
    model = LanguageModel()
    optimizer = adam(model)
    for _ in range(2):
        update(optimizer, model(torch.randint(10, (2, 5))).square().mean())
        with torch.no_grad():
            tokens = torch.randint(10, (1, 3))
            for _ in range(4):
                token = model(tokens)[:, -1:].argmax(-1)
                tokens = token if with_cache else torch.cat([tokens, token], dim=1)
            model(torch.randint(10, (2, 9)))


def recomputes():
    model = Student()
    optimizer = adam(model)
    for _ in range(2):
        inputs = torch.randn(6, 4, requires_grad=True)
        update(optimizer, checkpoint(model, inputs, use_reentrant=True).square().mean())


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
    "reference": distil,
    "target_network": lambda: distil(copy_now_and_then),
    "moving_average": lambda: distil(average),
    "own_teacher": lambda: distil(is_copy=False),
    "unfrozen_teacher": lambda: distil(is_copy=False, teacher_has_gradients=True),
    "validates": validates,
    "validates_in_train_mode": lambda: validates(in_eval_mode=False),
    "validates_with_gradients": lambda: validates(with_gradients=True),
    "validates_a_copy": validates_a_copy_after_each_step,
    "generates": lambda: generates(with_cache=False),
    "generates_with_cache": lambda: generates(with_cache=True),
    "recomputes": recomputes,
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
