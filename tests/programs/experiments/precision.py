"""Low precision that loses information, and low precision that only rounds."""

import math

import torch
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn
from torch.utils.data import DataLoader

RANKS = 1
UNIX_TIME = 1_700_000_000


def bfloat16():
    return torch.autocast("cpu", torch.bfloat16)


def mlp(inputs=8, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 16), nn.GELU(), nn.Linear(16, outputs))


def train(model, loss_of):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(5):
        optimizer.zero_grad()
        loss_of(torch.randn(32, 8)).backward()
        optimizer.step()


def error(prediction, x):
    return F.mse_loss(prediction.float(), x[:, :2].mean(1, keepdim=True).expand_as(prediction))


def encoded(angles):
    return torch.cat([angles.sin(), angles.cos()], -1)


FREQUENCIES = 100.0 ** -(torch.arange(4) / 4)


@faulty("precision-loses-information", says="values that the model is given are off")
def time_steps_cast_before_their_encoding():
    model = mlp().bfloat16()

    def loss_of(x):
        steps = torch.randint(1000, (32, 1)).bfloat16()  # culprit
        features = encoded(steps.float() * FREQUENCIES)
        return error(model((x + features).bfloat16()), x)

    train(model, loss_of)


@faulty("precision-loses-information", says="of the positions from 0 to 1023")
def positions_made_in_the_models_dtype():
    model = mlp().bfloat16()

    def loss_of(x):
        positions = torch.arange(1024, dtype=torch.bfloat16)  # culprit
        return error(model(x.bfloat16()) * (positions / 1024), x)

    train(model, loss_of)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("positions", torch.arange(1024.0))

    def forward(self, x):
        return x * torch.sin(self.positions.float())  # culprit


@faulty("precision-loses-information", says="before the step")
def buffer_rounded_with_the_model():
    model = nn.Sequential(mlp(), Positions()).bfloat16()
    train(model, lambda x: error(model(x.bfloat16()), x))


@faulty("precision-loses-information", says="at index 7 of axis 1")
def one_feature_has_a_large_offset():
    model = nn.Sequential(
        nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 1, bias=False)
    )

    def loss_of(x):
        readings = torch.cat([x[:, :7], 1013 + x[:, 7:]], 1)
        with bfloat16():
            return error(model(readings), x)  # culprit

    train(model, loss_of)


@faulty("precision-loses-information", says="lost to float32")
def timestamps_cast_before_their_difference():
    model = mlp(7)

    def loss_of(x):
        times = UNIX_TIME + torch.randint(1, 60, (32, 8)).cumsum(1)
        seconds = times.float()  # culprit
        return error(model(seconds.diff() / 60), x)

    train(model, loss_of)


@faulty("precision-loses-information", says="rounded to float32 before the step")
def dataset_holds_timestamps_in_float32():
    model = mlp(7)
    times = (UNIX_TIME + torch.randint(1, 60, (160, 8)).cumsum(1)).float()
    batches = iter(DataLoader(times, batch_size=32))
    train(model, lambda x: error(model(next(batches).diff() / 60), x))  # culprit


@faulty("precision-loses-information", says="comparisons")
def ids_compared_as_floats():
    model = mlp(outputs=4)

    def loss_of(x):
        ids = torch.randint(5000, 5200, (32,))
        with bfloat16():
            features = model(x)
        ids = ids.to(features.dtype)  # culprit
        return (torch.cdist(features.float(), features.float()) * (ids[:, None] == ids)).mean()

    train(model, loss_of)


@faulty("precision-loses-information", says="the gradient of the weights")
def integration_stalls():
    model = mlp(outputs=8).bfloat16()

    def loss_of(x):
        start = (x + 4).bfloat16()
        state, velocity = start, model(x.bfloat16())
        for _ in range(100):
            state = state + 0.01 * velocity  # culprit
        return F.mse_loss(state.float() - start.float(), x / 4)

    train(model, loss_of)


@faulty("precision-loses-information", says="the gradient of the weights")
def variance_by_a_difference_of_squares():
    model = mlp(outputs=8).bfloat16()

    def loss_of(x):
        hidden = model(x.bfloat16()) + 4
        variance = hidden.square().mean(0) - hidden.mean(0).square()  # culprit
        return error((hidden - hidden.mean(0)) * (variance.abs() + 1e-3).rsqrt(), x)

    train(model, loss_of)


@faulty("precision-loses-information", says="the gradient of the weights")
def probability_saturates():
    model = mlp().bfloat16()

    def loss_of(x):
        probability = torch.sigmoid(model(x.bfloat16()) + 8)  # culprit
        return -torch.log(1 - probability + 1e-6).float().mean()

    train(model, loss_of)


@faulty("precision-loses-information", says="lost to float16")
def square_overflows_in_a_norm():
    model = mlp(outputs=8).half()

    def loss_of(x):
        hidden = 500 * model(x.half())
        squares = hidden * hidden  # culprit
        return error(hidden * squares.mean(1, keepdim=True).rsqrt(), x)

    train(model, loss_of)


@faulty("precision-loses-information", says="lost to bfloat16 in the module 2")
def head_predicts_in_raw_units():
    model = mlp()
    nn.init.constant_(model[2].bias, 1012)

    def loss_of(x):
        with bfloat16():
            pressure = model(x)  # culprit
        return F.mse_loss(pressure.float(), 1012 + x[:, :1] / 4)

    train(model, loss_of)


@faulty("precision-loses-information", says="lost to int64")
def rewards_written_into_an_integer_tensor():
    model = mlp()

    def loss_of(x):
        rewards = torch.zeros_like(x[:, 0].argsort())
        rewards[:] = torch.sigmoid(x[:, 0])  # culprit
        return F.mse_loss(model(x)[:, 0], rewards.float())

    train(model, loss_of)


@faulty("precision-loses-information", says="the value 0.9 becomes 0")
def smoothed_label_takes_an_integer_dtype():
    model = mlp()

    def loss_of(x):
        real = torch.full_like(x.argmax(1), 0.9)  # culprit
        return F.binary_cross_entropy_with_logits(model(x)[:, 0], real.float())

    train(model, loss_of)


class RotaryBlock(nn.Module):
    """All in the model's dtype, which holds 128 positions exactly."""

    def __init__(self, mask_value):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(9, 16), nn.Linear(16, 48), nn.Linear(16, 9)
        self.norm = nn.LayerNorm(16, elementwise_affine=False)
        self.register_buffer("frequencies", 10000.0 ** -(torch.arange(8) / 8))
        self.mask_value = mask_value

    def forward(self, tokens):
        x = self.embed(tokens)
        angles = torch.outer(torch.arange(128, dtype=x.dtype), self.frequencies).repeat(1, 2)
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        q, k = (t * angles.cos() + t.roll(8, -1) * angles.sin() for t in (q, k))
        mask = torch.full((128, 128), self.mask_value, dtype=x.dtype).triu(1)
        return self.head(x + (q @ k.mT / math.sqrt(15) + mask).softmax(-1) @ v)


def train_language_model(model):
    def loss_of(_):
        tokens = torch.randint(9, (2, 129))
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    train(model, loss_of)


@correct("precision-loses-information")
def transformer_in_bfloat16_with_a_large_mask():
    train_language_model(RotaryBlock(-1e9).bfloat16())


@correct("precision-loses-information")
def transformer_in_float16_with_an_infinite_mask():
    train_language_model(RotaryBlock(-math.inf).half())


@correct("precision-loses-information")
def convolutions_on_smooth_images():
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )

    def loss_of(x):
        images = F.interpolate(x.view(32, 1, 2, 4), (16, 16), mode="bilinear").sigmoid() * 255
        with bfloat16():
            return error(model(images.to(torch.uint8).float() / 255), x)

    train(model, loss_of)


@correct("precision-loses-information")
def recurrent_cell_with_saturated_gates():
    cell = nn.GRUCell(8, 8).bfloat16()

    def loss_of(x):
        state = None
        for step in range(20):
            state = cell((20 * x.roll(step, 1)).bfloat16(), state)
        return error(state, x)

    train(cell, loss_of)


@correct("precision-loses-information")
def offsets_and_angles_handled_before_the_cast():
    model = mlp()

    def loss_of(x):
        times = UNIX_TIME + torch.randint(1, 60, (32, 8)).cumsum(1)
        elapsed = (times - times[:, :1]).float() / 100
        features = encoded(torch.randint(1000, (32, 1)) * FREQUENCIES)
        counts = torch.randint(100_000, (32, 8)).bfloat16().log1p() / 10
        with bfloat16():
            return error(model(x + elapsed + features + counts), x)

    train(model, loss_of)


@correct("precision-loses-information")
def quantised_on_purpose():
    model = mlp(outputs=8).bfloat16()

    def loss_of(x):
        binned = (x.sigmoid() * 4).long().bfloat16()
        hidden = model(binned + x.to(torch.float8_e4m3fn).bfloat16())
        return error(hidden + ((hidden * 64).round() / 64 - hidden).detach(), x)

    train(model, loss_of)


@correct("precision-loses-information")
def small_branches_on_a_residual_stream():
    model = nn.ModuleList([nn.Linear(8, 8), mlp(outputs=8), mlp(outputs=8)])

    def loss_of(x):
        with bfloat16():
            hidden = model[0](x)
            hidden = hidden * (1 + 1e-3 * model[1](hidden)) + 1e-5 * model[2](hidden)
        return error(hidden, x)

    train(model, loss_of)


@correct("precision-loses-information")
def ratio_of_two_equal_policies():
    """The difference of the log-probabilities is rounding alone, and hardly moves the gradient."""
    model = mlp(outputs=4)

    def loss_of(x):
        actions = torch.randint(4, (32, 1))
        with torch.no_grad(), bfloat16():
            old = model(x).float().log_softmax(1).gather(1, actions)
        with bfloat16():
            new = model(x).log_softmax(1).gather(1, actions)
        return -((new - old).exp() * x[:, :1]).mean()

    train(model, loss_of)


@correct("precision-loses-information")
def float32_with_sentinels_and_double_data():
    model = mlp()

    def loss_of(x):
        distances = x.double().abs().masked_fill(x > 1, 1e9).float()
        return error(model((-distances).softmax(1)), x)

    train(model, loss_of)


main()
