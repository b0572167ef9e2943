"""Programs for the rules on autocast, loss scaling and 16-bit weights, in one process."""

import torch
from harness import correct, faulty, main
from torch import nn
from torch.nn.functional import mse_loss

RANKS = 1


def mlp(inputs=4, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def batches(count):
    return [(torch.randn(8, 4), torch.randn(8, 1)) for _ in range(count)]


def start(**scaling):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    return model, optimizer, torch.amp.GradScaler("cpu", **scaling)


def half_loss(model, x, y):
    with torch.autocast("cpu", torch.float16):
        return mse_loss(model(x), y)


@faulty("gradients-still-scaled", step=0)
def clips_by_value_and_then_unscales():
    model, optimizer, scaler = start(init_scale=128)
    for index, (x, y) in enumerate(batches(6)):
        scaler.scale(half_loss(model, x, y) / 2).backward()
        if index % 2:
            nn.utils.clip_grad_value_(model.parameters(), 0.5)  # culprit
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


@faulty("gradients-still-scaled", step=0)
def clips_and_steps_past_the_scaler():
    model, optimizer, scaler = start(init_scale=1024)
    for x, y in batches(3):
        optimizer.zero_grad()
        scaler.scale(half_loss(model, x, y)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()  # culprit


@faulty("gradients-still-scaled", step=0)
def second_optimizer_steps_past_the_scaler():
    model, _, scaler = start(init_scale=1024)
    first, second = (torch.optim.Adam(model[index].parameters()) for index in (0, 2))
    for x, y in batches(3):
        model.zero_grad()
        scaler.scale(half_loss(model, x, y)).backward()
        scaler.step(first)
        second.step()  # culprit
        scaler.update()


@faulty("gradients-still-scaled", step=0)
def unscales_one_optimizer_and_clips_both():
    model, _, scaler = start(init_scale=1024)
    first, second = (torch.optim.Adam(model[index].parameters()) for index in (0, 2))
    for x, y in batches(3):
        model.zero_grad()
        scaler.scale(half_loss(model, x, y)).backward()
        scaler.unscale_(first)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # culprit
        scaler.step(first)
        scaler.step(second)
        scaler.update()


@faulty("gradients-still-scaled", step=0)
def clips_by_hand_before_unscaling():
    model, optimizer, scaler = start(init_scale=1024)
    for x, y in batches(3):
        optimizer.zero_grad()
        scaler.scale(half_loss(model, x, y)).backward()
        norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
        for parameter in model.parameters():
            parameter.grad.mul_((1 / norm).clamp(max=1))
        scaler.step(optimizer)  # culprit
        scaler.update()


@faulty("gradients-unscaled-twice", step=0)
def loss_is_not_scaled_but_the_scaler_steps():
    model, optimizer, scaler = start(init_scale=1024)
    for x, y in batches(3):
        optimizer.zero_grad()
        loss = half_loss(model, x, y)
        scaler.scale(loss)
        loss.backward()  # culprit
        scaler.step(optimizer)
        scaler.update()


@faulty("gradients-unscaled-twice", step=0)
def unscales_by_hand_and_the_scaler_does_again():
    model, optimizer, scaler = start(init_scale=1024)
    for x, y in batches(3):
        optimizer.zero_grad()
        scaler.scale(half_loss(model, x, y)).backward()
        for parameter in model.parameters():
            parameter.grad /= scaler.get_scale()
        scaler.step(optimizer)  # culprit
        scaler.update()


@correct("gradients-still-scaled", "gradients-unscaled-twice")
def two_optimizers_unscale_and_clip_in_turn():
    model, _, scaler = start(init_scale=1024)
    optimizers = {i: torch.optim.Adam(model[i].parameters(), fused=bool(i)) for i in (0, 2)}
    for x, y in batches(3):
        model.zero_grad()
        scaler.scale(half_loss(model, x, y)).backward()
        for index, optimizer in optimizers.items():
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model[index].parameters(), 0.01)
            scaler.step(optimizer)
        scaler.update()


@correct("gradients-still-scaled", "gradients-unscaled-twice")
def limit_is_multiplied_by_the_scale():
    model, optimizer, scaler = start(init_scale=1024)
    for x, y in batches(3):
        optimizer.zero_grad()
        scaler.scale(half_loss(model, x, y)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.05 * scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()


@correct("gradients-still-scaled", "gradients-unscaled-twice")
def unscales_by_hand_and_clips():
    model, optimizer, scaler = start(init_scale=1024)
    for x, y in batches(3):
        optimizer.zero_grad()
        scaler.scale(half_loss(model, x, y)).backward()
        for parameter in model.parameters():
            parameter.grad /= scaler.get_scale()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


@correct("non-finite", "loss-scale-collapsed", "update-has-no-effect", "gradients-discarded")
def fused_adam_skips_overflows_by_itself():
    model, _, scaler = start(init_scale=2.0**21)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for index, (x, y) in enumerate(batches(20)):
        scaler.scale(half_loss(model, x, y) / 2).backward()
        if index % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


@correct("gradients-still-scaled", "gradients-unscaled-twice")
def gradient_penalty_under_a_scaler():
    model, optimizer, scaler = start(init_scale=256)
    for x, y in batches(3):
        optimizer.zero_grad()
        loss = half_loss(model, x, y)
        scaled = torch.autograd.grad(scaler.scale(loss), model.parameters(), create_graph=True)
        penalty = sum((each / scaler.get_scale()).square().sum() for each in scaled)
        (scaler.scale(loss + penalty) / 2).backward()
        scaler.step(optimizer)
        scaler.update()


@faulty("scaler-recreated", step=1)
def scaler_made_in_each_step():
    model, optimizer, _ = start()
    for x, y in batches(5):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)  # culprit
        optimizer.zero_grad()
        scaler.scale(half_loss(model, x, y)).backward()
        scaler.step(optimizer)
        scaler.update()


@correct("scaler-recreated")
def new_scaler_continues_at_the_old_scale():
    model, optimizer, scaler = start(init_scale=8, growth_interval=1)
    for index, (x, y) in enumerate(batches(6)):
        if index == 2:
            scaler = torch.amp.GradScaler("cpu", init_scale=scaler.get_scale(), growth_interval=1)
        if index == 4:
            state, scaler = scaler.state_dict(), torch.amp.GradScaler("cpu")
            scaler.load_state_dict(state)
        optimizer.zero_grad()
        scaler.scale(half_loss(model, x, y)).backward()
        scaler.step(optimizer)
        scaler.update()


@faulty("loss-scale-collapsed", step=2, severity="warning")
def gradient_is_never_finite():
    model, optimizer, scaler = start(init_scale=2)
    for x, y in batches(8):
        optimizer.zero_grad()
        output = model(x)
        scaler.scale(mse_loss(output, y) + (output - output).abs().sqrt().sum()).backward()
        scaler.step(optimizer)
        scaler.update()  # culprit


@faulty("autocast-spans-update", step=1)
def autocast_decorates_the_epoch():
    model, optimizer, _ = start()

    @torch.autocast("cpu", torch.bfloat16)
    def epoch():
        for x, y in batches(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = mse_loss(model(x), y)
            loss.backward()
            optimizer.step()

    epoch()  # culprit


@correct("autocast-spans-update")
def region_holds_one_whole_iteration_or_no_cache():
    model, optimizer, _ = start()
    region = torch.autocast("cpu", torch.bfloat16)
    for x, y in batches(2):
        with region:
            optimizer.zero_grad()
            mse_loss(model(x), y).backward()
            optimizer.step()
    for cached in (False, True):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=cached):
            for x, y in batches(3):
                optimizer.zero_grad()
                mse_loss(model(x), y).backward()
                optimizer.step()
                if cached:
                    torch.clear_autocast_cache()


@correct("autocast-spans-update")
def region_spans_the_update_of_another_model():
    (first, for_first, _), (second, for_second, _) = start(), start()
    for x, y in batches(3):
        with torch.autocast("cpu", torch.bfloat16):
            for model, optimizer in ((first, for_first), (second, for_second)):
                optimizer.zero_grad()
                mse_loss(model(x), y).backward()
                optimizer.step()


@faulty("updates-round-away", step=0)
def sgd_on_float16_weights():
    model = mlp().half()  # culprit
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    for x, y in batches(5):
        optimizer.zero_grad()
        mse_loss(model(x.half()), y.half()).backward()
        optimizer.step()


@faulty("updates-round-away", step=0)
def adam_on_bfloat16_weights_without_norms():
    model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1, bias=False))
    model[0].bias = None
    model.to(torch.bfloat16)  # culprit
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-5)
    for x, y in batches(6):
        optimizer.zero_grad()
        mse_loss(model(x.bfloat16()), y.bfloat16()).backward()
        optimizer.step()


@correct("updates-round-away")
def bfloat16_weights_with_large_steps():
    model = mlp().bfloat16()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for x, y in batches(6):
        optimizer.zero_grad()
        mse_loss(model(x.bfloat16()), y.bfloat16()).backward()
        optimizer.step()


class Attention(nn.Module):
    """Softmax cancels whatever is added to all keys."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(16, 16) for _ in range(3))
        nn.init.uniform_(self.key.bias, 0.125, 0.25)

    def forward(self, x):
        return (self.query(x) @ self.key(x).mT / 4).softmax(-1) @ self.value(x)


def imitate(model, parameters, dtype, lr=1.0):
    optimizer = torch.optim.SGD(parameters, lr)
    for x in torch.randn(6, 4, 8, 16).to(dtype):
        optimizer.zero_grad()
        mse_loss(model(x), x).backward()
        optimizer.step()


@correct("updates-round-away")
def key_bias_in_bfloat16():
    model = Attention().bfloat16()
    imitate(model, model.parameters(), torch.bfloat16)


@correct("updates-round-away")
def key_bias_in_float16():
    model = Attention().half()
    imitate(model, model.parameters(), torch.float16)


@correct("updates-round-away")
def key_bias_among_frozen_weights():
    model = Attention().bfloat16()
    biases = [layer.bias.requires_grad_() for layer in model.requires_grad_(False).children()]
    imitate(model, biases, torch.bfloat16)


@correct("updates-round-away")
def bias_before_a_batch_norm_in_bfloat16():
    model = nn.Sequential(nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8)).bfloat16()
    nn.init.uniform_(model[0].bias, 1, 2)
    imitate(model, model.parameters(), torch.bfloat16, lr=0.3)


@faulty("updates-round-away", step=0)
def large_bias_with_a_real_gradient():
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16, elementwise_affine=False))
    nn.init.uniform_(model[0].bias, 16, 18)
    model.to(torch.bfloat16)  # culprit
    imitate(model, model.parameters(), torch.bfloat16, lr=0.1)


class Compensated(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                master = self.state[parameter].setdefault("master", parameter.float())
                parameter.copy_(master.add_(parameter.grad, alpha=-group["lr"]))


@correct()
def optimizer_keeps_masters_in_its_state():
    model = nn.Sequential(nn.LayerNorm(4), mlp()).bfloat16()
    optimizer = Compensated(model.parameters(), {"lr": 1e-3})
    for x, y in batches(6):
        optimizer.zero_grad()
        mse_loss(model(x.bfloat16()), y.bfloat16()).backward()
        optimizer.step()


main()
