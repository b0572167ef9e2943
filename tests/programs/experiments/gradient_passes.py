"""Backward passes that recompute or read changed tensors, and correct ones of many kinds."""

import numpy as np
import torch
import torch.nn.functional as F
from gradient_training import WIDTH, Lambda, around, batches, train
from harness import correct, faulty, main
from torch import nn
from torch.utils.checkpoint import checkpoint

RANKS = 1


def block():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3), nn.Tanh())


def checkpointed(layer, **options):
    wrapper = Lambda(lambda x: checkpoint(layer, x, **options))  # culprit
    wrapper.layer = layer
    return wrapper


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(3)

    def forward(self, x):
        return x * (1 + torch.randn(x.shape, generator=self.generator))  # culprit


@faulty("wrong-gradient", says="draws other random numbers at `randn` in 1.layer")
def checkpoint_draws_from_its_own_generator():
    train(around(checkpointed(Noise(), use_reentrant=False)))


class Warmup(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return (x * self.calls / 10).tanh()  # culprit


@faulty("wrong-gradient", says="gives a result at `mul`")
def checkpoint_counts_its_calls():
    train(around(checkpointed(Warmup(), use_reentrant=True)))


class EveryOtherCall(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls % 2 == 0:
            return self.always(x)
        return self.always(x) + self.sometimes(x)  # culprit


@faulty("wrong-gradient", says="leaves out `addmm` in 1.layer.sometimes")
def checkpoint_takes_another_branch():
    train(around(checkpointed(EveryOtherCall(), use_reentrant=True)))


class Bank(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.register_buffer("bank", torch.randn(WIDTH, WIDTH) / 3)
        self.update = update

    def forward(self, x):
        scores = x @ (self.bank.clone() if self.update == "clone" else self.bank)
        new = 0.5 * self.bank + 0.2 * torch.randn(WIDTH, WIDTH)
        if self.update == "assign":
            self.bank.data = new  # culprit
        else:
            self.bank.data.copy_(new)  # culprit
        return scores


@faulty("wrong-gradient", says="`mm` in 1 saves a tensor")
def bank_overwritten_before_backward():
    train(around(Bank("copy")))


@faulty("wrong-gradient")
def bank_given_other_data_before_backward():
    train(around(Bank("assign")))


@faulty("wrong-gradient", says="through NumPy")
def next_batch_read_into_the_same_array():
    model, array = around(nn.Tanh()), np.zeros((16, WIDTH), np.float32)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    rows = torch.from_numpy(array)
    for x, y in batches():
        array[:] = x.numpy()
        optimizer.zero_grad()
        loss = F.mse_loss(model(rows), y)  # culprit
        array[:] = x.numpy()[::-1]
        loss.backward()
        optimizer.step()


@faulty("wrong-gradient", severity="info")
def result_edited_through_data():
    def gate(x):
        opened = x.sigmoid()
        opened.data.mul_(1.7)  # culprit
        return x * opened

    train(around(gate))


class Tanh(torch.autograd.Function):
    """Its own gradient is right in each of its styles."""

    @staticmethod
    def forward(ctx, x, style):
        y = x.clone().tanh_() if style != "overwrites x" else x.tanh_().clone()  # culprit
        ctx.style, ctx.slope = style, 1 - y * y
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        if ctx.style == "overwrites grad":
            return grad.mul_(ctx.slope), None  # culprit
        if ctx.style == "saves its output":
            return grad * (1 - ctx.saved_tensors[0] ** 2), None
        return grad * ctx.slope, None  # culprit


@faulty("wrong-gradient", says="overwrites the gradient")
def function_overwrites_a_shared_gradient():
    train(around(lambda x: 3 * x + Tanh.apply(2 * x, "overwrites grad")))


@faulty("wrong-gradient", says="overwrites an argument")
def function_overwrites_its_argument():
    train(around(lambda x: Tanh.apply(doubled := 2 * x, "overwrites x") + doubled))


def train_on_slopes(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in batches():
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        optimizer.zero_grad()
        (F.mse_loss(slope[:, :3], y) + model[2].bias.square().sum()).backward()
        optimizer.step()


@faulty("wrong-gradient", says="differentiated twice")
def second_derivative_through_a_saved_slope():
    train_on_slopes(around(lambda x: Tanh.apply(x, "saves its slope")))


@correct("wrong-gradient")
def second_derivative_through_a_saved_output():
    train_on_slopes(around(lambda x: Tanh.apply(x, "saves its output")))


@correct("wrong-gradient")
def checkpoint_logs_a_statistic_behind_a_hook():
    total = torch.zeros(WIDTH)

    def logged(x):
        total.add_(x.detach().abs().mean(0))
        return Tanh.apply(x, "overwrites grad")

    def halve_gradient(x):
        x.register_hook(lambda grad: grad / 2)
        return x

    train(around(lambda x: halve_gradient(checkpoint(logged, x, use_reentrant=True))))


@faulty("weights-hidden-from-autograd", says="first.layer.0")
def reentrant_checkpoint_of_the_first_layers():
    model = nn.Sequential()
    model.first = checkpointed(block(), use_reentrant=True)
    model.second = checkpointed(block(), use_reentrant=True)
    model.head = nn.Linear(WIDTH, 3)
    train(model)


@faulty("weights-hidden-from-autograd", says="reentrant checkpoint")
def adapter_behind_a_frozen_layer():
    model = around(checkpointed(block(), use_reentrant=True))
    model[0].requires_grad_(False)
    train(model, autocast=True)


@faulty("weights-hidden-from-autograd", says="does not have them as arguments")
def function_takes_its_weight_from_a_closure():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * layer.scale

        @staticmethod
        def backward(ctx, grad):
            return grad * layer.scale

    layer = Lambda(lambda x: Scale.apply(x.tanh()))  # culprit
    layer.scale = nn.Parameter(torch.full((WIDTH,), 0.7))
    train(around(layer))


class PartlyStopped(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm = block(), nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        with torch.no_grad():
            scale = x.abs().mean(-1, keepdim=True)
        return self.norm(self.inner(x)) * scale + x.detach() * x.data.T.T + x


@correct("wrong-gradient", "weights-hidden-from-autograd")
def both_checkpoints_with_dropout_and_stops():
    layers = [checkpointed(PartlyStopped(), use_reentrant=kind) for kind in (True, False)]
    train(around(nn.Sequential(*layers)))


@correct("wrong-gradient", "weights-hidden-from-autograd")
def checkpoints_under_autocast():
    layer = block()
    layers = [checkpointed(layer, use_reentrant=kind) for kind in (True, False)]
    train(around(nn.Sequential(layer, *layers)), autocast=True)


@correct("wrong-gradient", "weights-hidden-from-autograd")
def frozen_first_layers_in_a_checkpoint():
    frozen = checkpointed(block().requires_grad_(False), use_reentrant=True)
    train(nn.Sequential(frozen, nn.Linear(WIDTH, 3)))


@correct("wrong-gradient")
def writes_that_are_a_choice():
    def rounded_unseen(x):
        doubled = 2 * x
        doubled.data.round_()
        return doubled + (x.round() - x).detach() + F.cosine_similarity(x, x + 1)[:, None]

    def signed(x):
        halved = x / 2
        halved.data = halved.sign() * halved**2
        return halved

    train(nn.Sequential(nn.Linear(WIDTH, WIDTH), Lambda(signed), around(rounded_unseen)))


@correct("wrong-gradient")
def bank_cloned_and_gradients_hooked():
    def clipped(x):
        x.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
        return x.tanh()

    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Lambda(clipped), around(Bank("clone")))
    model[2][0].weight.register_hook(lambda grad: grad * 0.1)
    train(model)


@correct("wrong-gradient")
def recurrent_attentive_and_complex_layers():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, dropout=0.2)
            self.block = nn.TransformerEncoderLayer(WIDTH, 2, 16, 0.0, batch_first=True)
            self.spectrum = nn.Parameter(torch.randn(WIDTH // 2 + 1, dtype=torch.cfloat))
            self.places = nn.Embedding(5, WIDTH, sparse=True, padding_idx=0)
            self.head = nn.Linear(WIDTH, 3)

        def forward(self, x):
            hidden = self.block(self.lstm(x)[0] + self.places(torch.arange(5)))
            hidden = torch.fft.irfft(torch.fft.rfft(hidden) * self.spectrum.conj())
            out = hidden.new_zeros(hidden.shape)
            for place in range(5):
                out[:, place] += hidden[:, place].relu()
            return self.head(out.relu_())

    train(Model(), shape=(4, 5, WIDTH))


@correct("wrong-gradient")
def accumulated_and_scaled_inside_one_autocast():
    model, scaler = around(block()), torch.amp.GradScaler("cpu", init_scale=64.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in batches():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            first, second = F.mse_loss(model(x[:8]), y[:8]), F.mse_loss(model(x[8:]), y[8:])
        scaler.scale(first / 2).backward()
        scaler.scale(second / 2).backward()
        scaler.step(optimizer)
        scaler.update()


@correct("wrong-gradient")
def gradient_penalty_by_autograd_grad():
    model = around(nn.Softplus())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in batches():
        prediction = model(x.requires_grad_())
        (slope,) = torch.autograd.grad(prediction.sum(), x, create_graph=True)
        loss = F.mse_loss(prediction, y) + slope.square().mean()
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()


@correct("wrong-gradient")
def generator_and_critic():
    generator, critic = (
        around(nn.Tanh()),
        nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)),
    )
    optimizers = [torch.optim.Adam(each.parameters(), lr=0.02) for each in (critic, generator)]
    for noise, real in batches():
        fake = generator(noise)
        optimizers[0].zero_grad()
        (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean().backward()
        optimizers[0].step()
        optimizers[1].zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        optimizers[1].step()


@correct("wrong-gradient")
def optimizer_steps_inside_backward():
    model = around(nn.Tanh())
    optimizers = {each: torch.optim.SGD([each], lr=0.05) for each in model.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    for x, y in batches():
        F.mse_loss(model(x), y).backward()


@correct("wrong-gradient", skipped="torch.func")
def gradients_by_torch_func():
    model = nn.Linear(WIDTH, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def loss_of(weights, x, y):
        return F.mse_loss(F.linear(x, weights["weight"], weights["bias"]), y)

    for x, y in batches():
        weights = {name: each.detach() for name, each in model.named_parameters()}
        gradients = torch.func.grad(loss_of)(weights, x, y)
        for name, parameter in model.named_parameters():
            parameter.grad = gradients[name]
        optimizer.step()


main()
