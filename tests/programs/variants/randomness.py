"""Programs for the rules on random numbers, in one process."""

import random

import numpy as np
import torch
from harness import correct, faulty, main
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.data import DataLoader

RANKS = 1


def network(rate=0.2):
    return nn.Sequential(nn.Linear(4, 16), nn.Dropout(rate), nn.Tanh(), nn.Linear(16, 4))


def steps(model, count=5):
    """Yields a batch, and updates when the loop comes round."""
    optimizer = torch.optim.Adam(model.parameters())
    for x in torch.randn(count, 8, 4):
        yield x
        optimizer.step()
        optimizer.zero_grad()


def seed_everything(seed):
    random.seed(seed)  # culprit
    np.random.seed(seed)  # culprit
    torch.manual_seed(seed)  # culprit


@faulty("reseeded-every-step", step=1)
def seeds_at_the_top_of_each_step():
    model = network()
    for x in steps(model):
        seed_everything(42)
        for half in x.chunk(2):
            model(half).square().mean().backward()


@faulty("reseeded-every-step", step=1)
def mixup_seeds_numpy():
    model = network(0)
    for x in steps(model):
        np.random.seed(0)  # culprit
        share = np.random.beta(0.4, 0.4)
        model(share * x + (1 - share) * x.flip(0)).square().mean().backward()


class Masked(nn.Linear):
    def forward(self, x):
        torch.manual_seed(1)  # culprit
        return super().forward(x * (torch.rand_like(x) > 0.3))


@faulty("reseeded-every-step", step=1)
def model_seeds_its_own_mask():
    model = nn.Sequential(Masked(4, 4), network())
    for x in steps(model):
        model(x).square().mean().backward()


@faulty("reseeded-every-step", step=6)
def validation_seeds_each_epoch():
    model, loader = network(0), DataLoader(torch.randn(24, 4), 8, shuffle=True)
    optimizer, held_out = torch.optim.Adam(model.parameters()), torch.randn(8, 4)
    for _ in range(3):
        for x in loader:
            optimizer.zero_grad()
            model(x + torch.randn_like(x)).square().mean().backward()
            optimizer.step()
        torch.manual_seed(0)  # culprit
        with torch.no_grad():
            model(held_out + torch.randn_like(held_out))


@correct("reseeded-every-step")
def previews_in_a_fork_and_restores_by_hand():
    model = network()
    for x in steps(model):
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(7)
            model(torch.randn(2, 4))
        state = np.random.get_state()
        np.random.seed(7)
        np.random.rand()
        np.random.set_state(state)
        model(x * np.random.rand()).square().mean().backward()


@correct("reseeded-every-step")
def seeds_with_the_step():
    model = network()
    for step, x in enumerate(steps(model)):
        seed_everything(100 + step)
        model(x).square().mean().backward()


@correct("reseeded-every-step")
def seeded_preview_beside_training_that_draws_nothing():
    model = network(0)
    for x in steps(model):
        loss = model(x).square().mean()
        loss.backward()
        torch.manual_seed(7)
        with torch.no_grad():
            model(torch.randn(2, 4)) + torch.randn(2, 4)


@correct("reseeded-every-step")
def fixed_projection_inside_a_fork():
    model = network(0)
    for x in steps(model):
        with torch.random.fork_rng():
            torch.manual_seed(7)
            projection = torch.randn(4, 4)
        model(x @ projection).square().mean().backward()


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x, rewinds):
        ctx.block, ctx.state = block, torch.get_rng_state() if rewinds else None
        ctx.save_for_backward(x)
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad(), torch.random.fork_rng(enabled=ctx.state is not None):
            if ctx.state is not None:
                torch.set_rng_state(ctx.state)
            y = ctx.block(x)  # culprit
        y.backward(gradient)
        return None, x.grad, None


@faulty("recomputation-draws-anew", step=0)
def own_checkpoint_forgets_the_state():
    model = nn.Sequential(nn.Linear(4, 4), network())
    for x in steps(model, 2):
        Recompute.apply(model[1], model[0](x), False).square().mean().backward()


@faulty("recomputation-draws-anew", step=0)
def checkpointed_function_of_no_module():
    model = network(0)
    for x in steps(model, 2):
        y = checkpoint(
            lambda h: nn.functional.dropout(h, 0.5).tanh(),
            model(x),
            use_reentrant=True,
            preserve_rng_state=False,
        )
        y.square().mean().backward()  # culprit


class Jitter(nn.Linear):
    def forward(self, x):
        return super().forward(x * np.random.uniform(0.5, 1.5))


@faulty("recomputation-draws-anew", step=0)
def checkpoint_does_not_rewind_numpy():
    model = nn.Sequential(nn.Linear(4, 4), Jitter(4, 4))
    for x in steps(model, 2):
        checkpoint(model[1], model[0](x), use_reentrant=False).square().mean().backward()  # culprit


@correct("recomputation-draws-anew", "evaluation-in-train-mode", "reseeded-every-step")
def own_checkpoint_rewinds():
    model = nn.Sequential(nn.Linear(4, 4), network())
    for x in steps(model, 3):
        Recompute.apply(model[1], model[0](x), True).square().mean().backward()


@correct("recomputation-draws-anew")
def gradient_noise_beside_checkpointing():
    model = nn.Sequential(network(), network())
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient + 0.01 * torch.randn_like(gradient))
    for x in steps(model, 2):
        checkpoint_sequential(model, 2, x, use_reentrant=False).square().mean().backward()


@correct("recomputation-draws-anew")
def nothing_to_preserve():
    model = nn.Sequential(network(0), network())
    for x in steps(model, 2):
        hidden = checkpoint(model[0], x, use_reentrant=False, preserve_rng_state=False)
        model[1](hidden).square().mean().backward()


main()
