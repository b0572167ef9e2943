"""Faults in updates, in one process."""

import copy

import torch
from harness import faulty, main
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

RANKS = 1


def mlp(inputs=4, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def batches(count):
    return [(torch.randn(8, 4), torch.randn(8, 1)) for _ in range(count)]


@faulty("gradients-not-cleared", step=1)
def clears_the_wrong_optimizer():
    body, head = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizers = [torch.optim.Adam(part.parameters()) for part in (body, head)]
    for _ in range(3):
        optimizers[0].zero_grad()
        head(body(torch.randn(8, 4))).square().mean().backward()  # culprit
        for optimizer in optimizers:
            optimizer.step()


@faulty("gradients-not-cleared", step=1)
def closure_does_not_clear():
    model, ((x, y),) = mlp(), batches(1)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=1)

    def closure():
        loss = mse_loss(model(x), y)
        loss.backward()  # culprit
        return loss

    for _ in range(4):
        optimizer.step(closure)


@faulty("gradients-not-cleared", step=1)
def hand_written_sgd_does_not_clear():
    model = mlp()
    for x, y in batches(4):
        mse_loss(model(x), y).backward()  # culprit
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.05 * parameter.grad


@faulty("gradients-not-cleared", step=1, severity="info")
def critic_keeps_the_generators_spill():
    generator, critic = mlp(4, 4), mlp()
    for_generator, for_critic = (torch.optim.Adam(m.parameters()) for m in (generator, critic))
    for real, _ in batches(4):
        fake = generator(torch.randn(8, 4))
        (critic(fake.detach()).mean() - critic(real).square().mean()).backward()  # culprit
        for_critic.step()
        for_critic.zero_grad()
        (-critic(fake).mean()).backward()
        for_generator.step()
        for_generator.zero_grad()


@faulty("gradients-discarded", step=0)
def accumulation_clears_each_slice():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    data = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.randn(64, 1))
    for inputs, targets in torch.utils.data.DataLoader(data, batch_size=16):
        for x, y in zip(inputs.chunk(4), targets.chunk(4), strict=True):
            optimizer.zero_grad()  # culprit
            (mse_loss(model(x), y) / 4).backward()
        optimizer.step()


@faulty("gradients-discarded", step=0)
def accumulation_clears_the_model_each_time():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    for index, (x, y) in enumerate(batches(9)):
        model.zero_grad(set_to_none=False)
        (mse_loss(model(x), y) / 3).backward()  # culprit
        if index % 3 == 2:
            optimizer.step()


@faulty("gradients-discarded", step=0)
def clears_in_place_before_the_update():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    for x, y in batches(4):
        mse_loss(model(x), y).backward()
        optimizer.zero_grad(set_to_none=False)  # culprit
        optimizer.step()


@faulty("gradients-discarded", step=0)
def steps_before_backward():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches(4):
        optimizer.zero_grad()
        loss = mse_loss(model(x), y)
        optimizer.step()  # culprit
        loss.backward()


@faulty("clip-before-backward", step=0)
def clips_after_the_update():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches(4):
        mse_loss(model(x), y).backward()
        optimizer.step()
        nn.utils.clip_grad_value_(model.parameters(), 0.01)  # culprit
        optimizer.zero_grad()


@faulty("clip-before-backward", step=0)
def clips_before_the_last_micro_batch():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for index, (x, y) in enumerate(batches(8)):
        loss = mse_loss(model(x), y) / 2
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # culprit
        loss.backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()


@faulty("clip-before-backward", step=1)
def clips_an_exhausted_generator():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    parameters = model.parameters()
    for x, y in batches(4):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(parameters, 0.01)  # culprit
        optimizer.step()


@faulty("gradient-applied-twice", step=0)
def trunk_in_both_optimizers():
    trunk, actor, critic = nn.Linear(4, 4), nn.Linear(4, 2), nn.Linear(4, 1)
    optimizers = [
        torch.optim.Adam([*trunk.parameters(), *head.parameters()]) for head in (actor, critic)
    ]
    for x, y in batches(3):
        features = trunk(x).tanh()
        (actor(features).square().mean() + mse_loss(critic(features), y)).backward()
        for optimizer in optimizers:
            optimizer.step()  # culprit
        for optimizer in optimizers:
            optimizer.zero_grad()


@faulty("gradient-applied-twice", step=0)
def steps_after_the_scaler_has():
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches(3):
        optimizer.zero_grad()
        scaler.scale(mse_loss(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.step()  # culprit


@faulty("parameter-not-optimized", step=0)
def head_replaced_after_the_optimizer():
    model = mlp(4, 10)
    optimizer = torch.optim.Adam(model.parameters())  # culprit
    model[2] = nn.Linear(8, 1)
    for x, y in batches(4):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()


@faulty("parameter-not-optimized", step=0)
def optimizer_holds_the_original_of_a_copy():
    original = mlp()
    optimizer = torch.optim.Adam(original.parameters())  # culprit
    model = copy.deepcopy(original)
    for x, y in batches(4):
        model.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()


@faulty("parameter-not-optimized", step=10)
def thawed_layer_is_not_added():
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(p for p in model.parameters() if p.requires_grad)  # culprit
    for step, (x, y) in enumerate(batches(14)):
        if step == 10:
            model[0].requires_grad_(True)
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()


@faulty("parameter-not-optimized", step=0)
def second_optimizer_is_never_stepped():
    encoder, decoder = mlp(4, 2), mlp(2, 4)
    optimizers = [torch.optim.Adam(m.parameters()) for m in (encoder, decoder)]
    for x, _ in batches(4):
        for optimizer in optimizers:
            optimizer.zero_grad()
        mse_loss(decoder(encoder(x)), x).backward()
        optimizers[1].step()  # culprit


@faulty("parameter-without-gradient", step=0)
def reentrant_checkpoint_of_the_first_block():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches(4):
        optimizer.zero_grad()
        hidden = checkpoint(model[0], x, use_reentrant=True)
        mse_loss(model[2](hidden), y).backward()  # culprit
        optimizer.step()


@faulty("parameter-without-gradient", step=0)
def loss_rewrapped_as_a_new_tensor():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches(4):
        optimizer.zero_grad()
        loss = torch.tensor(mse_loss(model(x), y).item(), requires_grad=True)
        loss.backward()  # culprit
        optimizer.step()


@faulty("parameter-without-gradient", step=0)
def quantiser_without_straight_through():
    encoder, codes, decoder = mlp(4, 2), nn.Embedding(6, 2), mlp(2, 4)
    optimizer = torch.optim.Adam(nn.ModuleList([encoder, codes, decoder]).parameters())
    for x, _ in batches(4):
        optimizer.zero_grad()
        nearest = torch.cdist(encoder(x), codes.weight).argmin(1)
        mse_loss(decoder(codes(nearest)), x).backward()  # culprit
        optimizer.step()


class OutOfPlaceSign(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.add(parameter.grad.sign(), alpha=-group["lr"])


@faulty("update-has-no-effect", step=0)
def optimizer_adds_out_of_place():
    model = mlp()
    optimizer = OutOfPlaceSign(model.parameters(), lr=1e-4)
    for x, y in batches(5):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()  # culprit


main()
