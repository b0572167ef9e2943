"""Parameters and buffers that are allocated without values, and then given some or not."""

import torch
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn

RANKS = 1

# torch then fills new memory with NaN, so that what else goes wrong is the same in every run.
torch.use_deterministic_algorithms(True)


def train(model, steps=3, after_update=None):
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad])
    for _ in range(steps):
        inputs = torch.randn(8, 4)
        optimizer.zero_grad()
        F.mse_loss(model(inputs), inputs).backward()
        optimizer.step()
        if after_update:
            after_update()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("scale", torch.linspace(1, 2, 4), persistent=False)
        self.register_buffer("spare", torch.ones(4), persistent=False)

    def forward(self, inputs):
        return self.linear(inputs) * self.scale


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.shift = nn.Parameter(torch.empty(4))  # culprit

    def forward(self, inputs):
        return self.linear(inputs) + self.shift


def materialised(make):
    with torch.device("meta"):
        model = make()
    return model.to_empty(device="cpu")  # culprit


# Faults


@faulty("state-never-written", step=0, severity="warning")
def buffer_is_in_no_checkpoint():
    model = materialised(Scaled)
    model.load_state_dict(Scaled().state_dict())
    train(model)


@faulty("state-never-written", step=0, severity="error")
def reset_parameters_misses_a_parameter():
    model = materialised(Shifted)
    model.linear.reset_parameters()
    train(model)


@faulty("state-never-written", step=0, severity="error")
def only_parameters_are_initialised_and_not_statistics():
    model = materialised(lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    train(model)


@faulty("state-never-written", step=0, severity="error")
def skip_init_leaves_the_bias():
    layer = nn.utils.skip_init(nn.Linear, 4, 4)  # culprit
    nn.init.orthogonal_(layer.weight)
    train(layer)


@faulty("state-never-written", step=0, severity="error")
def empty_parameter_is_converted():
    model = Shifted().double().float()
    train(model)


@faulty("state-never-written", step=0, severity="warning")
def buffer_is_read_by_a_method_of_a_compiled_model():
    class Indirect(Scaled):
        def scaled(self, values):
            return values * self.scale

        def forward(self, inputs):
            return self.scaled(self.linear(inputs))

    model = materialised(Indirect)
    model.linear.reset_parameters()
    train(torch.compile(model, backend="eager", fullgraph=True))


@faulty("state-never-written", step=0, severity="info")
def constructor_leaves_a_buffer_empty():
    class Masked(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("mask", torch.empty(8, 4))  # culprit

        def forward(self, inputs):
            return super().forward(inputs) + self.mask.isnan()

    train(Masked())


@faulty("state-never-written", step=0, severity="warning")
def weights_hold_pointers():
    model = nn.Linear(4, 4)  # culprit
    model.weight.data = torch.full((4, 4), 0x7F3A, dtype=torch.int32).view(torch.float32)
    train(model)


# Look-alikes


@correct("state-never-written")
def every_used_tensor_is_filled():
    model = materialised(Scaled)
    model.load_state_dict(Scaled().state_dict())
    model.scale.copy_(torch.linspace(1, 2, 4))
    train(model)


@correct("state-never-written")
def data_is_given_the_bits_that_it_has():
    """As when zeros are written into fresh memory: no counter and no fingerprint changes."""
    model = materialised(Scaled)
    model.linear.reset_parameters()
    model.scale.data.copy_(model.scale.clone())
    model.forward = lambda inputs: model.linear(inputs) + model.scale.isnan()
    train(model)


@correct("state-never-written")
def numpy_writes_the_parameter():
    model = Shifted()
    model.shift.detach().numpy()[:] = torch.randn(4).numpy()
    train(model)


@correct("state-never-written")
def state_is_assigned():
    model = Shifted()
    state = {**model.state_dict(), "shift": torch.zeros(4)}
    model.load_state_dict(state, assign=True)
    train(model)


@correct("state-never-written")
def first_batch_initialises_the_parameter():
    class ActNorm(Shifted):
        is_initialised = False

        def forward(self, inputs):
            if not self.is_initialised:
                self.shift.data.copy_(-inputs.mean(0))
                self.is_initialised = True
            return super().forward(inputs)

    train(ActNorm())


@correct("state-never-written")
def queue_is_filled_after_the_third_update():
    class Queued(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("queue", torch.empty(4, 4))
            self.register_buffer("device_marker", torch.empty(0))
            self.calls = 0

        def forward(self, inputs):
            self.calls += 1
            filled = self.queue[: max(self.calls - 3, 0)]
            return super().forward(inputs.to(self.device_marker.device)) + filled.sum(0)

        def enqueue(self):
            if self.calls >= 3:
                self.queue[self.calls - 3] = torch.randn(4)

    model = Queued()
    train(model, 5, model.enqueue)


@correct("state-never-written")
def unused_head_stays_empty():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)

        def forward(self, inputs):
            return self.used(inputs)

    model = materialised(TwoHeads)
    model.used.reset_parameters()
    train(model)


@correct("state-never-written")
def unused_branch_with_statistics_stays_empty():
    class Branched(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = nn.Linear(4, 4), nn.Sequential(Scaled(), nn.BatchNorm1d(4))

        def forward(self, inputs):
            return self.used(inputs)

    model = materialised(Branched)
    model.used.reset_parameters()
    train(model)


@correct("state-never-written")
def constructor_fills_what_it_allocates():
    class Careful(nn.Module):
        def __init__(self):
            super().__init__()
            values = torch.ones(4)
            scratch = torch.empty(4)
            self.first = nn.Parameter(values)
            self.second = nn.Parameter(torch.empty(4).normal_())
            self.third = nn.Parameter(torch.Tensor([1.0, 2.0, 3.0, 4.0]))
            scratch.data.fill_(0.5)
            self.fourth = nn.Parameter(scratch)
            self.fifth = nn.Parameter(torch.Tensor(4))
            self.fifth.data.zero_()

        def forward(self, inputs):
            return inputs * self.first + self.second * self.third + self.fourth * self.fifth

    train(Careful())


@correct("state-never-written")
def compiled_model_has_a_cache_for_later():
    class Cached(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("cache", torch.empty(4))

        def forward(self, inputs):
            return super().forward(inputs) * self.weight.data.mean()

    model = Cached()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    train(compiled, 4)
    model.cache.zero_()
    compiled(torch.randn(8, 4))


main()
