"""Small models, loops and backends for the programs that use `torch.compile`."""

import functools
import random

import torch
import torch._dynamo
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

STEPS = 5


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 3))


def batches():
    generator = torch.Generator().manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    for _ in range(STEPS):
        x = torch.randn(16, 8, generator=generator)
        yield x, x[:, :3].argmax(1)


def train(model, forward):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(forward(x).float(), y).backward()
        optimizer.step()
    return model


def rewriting(target, replacement):
    """Return a backend that calls `replacement` in place of a function, or of a method by name."""

    def backend(graph, _inputs):
        for node in graph.graph.nodes:
            if node.target == target:
                node.op, node.target = "call_function", replacement
        graph.recompile()
        return graph.forward

    return backend


# As with Inductor, the masks have the right distribution, and are not the eager ones.
inverts_dropout = rewriting(F.dropout, lambda x, p, *_: x * (torch.rand_like(x) > p) / (1 - p))


def keeps_every_bit(program):
    """Train twice. Experiments run in the first training only, which must end as the second."""

    @functools.wraps(program)
    def twice():
        endings = []
        for _ in range(2):
            torch.manual_seed(0)
            random.seed(0)
            model = program()
            tensors = [*model.parameters(), *model.buffers(), torch.get_rng_state()]
            endings.append([getattr(each, "_local_tensor", each).clone() for each in tensors])
        if torch._dynamo.eval_frame._stance.stance == "default":  # else a part ran eagerly
            assert all(map(torch.equal, *endings))

    return twice


def warm_up():
    """Do the compiler's imports once, before the programs are forked."""
    torch.compile(torch.sin, backend="aot_eager")(torch.ones(2, requires_grad=True))
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
