"""Compiled code that does or does not compute what its source says."""

import itertools
import random
from collections import deque

import numpy as np
import torch
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.programs.compiling import (
    batches,
    inverts_dropout,
    keeps_every_bit,
    mlp,
    rewriting,
    train,
    warm_up,
)

RANKS = 1


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(16, 16)

    def forward(self, x):
        gate = self.inner(x)
        return x * torch.sigmoid(gate)  # culprit


@faulty("compiled-differs-from-eager", says="arises in 1 (Gated)")
def backend_changes_an_op():
    model = nn.Sequential(nn.Linear(8, 16), Gated(), nn.Linear(16, 3))
    train(model, torch.compile(model, backend=rewriting(torch.sigmoid, torch.tanh)))


@faulty("compiled-differs-from-eager", says="the gradient of inner.")
def region_loses_a_gradient_under_autocast():
    model = nn.Sequential(nn.Linear(8, 16), Gated(), nn.Linear(16, 3))
    halved = rewriting(torch.sigmoid, lambda x: torch.sigmoid((x + x.detach()) / 2))
    model[1].compile(backend=halved)  # culprit
    train(model, torch.autocast("cpu", torch.bfloat16)(model.forward))


@faulty("compiled-differs-from-eager", says="the output of forward differs")
def constant_is_not_constant():
    model = mlp()
    temperatures = [1.0]

    @torch.compiler.assume_constant_result
    def temperature():
        return temperatures[-1]

    @torch.compile(backend="eager")
    def forward(x):
        return model(x) / temperature()  # culprit

    def annealed(x):
        temperatures.append(temperatures[-1] * 0.9)
        return forward(x)

    train(model, annealed)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(16))

    def forward(self, x):
        centred = x - self.centre
        self.centre.lerp_(x.detach().mean(0), 0.1)  # culprit
        return centred


@faulty("compiled-differs-from-eager", says="the state 1.centre after Sequential is left unchanged")
def buffer_update_is_dropped():
    model = nn.Sequential(nn.Linear(8, 16), Centred(), nn.Linear(16, 3))
    train(model, torch.compile(model, backend=rewriting("lerp_", torch.lerp)))


@faulty("compiled-differs-from-eager", says="the output of Sequential differs")
def hook_is_added_after_compilation():
    model = mlp()
    compiled = torch.compile(model, backend="eager")
    compiled(torch.randn(16, 8))
    model[0].register_forward_hook(lambda _module, _inputs, output: output / 2)  # culprit
    train(model, compiled)


@faulty("compiled-differs-from-eager", says="on average over random draws")
def dropout_keeps_what_it_should_drop():
    model = mlp(nn.Dropout(0.2))
    backend = rewriting(F.dropout, lambda x, p, *_: x * (torch.rand_like(x) < p) / (1 - p))
    train(model, torch.compile(model, backend=backend))  # culprit


@faulty("compiled-differs-from-eager", says="is the same for every seed")
def traced_in_eval_mode_and_trained():
    model = mlp(nn.Dropout(0.2)).eval()
    traced = torch.jit.trace(model, torch.randn(16, 8))  # culprit
    train(traced.train(), traced)


class WarmsUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 3), nn.Linear(8, 3)
        self.is_warm = False

    def forward(self, x):
        first, second = self.first(x), self.second(x)
        if self.is_warm:
            return first * second  # culprit
        return first + second


@faulty("compiled-differs-from-eager", says="Under torch.jit.trace")
def trace_keeps_a_branch():
    model = WarmsUp()
    traced = torch.jit.trace(model, torch.randn(16, 8))
    model.is_warm = True
    train(traced, traced)


@faulty("compiled-differs-from-eager", says="the state")
def weight_decay_keeps_its_first_rate():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

    @torch.compiler.assume_constant_result
    def rate():
        return schedule.get_last_lr()[0]

    @torch.compile(backend="eager")
    @torch.no_grad()
    def decay():
        for parameter in model.parameters():
            parameter.mul_(1 - rate() / 10)  # culprit

    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        decay()
        optimizer.step()
        schedule.step()


class Restless(nn.Module):
    """Changes each kind of state that a forward pass can."""

    instances_called = 0

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(16))
        self.generator = torch.Generator().manual_seed(1)
        self.numpy_generator = np.random.default_rng(1)
        self.recent = deque(maxlen=2)
        self.calls = 0

    @torch.compiler.disable
    def noise(self):
        self.calls += 1
        Restless.instances_called += 1
        self.recent.append(random.random() + self.numpy_generator.random())
        return torch.randn(16, generator=self.generator) * sum(self.recent) / self.calls

    def forward(self, x):
        self.average = 0.9 * self.average + 0.1 * x.detach().mean(0)
        return x - self.average + self.noise() / Restless.instances_called


@correct("compiled-differs-from-eager")
@keeps_every_bit
def state_of_every_kind():
    Restless.instances_called = 0
    model = mlp(nn.BatchNorm1d(16), Restless(), nn.Dropout(0.1))
    return train(model, torch.compile(model, backend="aot_eager"))


@correct("compiled-differs-from-eager")
@keeps_every_bit
def other_random_numbers():
    model = mlp(nn.Dropout(0.3))
    return train(model, torch.compile(model, backend=inverts_dropout))


@correct("compiled-differs-from-eager")
@keeps_every_bit
def whole_step_with_backward_and_optimizer():
    model = mlp(nn.BatchNorm1d(16))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    @torch.compile(backend="eager")
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    for x, y in batches():
        step(x, y)
    return model


@correct("compiled-differs-from-eager")
@keeps_every_bit
def shared_region_inside_a_checkpoint():
    model = nn.Sequential(nn.Linear(8, 16), Gated(), nn.Linear(16, 3))
    region = torch.compile(model[1], backend="eager")

    def forward(x):
        with torch.autocast("cpu", torch.bfloat16):
            return model[2](checkpoint(region, region(model[0](x)), use_reentrant=False))

    return train(model, forward)


class Carries(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.utils.spectral_norm(nn.Linear(16, 16))
        self.outer = Gated()
        self.hidden = torch.zeros(16, 16)

    def forward(self, x):
        self.hidden = torch.tanh(self.inner(x.relu_()) + self.hidden.detach())
        return checkpoint(self.outer, self.hidden, use_reentrant=False)


@correct("compiled-differs-from-eager")
@keeps_every_bit
def region_writes_its_input_and_has_a_checkpoint():
    model = mlp(Carries())
    model[1].compile(backend="eager")
    return train(model, torch.autocast("cpu", torch.bfloat16)(model.forward))


@correct("compiled-differs-from-eager")
def fused_in_float32_before_batch_norm():
    """The gradient of the first bias is zero but for rounding, which the backend changes."""

    def in_float32(x, weight, bias):
        return F.linear(x.float(), weight.float(), bias.float()).bfloat16()

    model = mlp(nn.BatchNorm1d(16)).bfloat16()
    compiled = torch.compile(model, backend=rewriting(F.linear, in_float32))
    train(model, lambda x: compiled(x.bfloat16()))


@correct("compiled-differs-from-eager")
@keeps_every_bit
def scripted_with_dropout():
    class Net(nn.Module):  # anew for each training, since TorchScript optimises once for a class
        def __init__(self):
            super().__init__()
            self.layers = mlp(nn.BatchNorm1d(16), nn.Dropout(0.2))

        def forward(self, x, scale: float = 2.0):
            return self.layers(x) * scale

    scripted = torch.jit.script(Net().eval())
    return train(scripted.train(), scripted)


@correct("compiled-differs-from-eager")
def traced_teacher_inside_a_training_module():
    teacher = mlp(nn.Dropout(0.2)).eval().requires_grad_(False)
    both = nn.ModuleList([torch.jit.trace(teacher, torch.randn(16, 8)), mlp()]).train()
    train(both[1], lambda x: both[0](x) + both[1](x))


@correct("compiled-differs-from-eager", skipped="takes items from an iterator")
@keeps_every_bit
def takes_from_an_iterator():
    model = mlp()
    scales = (1 / number for number in itertools.count(1))
    next_scale = torch.compiler.disable(lambda: torch.tensor(next(scales)))
    return train(model, torch.compile(lambda x: model(x) * next_scale(), backend="eager"))


warm_up()
main()
