"""Optimizers, torch's and others, for the experiments on an update."""

import math

import torch
import torch.nn.functional as F
from torch import nn, optim

from tests.programs.experiments.harness import correct, faulty, main

RANKS = 1


def make_model(width=8):
    layers = [nn.Linear(6, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, 4))


def loss_of(model):
    inputs = torch.randn(16, 6, dtype=next(model.parameters()).dtype)
    return F.mse_loss(model(inputs), inputs[:, :4].sin())


def train(model, optimizer, after_update=lambda: None, **zeroing):
    for _ in range(5):
        optimizer.zero_grad(**zeroing)
        loss_of(model).backward()
        optimizer.step()  # the update
        after_update()


def decay_groups(model):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    vectors = [p for p in model.parameters() if p.dim() == 1]
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]


class ByWeight(optim.Optimizer):
    """Calls `update` for each weight. Its state begins with two moments and a step count."""

    def __init__(self, parameters, lr=1e-2, **settings):
        super().__init__(parameters, {"lr": lr, **settings})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(m=torch.zeros_like(p), v=torch.zeros_like(p), t=0)
                state["t"] += 1
                self.update(p, p.grad, state, group)


class AdamLike(ByWeight):
    def __init__(self, parameters, betas=(0.9, 0.999), eps=1e-8, **settings):
        super().__init__(parameters, betas=betas, eps=eps, **settings)

    def direction(self, g, state, group):
        beta1, beta2 = group["betas"]
        m = state["m"].lerp_(g, 1 - beta1) / (1 - beta1 ** state["t"])
        v = state["v"].lerp_(g * g, 1 - beta2) / (1 - beta2 ** state["t"])
        return m / (v.sqrt() + group["eps"])

    def update(self, p, g, state, group):
        p.mul_(1 - group["lr"] * group.get("weight_decay", 0))
        p.sub_(group["lr"] * self.direction(g, state, group))


def train_with(kind, width=8, **settings):
    model = make_model(width)
    train(model, kind(model.parameters(), **settings))


# Wrong formulas


@faulty("wrong-update", says="step count never rises")
def step_count_never_rises():
    class Stuck(AdamLike):
        def update(self, p, g, state, group):
            state["t"] = 1
            beta1, beta2 = group["betas"]
            state["m"].mul_(beta1).add_(g, alpha=1 - beta1)
            state["v"].mul_(beta2).addcmul_(g, g, value=1 - beta2)
            rate = group["lr"] * math.sqrt(1 - beta2 ** state["t"]) / (1 - beta1 ** state["t"])
            p.addcdiv_(state["m"], state["v"].sqrt() + group["eps"], value=-rate)  # culprit

    train_with(Stuck, width=160)


@faulty("wrong-update", says="steps 1, 7 and 13")
def plain_class_counts_each_weight():
    class HandAdam:
        def __init__(self, model):
            self.weights = list(model.parameters())
            self.m = [torch.zeros_like(p) for p in self.weights]
            self.v = [torch.zeros_like(p) for p in self.weights]
            self.rate, self.b1, self.b2, self.t = 0.01, 0.9, 0.99, 0

        def zero_grad(self):
            for p in self.weights:
                p.grad = None

        def step(self):
            for i, p in enumerate(self.weights):
                self.t += 1
                self.m[i] = self.b1 * self.m[i] + (1 - self.b1) * p.grad
                self.v[i] = self.b2 * self.v[i] + (1 - self.b2) * p.grad**2
                m = self.m[i] / (1 - self.b1**self.t)  # culprit
                p.data -= self.rate * m / ((self.v[i] / (1 - self.b2**self.t)).sqrt() + 1e-8)

    model = make_model()
    train(model, HandAdam(model))


@faulty("wrong-update", says="(1 - beta2**t)**1,")
def correction_outside_the_root():
    class Rootless(AdamLike):
        def direction(self, g, state, group):
            beta1, beta2 = group["betas"]
            m, v = state["m"].lerp_(g, 1 - beta1), state["v"].lerp_(g * g, 1 - beta2)
            scale = v.sqrt() / (1 - beta2 ** state["t"]) + group["eps"]  # culprit
            return m / (1 - beta1 ** state["t"]) / scale

    train_with(Rootless)


@faulty("wrong-update", says="keeps 0.1 of the first moment")
def lerp_weight_inverted():
    class Inverted(AdamLike):
        def direction(self, g, state, group):
            m = state["m"].lerp_(g, group["betas"][0])  # culprit
            return m / (state["v"].lerp_(g * g, 1 - group["betas"][1]).sqrt() + group["eps"])

    train_with(Inverted, lr=1e-3)


@faulty("wrong-update", says="over and over")
def correction_stored():
    class InPlace(AdamLike):
        def direction(self, g, state, group):
            beta1, beta2 = group["betas"]
            m = state["m"].lerp_(g, 1 - beta1).div_(1 - beta1 ** state["t"])  # culprit
            v = state["v"].lerp_(g * g, 1 - beta2).div_(1 - beta2 ** state["t"])
            return m / (v.sqrt() + group["eps"])

    train_with(InPlace)


@faulty("wrong-update", says="never decays")
def second_moment_only_grows():
    class Growing(AdamLike):
        def direction(self, g, state, group):
            v = state["v"].addcmul_(g, g, value=1 - group["betas"][1])  # culprit
            return state["m"].lerp_(g, 1 - group["betas"][0]) / (v.sqrt() + group["eps"])

    train_with(Growing, lr=1e-3)


class RowAdagrad(ByWeight):
    def update(self, p, g, state, group):
        g = g.coalesce() if group["coalesces"] else g
        rows, values = g._indices()[0], g._values()
        state["v"].index_add_(0, rows, values * values)
        p.index_add_(0, rows, values / (state["v"][rows].sqrt() + 1e-8), alpha=-group["lr"])


def train_embedding(optimizer, table):
    for _ in range(5):
        optimizer.zero_grad()
        table(torch.randint(10, (16,))).square().mean().backward()
        optimizer.step()


@faulty("wrong-update", says="each row twice")
def sparse_gradient_not_coalesced():
    table = nn.Embedding(10, 4, sparse=True)
    train_embedding(RowAdagrad(table.parameters(), coalesces=False), table)  # culprit


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def sparse_gradient_coalesced():
    table = nn.Embedding(10, 4, sparse=True)
    train_embedding(RowAdagrad(table.parameters(), coalesces=True), table)


@faulty("wrong-update", says="keeps 0.1 of the one before")
def momentum_inverted():
    class Momentum(ByWeight):
        def update(self, p, g, state, group):
            state["m"].mul_(1 - group["momentum"]).add_(g)  # culprit
            p.sub_(state["m"], alpha=group["lr"])

    train_with(Momentum, momentum=0.9)


@faulty("wrong-update", says="rate is applied twice")
def rate_applied_twice():
    class Momentum(ByWeight):
        def update(self, p, g, state, group):
            state["m"].mul_(group["momentum"]).add_(g, alpha=group["lr"])
            p.sub_(state["m"], alpha=group["lr"])  # culprit

    train_with(Momentum, lr=0.1, momentum=0.9)


@faulty("wrong-update", says="wrong sign")
def lion_grows_its_weights():
    class GrowingLion(Lion):
        def decay(self, p, group):
            p.add_(p, alpha=group["lr"] * group["weight_decay"])  # culprit

    train_with(GrowingLion, betas=(0.9, 0.99), weight_decay=0.1)


@faulty("wrong-update", says="without the rate")
def decay_without_the_rate():
    class ShrinkingLion(Lion):
        def decay(self, p, group):
            p.mul_(1 - group["weight_decay"])  # culprit

    train_with(ShrinkingLion, lr=1e-3, betas=(0.9, 0.99), weight_decay=0.02)


@faulty("wrong-update", says="and also takes it")
def subclass_decays_again():
    class Decoupled(optim.Adam):
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    p.data.mul_(1 - group["lr"] * group["weight_decay"])  # culprit
            super().step()

    train_with(Decoupled, weight_decay=0.1)


@faulty("wrong-update", says="equals two updates")
def subclass_steps_twice():
    class Logging(optim.SGD):
        def step(self):
            self.loss = super().step()
            return super().step()  # culprit

    train_with(Logging, lr=0.05, momentum=0.9)


@faulty("wrong-update", says="maximize=True")
def maximize_is_not_read():
    class Descent(ByWeight):
        def update(self, p, g, state, group):
            p.sub_(g, alpha=group["lr"])  # culprit

    train_with(Descent, maximize=True)


@faulty("wrong-update", says="otherwise than its formula")
def torchs_moments_share_memory():
    model = make_model()
    optimizer = optim.Adamax(model.parameters(), lr=0.01)  # culprit
    zeros = {p.shape: torch.zeros_like(p) for p in model.parameters()}
    for p in model.parameters():
        moments = {"exp_avg": zeros[p.shape], "exp_inf": torch.zeros_like(p)}
        optimizer.state[p] = {"step": torch.tensor(0.0), **moments}
    train(model, optimizer)


# Lost state


@faulty("optimizer-state-lost", says="a new Adam")
def new_optimizer_for_each_update():
    model = make_model()
    for step in range(5):
        optimizer = optim.Adam(model.parameters(), lr=0.01 / (1 + step))  # culprit
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()


@faulty("optimizer-state-lost", says="empty or zero")
def state_cleared():
    model = make_model()
    optimizer = optim.SGD(model.parameters(), lr=0.01, momentum=0.9)  # culprit
    train(model, optimizer, optimizer.state.clear)


@faulty("optimizer-state-lost", says="memory of its gradient")
def buffer_is_the_gradient():
    class Momentum(ByWeight):
        def update(self, p, g, state, group):
            state["m"] = g if state["t"] == 1 else state["m"].mul_(group["momentum"]).add_(g)
            p.sub_(state["m"], alpha=group["lr"])

    model = make_model()
    optimizer = Momentum(model.parameters(), momentum=0.9)  # culprit
    train(model, optimizer, set_to_none=False)


@faulty("optimizer-state-lost", says="opposite sign")
def buffer_not_stored():
    class Momentum(ByWeight):
        def update(self, p, g, state, group):
            velocity = state["m"] * group["momentum"] + g  # culprit
            p.sub_(velocity, alpha=group["lr"])

    train_with(Momentum, momentum=0.9)


@faulty("optimizer-state-lost", says="share state")
def state_by_shape():
    class Momentum(ByWeight):
        def update(self, p, g, state, group):
            buffer = group.setdefault("buffers", {}).setdefault(p.shape, torch.zeros_like(p))
            p.sub_(buffer.mul_(group["momentum"]).add_(g), alpha=group["lr"])  # culprit

    train_with(Momentum, momentum=0.9)


@faulty("optimizer-state-lost", says="weight's own memory")
def slow_weights_are_the_fast_ones():
    class PlainLookahead:
        def __init__(self, inner):
            self.inner, self.count, self.zero_grad = inner, 0, inner.zero_grad
            self.fast = inner.param_groups[0]["params"]
            self.slow = [p.detach() for p in self.fast]

        def step(self):
            self.inner.step()
            self.count += 1
            for slow, fast in zip(self.slow, self.fast, strict=True):
                if self.count % 3 == 0:
                    fast.data.copy_(slow.lerp_(fast.data, 0.5))  # culprit

    model = make_model()
    train(model, PlainLookahead(optim.SGD(model.parameters(), lr=0.1)))


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def master_weights_are_the_float32_ones():
    class Mastered(AdamLike):
        def update(self, p, g, state, group):
            master = state.setdefault("master", p.detach().to(p.dtype))
            super().update(master, g, state, group)
            p.copy_(master)

    train_with(Mastered, weight_decay=0.1)


# Ignored settings


@faulty("optimizer-ignores-setting", says="changes `lr`")
def rate_read_once():
    class Cached(AdamLike):
        def update(self, p, g, state, group):
            p.sub_(state.setdefault("lr", group["lr"]) * self.direction(g, state, group))  # culprit

    model = make_model()
    optimizer = Cached(model.parameters())
    train(model, optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.9).step)


@faulty("optimizer-ignores-setting", says="group 1 has `weight_decay=0.0`")
def decay_from_the_defaults():
    class Defaults(AdamLike):
        def update(self, p, g, state, group):
            decay = self.defaults["weight_decay"] * p
            p.sub_(group["lr"] * (self.direction(g, state, group) + decay))  # culprit

    model = make_model()
    train(model, Defaults(decay_groups(model), weight_decay=0.1))


@faulty("optimizer-ignores-setting", says="a decay of 0")
def decay_result_dropped():
    class Undecayed(Lion):
        def decay(self, p, group):
            p.mul(1 - group["lr"] * group["weight_decay"])  # culprit

    train_with(Undecayed, betas=(0.9, 0.99), weight_decay=0.1)


@faulty("optimizer-ignores-setting", says="nesterov")
def nesterov_result_dropped():
    class Momentum(ByWeight):
        def update(self, p, g, state, group):
            state["m"].mul_(group["momentum"]).add_(g)
            if group["nesterov"]:
                g = g.add(state["m"], alpha=group["momentum"])
            p.sub_(state["m"], alpha=group["lr"])  # culprit

    train_with(Momentum, momentum=0.9, nesterov=True)


@faulty("optimizer-ignores-setting", says="optimizer.lr")
def rate_set_as_an_attribute():
    model = make_model()
    optimizer = optim.Adam(model.parameters(), lr=0.01)  # culprit
    rates = iter([0.009, 0.008, 0.007, 0.006, 0.005])
    train(model, optimizer, lambda: setattr(optimizer, "lr", next(rates)))


@faulty("optimizer-ignores-setting", says="changes `lr`")
def wrapper_copies_the_groups():
    model = make_model()
    inner = optim.SGD(model.parameters(), lr=0.1)
    optimizer = Lookahead(inner, [dict(group) for group in inner.param_groups])  # culprit
    (group,) = optimizer.param_groups
    train(model, optimizer, lambda: group.update(lr=group["lr"] * 0.9))


# torch's optimizers


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def all_of_torchs_rules():
    kinds = [optim.Adadelta, optim.Adagrad, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam]
    makers = [lambda p, kind=kind: kind(p, weight_decay=0.1) for kind in kinds]
    makers.append(optim.Rprop)
    makers.append(lambda p: optim.RMSprop(p, lr=1e-3, centered=True, momentum=0.5))
    makers.append(lambda p: optim.AdamW(p, lr=torch.tensor(0.01), amsgrad=True, fused=True))
    makers.append(lambda p: optim.SGD(p, lr=0.01, momentum=0.9, nesterov=True, foreach=True))
    model = nn.Sequential(*make_model(), nn.Linear(4, 4), nn.Linear(4, 4))
    optimizers = [make([p]) for make, p in zip(makers, model.parameters(), strict=True)]
    for _ in range(5):
        model.zero_grad()
        loss_of(model).backward()
        for optimizer in optimizers:
            optimizer.step()


@correct("wrong-update")
def squared_gradient_overflows():
    model = make_model()
    optimizer = optim.AdamW(model.parameters())
    for step in range(5):
        optimizer.zero_grad()
        loss_of(model).backward()
        if step == 3:
            model[0].bias.grad.fill_(1e25)
        optimizer.step()


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def fused_adam_unscales_by_itself():
    model = make_model()
    optimizer = optim.Adam(model.parameters(), weight_decay=0.1, fused=True)
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(5):
        optimizer.zero_grad()
        scaler.scale(loss_of(model)).backward()
        scaler.step(optimizer)
        scaler.update()


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def closure_clips_and_a_hook_projects():
    model = make_model()
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer.register_step_post_hook(lambda *_: model[0].weight.data.clamp_(-0.2, 0.2))

    def closure():
        optimizer.zero_grad()
        loss_of(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    for _ in range(5):
        optimizer.step(closure)


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def closure_perturbs_and_restores():
    model = make_model()
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    def closure():
        optimizer.zero_grad()
        noise = 0.01 * torch.randn(8, 6)
        model[0].weight.data += noise
        loss_of(model).backward()
        model[0].weight.data -= noise

    for _ in range(5):
        optimizer.step(closure)


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def bfloat16_weights():
    model = make_model().bfloat16()
    train(model, optim.AdamW(model.parameters(), lr=0.05))


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def new_optimizer_for_each_task():
    model = make_model()
    for _ in range(5):
        start = [p.detach().clone() for p in model.parameters()]
        optimizer = optim.Adam(model.parameters(), lr=0.01)
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
        for p, old in zip(model.parameters(), start, strict=True):
            p.data.lerp_(old, 0.5)


# Optimizers that are others on purpose


class Lion(ByWeight):
    def decay(self, p, group):
        p.mul_(1 - group["lr"] * group["weight_decay"])

    def update(self, p, g, state, group):
        self.decay(p, group)
        p.sub_(state["m"].lerp(g, 1 - group["betas"][0]).sign(), alpha=group["lr"])
        state["m"].lerp_(g, 1 - group["betas"][1])


class Lookahead(optim.Optimizer):
    def __init__(self, inner, groups):
        super().__init__(groups, inner.defaults)
        self.inner, self.count = inner, 0
        self.slow = {p: p.detach().clone() for p in groups[0]["params"]}

    def step(self):
        self.inner.step()
        self.count += 1
        if self.count % 2 == 0:
            for p, slow in self.slow.items():
                p.data.copy_(slow.lerp_(p.data, 0.5))


class Lamb(AdamLike):
    def update(self, p, g, state, group):
        step = self.direction(g, state, group) + group["weight_decay"] * p
        p.sub_(step * group["lr"] * (p.norm() / step.norm() if p.any() else 1))


class Lars(ByWeight):
    def update(self, p, g, state, group):
        if p.dim() > 1:
            g = g + group["weight_decay"] * p
            g = g * (0.02 * p.norm() / g.norm() if p.any() else 1)
        p.sub_(state["m"].mul_(group["momentum"]).add_(g), alpha=group["lr"])


class Muon(AdamLike):
    def update(self, p, g, state, group):
        if p.dim() == 1:
            return super().update(p, g, state, group)
        u, _, v = torch.linalg.svd(state["m"].mul_(group["momentum"]).add_(g), full_matrices=False)
        return p.sub_(u @ v, alpha=group["lr"])


class Cautious(AdamLike):
    def direction(self, g, state, group):
        direction = super().direction(g, state, group)
        agrees = direction * g > 0
        return direction * agrees / agrees.float().mean().clamp(min=1e-3)


class Yogi(AdamLike):
    def direction(self, g, state, group):
        state["v"] -= (1 - group["betas"][1]) * (state["v"] - g * g).sign() * g * g
        return state["m"].lerp_(g, 1 - group["betas"][0]) / (state["v"].sqrt() + group["eps"])


class BertAdam(AdamLike):
    """It has a warm-up of its own, and no bias correction."""

    def direction(self, g, state, group):
        m = state["m"].lerp_(g, 1 - group["betas"][0])
        v = state["v"].lerp_(g * g, 1 - group["betas"][1])
        return min(1, state["t"] / 1000) * m / (v + group["eps"]).sqrt()


class ScheduleFree(ByWeight):
    def update(self, p, g, state, group):
        z = state.setdefault("z", p.clone())
        x = state.setdefault("x", p.clone())
        z.sub_(g + group["weight_decay"] * p, alpha=group["lr"])
        p.copy_(z.lerp(x.lerp_(z, 1 / state["t"]), group["momentum"]))


class Spherical(optim.AdamW):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
        super().step()
        for p in self.param_groups[0]["params"]:
            p.data.copy_(F.normalize(p.data, dim=-1))


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def hand_written_adamw_with_groups_and_warm_up():
    model = make_model(160)
    optimizer = AdamLike(decay_groups(model), weight_decay=0.1)
    train(model, optimizer, optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(1, t / 2)).step)


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def lion():
    train_with(Lion, betas=(0.9, 0.99), weight_decay=0.1)


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def lamb():
    train_with(Lamb, weight_decay=0.01)


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def lars():
    model = make_model()
    train(model, Lars(decay_groups(model), lr=0.5, momentum=0.9, weight_decay=1e-4))


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def muon():
    model = make_model()
    groups = decay_groups(model)
    groups[1]["lr"] = 1e-3
    train(model, Muon(groups, momentum=0.95))


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def cautious_adam():
    train_with(Cautious, weight_decay=0.1)


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def yogi():
    train_with(Yogi, lr=1e-3)


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def bert_adam():
    train_with(BertAdam, lr=1.0)


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def schedule_free():
    train_with(ScheduleFree, lr=0.1, momentum=0.9, weight_decay=1e-3)


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def subclass_clips_and_projects():
    train_with(Spherical, weight_decay=0.1)


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def lookahead_with_a_schedule():
    model = make_model()
    inner = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer = Lookahead(inner, inner.param_groups)
    train(model, optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.9).step)


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def loop_counts_the_steps():
    updates, log = 1, []

    class Counted(AdamLike):
        def direction(self, g, state, group):
            state["t"] = updates
            log.append(updates)
            return super().direction(g, state, group)

    def count():
        nonlocal updates
        updates += 1

    model = make_model()
    train(model, Counted(model.parameters()), count)
    assert len(log) == 5 * 6  # trials leave no trace in the program


if __name__ == "__main__":
    main()
