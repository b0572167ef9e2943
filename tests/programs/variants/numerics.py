"""Programs for the rules on NaN, Inf and blow-ups, in one process."""

import torch
from harness import correct, faulty, main
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

RANKS = 1


def mlp(inputs=4, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def batches(count):
    return [(torch.randn(8, 4), torch.randn(8, 1)) for _ in range(count)]


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@faulty("non-finite", step=2)
def a_micro_batch_has_only_padding():
    model = mlp(4, 3)
    optimizer = torch.optim.AdamW(model.parameters())
    for index, (x, _) in enumerate(batches(8)):
        labels = torch.full((8,), -100 if index == 4 else 1)
        logits = model(x)
        loss = cross_entropy(logits, labels)  # culprit
        (loss / 2).backward()  # culprit
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()


@faulty("non-finite", step=2)
def a_feature_is_missing():
    model, data = mlp(), batches(4)
    data[2][0][3, 1] = torch.nan
    optimizer = torch.optim.AdamW(model.parameters())
    for x, y in data:
        descend(optimizer, mse_loss(model(x), y))  # culprit


@faulty("non-finite", step=0)
def where_hides_a_logarithm_of_zero():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    for x, y in batches(3):
        optimizer.zero_grad()
        output = model(x).square() * (y > 0)
        torch.where(y > 0, output.log(), 0).mean().backward()  # culprit
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@faulty("non-finite", step=0)
def adams_epsilon_underflows_in_float16():
    model = nn.Embedding(9, 4).half()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randint(4, (8,))).float().square().mean().backward()
        optimizer.step()  # culprit


@faulty("non-finite", step=0)
def hand_written_update_of_a_nan_gradient():
    model = mlp()
    for x, _ in batches(3):
        model.zero_grad()
        output = model(x)
        (output - output.detach()).square().sum().sqrt().backward()  # culprit
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad


@faulty("non-finite", step=1)
def activations_overflow_under_a_scaler():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu")
    for step, (x, y) in enumerate(batches(5)):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = mse_loss(model(x * (1e6 if step else 1)), y)  # culprit
        scaler.scale(loss / 64).backward()
        scaler.step(optimizer)
        scaler.update()


@correct("non-finite")
def guards_keep_nan_from_the_weights():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    for step, (x, y) in enumerate(batches(6)):
        optimizer.zero_grad()
        y[0] = torch.nan
        output = model(x)
        loss = mse_loss(output[1:], y[1:]) if step != 1 else mse_loss(output, y)
        if not loss.isfinite():
            continue
        (loss + ((output - output).abs().sqrt().sum() if step == 3 else 0)).backward()
        for parameter in model.parameters():
            parameter.grad.nan_to_num_(0, 0, 0)
        optimizer.step()


@correct()
def skips_the_update_when_the_norm_is_not_finite():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    for step, (x, y) in enumerate(batches(6)):
        optimizer.zero_grad()
        mse_loss(model(x), y * (torch.inf if step == 2 else 1)).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()


@correct("non-finite")
def transitions_hold_minus_infinity():
    model = mlp(4, 3)
    model[2].bias.data[0] = -torch.inf
    optimizer = torch.optim.Adam(model.parameters())
    for x, _ in batches(4):
        descend(optimizer, cross_entropy(model(x), torch.randint(1, 3, (8,))))


@faulty("loss-spike", step=7, severity="info")
def one_batch_is_in_other_units():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for step, (x, y) in enumerate(batches(10)):
        optimizer.zero_grad()
        mse_loss(model(x), y * (10 if step == 7 else 1)).backward()  # culprit
        optimizer.step()


@faulty("exploding-gradients", step=7, severity="info")
def divides_by_a_tiny_deviation():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for step, (x, y) in enumerate(batches(10)):
        optimizer.zero_grad()
        mse_loss(model(x), y / (1e-4 if step == 7 else 1)).backward()
        optimizer.step()  # culprit


@correct("loss-spike", "exploding-gradients", "vanishing-gradients")
def loss_scale_grows_and_an_output_starts_at_zero():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", 1, growth_factor=16, growth_interval=3)
    nn.init.zeros_(model[2].weight)
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches(12):
        optimizer.zero_grad()
        scaler.scale(mse_loss(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()


@faulty("vanishing-gradients", step=0, severity="info")
def deep_stack_of_sigmoids():
    model = nn.Sequential(*(part for _ in range(14) for part in (nn.Linear(4, 4), nn.Sigmoid())))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, _ in batches(6):
        optimizer.zero_grad()
        mse_loss(model(x), x).backward()  # culprit
        optimizer.step()


@faulty("dead-units", step=0, severity="info", level="module")
def biases_start_far_below_zero():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    nn.init.constant_(model[0].bias, -10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches(4):
        descend(optimizer, mse_loss(model(x), y))  # culprit


@correct("dead-units", level="module")
def layer_starts_at_zero_and_learns():
    model = mlp()
    for parameter in model[2].parameters():
        nn.init.zeros_(parameter)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches(4):
        descend(optimizer, mse_loss(model(x), y))


main()
