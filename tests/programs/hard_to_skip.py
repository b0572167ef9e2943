"""Loops that dry steps must cope with, or fail on with a reason. The argument chooses one."""

import sys
import time
import weakref

import torch
from torch import nn
from torch.distributions import Categorical

STEPS = 14
WORDS = 7


class Cache:
    def __init__(self):
        self.hidden = torch.zeros(1, 8)


class Policy(nn.Module):
    """Gives a distribution, or a score for each token, or with a cache the next token's logits."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)
        self.gives_scores = False

    def forward(self, tokens, cache=None):
        hidden = self.embedding(tokens)
        if cache is not None:
            cache.hidden = cache.hidden + hidden[:, -1]
            return {"logits": self.head(cache.hidden), "cache": cache}
        if self.gives_scores:
            return self.head(hidden).mean(-1)
        return Categorical(logits=self.head(hidden))


def generation():
    """The length of each text depends on the weights, so dry steps generate other lengths."""
    policy = Policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.05)
    for _ in range(STEPS):
        tokens, cache = torch.ones(2, 1, dtype=torch.long), Cache()
        with torch.no_grad():
            while tokens.shape[1] < 12 and tokens[0, -1] != 0:
                output = policy(tokens, cache=cache)
                assert output["cache"] is cache
                tokens = torch.cat([tokens, output["logits"].softmax(-1).multinomial(1)], 1)
        policy.gives_scores = True
        scores = policy(tokens)
        policy.gives_scores = False
        distribution = policy(tokens)
        is_freed = weakref.ref(distribution.logits.untyped_storage())
        loss = (distribution.logits.gather(2, tokens[..., None])[..., 0] * scores).mean()
        loss.backward()
        del distribution, loss
        assert is_freed() is None, "an output outlives its step"
        optimizer.step()
        optimizer.zero_grad()


def per_sample_gradients(put, take):
    model = nn.Sequential(nn.Linear(4, 3, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    weight = model[0].weight

    def watch(_layer, inputs, output):
        output.register_hook(lambda grad: put(weight, grad[:, :, None] * inputs[0][:, None]))

    model[0].register_forward_hook(watch)
    for step in range(STEPS):
        batch = torch.randn(5 + step % 4, 4)
        model(batch).square().sum().backward()
        per_sample = take(weight)
        factors = 1 / (1 + per_sample.flatten(1).norm(dim=1) + batch.norm(dim=1))
        weight.grad = torch.einsum("i,ijk->jk", factors, per_sample)
        del per_sample
        optimizer.step()
        optimizer.zero_grad()


def hooks_on_parameters():
    def put(weight, gradients):
        weight.grad_sample = gradients

    per_sample_gradients(put, lambda weight: vars(weight).pop("grad_sample"))


waiting_gradients = []


def hooks_into_a_list():
    per_sample_gradients(
        lambda _weight, gradients: waiting_gradients.append(gradients),
        lambda _weight: waiting_gradients.pop(),
    )


def transforms():
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def loss_of(weights, sample):
        return torch.func.functional_call(model, weights, (sample,)).square().sum()

    for _ in range(STEPS):
        batch = torch.randn(5, 4)
        model(batch).square().mean().backward()
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        per_sample = torch.vmap(torch.func.grad(loss_of), in_dims=(None, 0))(weights, batch)
        model.weight.grad += per_sample["weight"].clamp(-1, 1).mean(0)
        optimizer.step()
        optimizer.zero_grad()


def insists_on_progress():
    """Neither dry steps nor a splice get past its checks."""
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(STEPS):
        model(torch.randn(5, 4) + step).square().mean().backward()
        if not model.weight.grad.any():
            raise ArithmeticError("the gradient has vanished")
        optimizer.step()
        optimizer.zero_grad()


def slow_data():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(STEPS):
        time.sleep(0.3)
        model(torch.randn(5, 4)).square().mean().backward()
        optimizer.step()


torch.manual_seed(0)
globals()[sys.argv[1]]()
