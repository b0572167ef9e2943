"""Correct ways to update weights that look like faults, in one process."""

import copy

import torch
from harness import correct, main
from torch import nn
from torch.nn.functional import mse_loss

RANKS = 1


def mlp(inputs=4, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def batches(count):
    return [(torch.randn(8, 4), torch.randn(8, 1)) for _ in range(count)]


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@correct("gradients-not-cleared")
def zeroes_in_place_by_hand():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True)
    for _ in range(3):
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad.zero_()


@correct("gradients-not-cleared", "gradients-discarded", "clip-before-backward")
def wasserstein_gan_with_several_critic_updates():
    generator, critic = mlp(4, 4), mlp()
    for_generator, for_critic = (torch.optim.RMSprop(m.parameters()) for m in (generator, critic))
    for index, (real, _) in enumerate(batches(9)):
        critic.zero_grad()
        (-critic(real).mean()).backward()
        critic(generator(torch.randn(8, 4))).mean().backward()
        for_critic.step()
        for parameter in critic.parameters():
            parameter.data.clamp_(-0.01, 0.01)
        if index % 3 == 2:
            descend(for_generator, -critic(generator(torch.randn(8, 4))).mean())


@correct("parameter-not-optimized", "parameter-without-gradient", "gradients-not-cleared")
def actor_critic_with_a_target_and_a_late_actor():
    actor, critic, log_alpha = mlp(), mlp(5), torch.zeros(1, requires_grad=True)
    target = copy.deepcopy(critic)
    for_actor, for_critic = (torch.optim.Adam(m.parameters()) for m in (actor, critic))
    for_alpha = torch.optim.Adam([log_alpha])
    for index, (state, reward) in enumerate(batches(12)):
        goal = reward + 0.9 * target(torch.cat([state, actor(state)], 1))
        descend(for_critic, mse_loss(critic(torch.cat([state, reward], 1)), goal.detach()))
        if index > 8:
            descend(for_actor, -critic(torch.cat([state, actor(state)], 1)).mean())
            descend(for_alpha, log_alpha.exp().sum())
        for slow, fast in zip(target.parameters(), critic.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.05)


@correct()
def teacher_and_perceptual_network_are_not_frozen():
    student, teacher, features = mlp(4, 4), mlp(4, 4).eval(), mlp(4, 4).eval()
    optimizer = torch.optim.Adam(student.parameters())
    for x, _ in batches(4):
        descend(optimizer, mse_loss(features(student(x)), features(teacher(x))))


@correct()
def optimises_the_input_of_a_fixed_model():
    model, image = mlp(), torch.randn(1, 4, requires_grad=True)
    optimizer = torch.optim.Adam([image], lr=0.1)
    for _ in range(4):
        descend(optimizer, model(image).square().sum())


class Sam(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"rho": 0.05})
        self.base = torch.optim.SGD(self.param_groups, lr=0.1, momentum=0.9)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def climb(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["old"] = parameter.clone()
            parameter.add_(parameter.grad, alpha=0.05)
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = self.state[parameter]["old"]
        self.base.step()
        self.zero_grad()


@correct("gradients-discarded", "scheduler-on-idle-optimizer", "scheduler-before-optimizer")
def sharpness_aware_with_a_schedule_on_the_wrapper():
    model = mlp()
    optimizer = Sam(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    for x, y in batches(6):
        mse_loss(model(x), y).backward()
        optimizer.climb()
        mse_loss(model(x), y).backward()
        optimizer.descend()
        scheduler.step()


@correct("gradients-discarded")
def adversarial_training_without_a_loader():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches(4):
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(2):
            model.zero_grad()
            mse_loss(model(x + delta), y).backward()
            delta.data += 0.01 * delta.grad.sign()
            delta.grad = None
        descend(optimizer, mse_loss(model(x + delta.detach()), y))


@correct("gradients-discarded", "gradients-not-cleared")
def combines_the_gradients_of_two_tasks_by_hand():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(4):
        kept = []
        for x, y in batches(2):
            optimizer.zero_grad()
            mse_loss(model(x), y).backward()
            kept.append([parameter.grad.clone() for parameter in model.parameters()])
        for parameter, first, second in zip(model.parameters(), *kept, strict=True):
            parameter.grad = torch.where(first * second > 0, first + second, first)
        optimizer.step()


@correct("gradients-discarded", "parameter-not-optimized", "gradient-applied-twice")
def reptile_trains_copies():
    model = mlp()
    outer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        learner = copy.deepcopy(model)
        inner = torch.optim.SGD(learner.parameters(), lr=0.1)
        for x, y in batches(2):
            descend(inner, mse_loss(learner(x), y))
        for start, end in zip(model.parameters(), learner.parameters(), strict=True):
            start.grad = (start - end).detach()
        outer.step()


@correct("gradient-applied-twice", "gradients-not-cleared")
def trunk_in_two_optimizers_with_a_loss_each():
    trunk, *heads = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
    optimizers = [torch.optim.Adam([*trunk.parameters(), *h.parameters()]) for h in heads]
    for x, y in batches(3):
        for head, optimizer in zip(heads, optimizers, strict=True):
            descend(optimizer, mse_loss(head(trunk(x)), y))


@correct("parameter-not-optimized", "parameter-without-gradient")
def gradual_unfreezing():
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[2].parameters())
    for step, (x, y) in enumerate(batches(6)):
        if step == 3:
            model[0].requires_grad_(True)
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 1e-7})
        descend(optimizer, mse_loss(model(x), y))


@correct("parameter-without-gradient")
def momentum_encoder_inside_the_model():
    online = mlp(4, 4)
    model = nn.ModuleDict({"online": online, "slow": copy.deepcopy(online), "head": mlp(4, 4)})
    for parameter in model.slow.parameters():
        parameter.requires_grad = False
    optimizer = torch.optim.Adam(model.parameters())
    for x, _ in batches(4):
        with torch.no_grad():
            goal = model.slow(x + 0.1)
        descend(optimizer, mse_loss(model.head(model.online(x)), goal))
        for slow, fast in zip(model.slow.parameters(), online.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)


@correct("parameter-without-gradient")
def codebook_follows_a_moving_average():
    encoder, codes, decoder = mlp(4, 2), nn.Embedding(6, 2), mlp(2, 4)
    optimizer = torch.optim.Adam(nn.ModuleList([encoder, codes, decoder]).parameters())
    for x, _ in batches(4):
        z = encoder(x)
        nearest = torch.cdist(z, codes.weight).argmin(1)
        descend(optimizer, mse_loss(decoder(z + (codes(nearest) - z).detach()), x))
        codes.weight.data[nearest] = 0.9 * codes.weight.data[nearest] + 0.1 * z.detach()


@correct("parameter-not-optimized", "update-has-no-effect", "updates-round-away")
def float32_masters_of_bfloat16_weights():
    model = nn.Sequential(nn.LayerNorm(4), mlp()).bfloat16()
    masters = [p.detach().float().requires_grad_() for p in model.parameters()]
    optimizer = torch.optim.Adam(masters, lr=1e-4)
    for x, y in batches(5):
        model.zero_grad()
        mse_loss(model(x.bfloat16()).float(), y).backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)


@correct("clip-before-backward", "accumulated-gradient-altered")
def accumulates_and_clips_in_a_closure():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())

    def closure():
        optimizer.zero_grad()
        for x, y in batches(2):
            mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    for _ in range(3):
        optimizer.step(closure)


@correct("clip-before-backward")
def measures_the_norm_after_the_update():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches(3):
        descend(optimizer, mse_loss(model(x), y))
        nn.utils.clip_grad_norm_(model.parameters(), float("inf"))


@correct("clip-before-backward")
def clips_only_the_first_of_two_models():
    models = [mlp(), mlp()]
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    for x, y in batches(3):
        optimizers[0].zero_grad()
        mse_loss(models[0](x), y).backward()
        nn.utils.clip_grad_norm_(models[0].parameters(), 0.1)
        optimizers[0].step()
        descend(optimizers[1], mse_loss(models[1](x), y))


@correct("update-has-no-effect", "gradient-applied-twice", "gradients-discarded")
def quasi_newton_converges_and_rests():
    model, ((x, y),) = nn.Linear(4, 1), batches(1)
    optimizer = torch.optim.LBFGS(model.parameters(), tolerance_grad=1e-2, max_iter=10)

    def closure():
        optimizer.zero_grad()
        loss = mse_loss(model(x), y)
        loss.backward()
        return loss

    for _ in range(6):
        optimizer.step(closure)


@correct("gradients-discarded")
def skips_batches_by_clearing_their_gradients():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for step, (x, y) in enumerate(batches(10)):
        optimizer.zero_grad()
        mse_loss(model(x), y * (1000 if step in (3, 7) else 1)).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 50:
            optimizer.zero_grad()
        optimizer.step()


@correct("gradients-not-cleared", "gradients-discarded", "parameter-without-gradient")
def sets_gradients_from_autograd_grad():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches(4):
        found = torch.autograd.grad(mse_loss(model(x), y), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), found, strict=True):
            parameter.grad = gradient
        optimizer.step()


main()
