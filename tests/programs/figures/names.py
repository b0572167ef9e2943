"""Programs whose steps and models `show` must make readable."""

import torch
from loops import loss_of, make, record
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint


class LibraryWrapper(nn.Module):
    """Holds its model as Opacus' GradSampleModule does, and passes for an installed class."""

    __module__ = "torch.nn"

    def __init__(self, module):
        super().__init__()
        self._module = module

    def forward(self, x):
        return self._module(x)


class UsersWrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return []


def nested_wrappers():
    inner = nn.Sequential(LibraryWrapper(nn.Linear(4, 4)), checkpoint_wrapper(nn.Linear(4, 4)))
    student = nn.DataParallel(LibraryWrapper(checkpoint_wrapper(LibraryWrapper(inner))))
    del inner
    return train(student)


def fabric():
    from lightning.fabric import Fabric

    model = torch.compile(nn.Linear(4, 4), backend="eager")
    return train(Fabric(accelerator="cpu").setup(model))


def rollout():
    (actor, optimizer), (critic, _) = make(), make()
    for _ in range(2):
        with torch.no_grad():
            for step in range(30):
                x = torch.full((1, 4), float("nan") if step == 20 else 1.0)
                for _ in range(5):
                    actor(x)
                critic(x)
        loss_of(actor).backward()
        optimizer.step()
        optimizer.zero_grad()
    return []


def recomputation():
    model, optimizer = make()
    for _ in range(2):
        for _ in range(2):
            x = torch.randn(8, 4)
            for _ in range(3):
                x = checkpoint(lambda x: model[2](model[0](x)), x, use_reentrant=False)
            x.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return []


record(
    {
        "nested_wrappers": nested_wrappers,
        "users_wrapper": lambda: train(UsersWrapper(nn.Linear(4, 4))),
        "fabric": fabric,
        "rollout": rollout,
        "recomputation": recomputation,
    }
)
