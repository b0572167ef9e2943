"""What a model is given."""

import itertools

import torch
import torch.nn.functional as F
from harness import changed, main, mlp
from torch import nn
from torch.optim import SGD
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

RANKS = 1


class Noisy(TensorDataset):
    is_noisy = True

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(8) if self.is_noisy else x, y


def fit(t, loader, held_out=(), model=None):
    model = model or mlp()
    optimizer = SGD(model.parameters(), 0.05)
    for _ in range(t.epochs):
        model.train()
        for x, y in loader() if callable(loader) else loader:  # culprit
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()  # culprit
            optimizer.step()
        model.eval()
        with torch.no_grad():
            for x, _ in held_out:
                model(x)  # culprit


@changed("loading-changed")
def shuffling_is_off(t):
    fit(t, DataLoader(TensorDataset(*t.tensors()), 8, shuffle=not t.fault))  # culprit


@changed("loading-changed")
def sampled_with_replacement(t):
    dataset = TensorDataset(*t.tensors())
    fit(t, DataLoader(dataset, 8, sampler=RandomSampler(dataset, t.fault)))  # culprit


@changed("loading-changed")
def augmentation_switched_off_for_both_splits(t):
    dataset = Noisy(*t.tensors())
    dataset.is_noisy = not t.fault
    fit(t, DataLoader(dataset, 8, shuffle=True))  # culprit


@changed("loading-changed", step=4, cause=("evaluation-augmented", 8))
def validation_is_augmented(t):
    held_out = (Noisy if t.fault else TensorDataset)(*t.tensors(part=1))
    fit(t, t.loader(), DataLoader(held_out, 8))  # culprit


@changed("loading-changed", step=4)
def validation_on_the_training_set(t):
    loader = t.loader()
    held_out = loader.dataset if t.fault else TensorDataset(*t.tensors(part=1))
    fit(t, loader, DataLoader(held_out, 8))  # culprit


@changed("loading-changed", step=4)
def validation_drops_its_last_batch(t):
    fit(t, t.loader(), DataLoader(TensorDataset(*t.tensors(part=1)), 12, drop_last=t.fault))


@changed("loading-changed")
def batch_size_divided_twice(t):
    fit(t, DataLoader(TensorDataset(*t.tensors()), 4 if t.fault else 8, shuffle=True))  # culprit


@changed("loading-changed", step=1)
def epochs_are_cut_short(t):
    loader = t.loader()
    fit(t, lambda: itertools.islice(loader, 2) if t.fault else loader)


@changed("inputs-changed")
def pixels_are_not_scaled(t):
    x, y = t.tensors()
    fit(t, t.loader(x.sigmoid() * (255 if t.fault else 1), y))


@changed("inputs-changed", step=4, cause=("evaluation-prepared-differently", 4))
def validation_is_not_normalised(t):
    x, y = t.tensors(part=1)
    fit(t, t.loader(), DataLoader(TensorDataset(x * 5 + 3 if t.fault else x, y), 8))


@changed("inputs-changed", same_seed=True)
def reshaped_and_not_transposed(t):
    x, y = t.tensors(2, 4)
    fit(t, t.loader(x.flatten(1) if t.fault else x.mT.flatten(1), y))


@changed("inputs-changed", same_seed=True)
def labels_belong_to_other_samples(t):
    x, y = t.tensors()
    fit(t, t.loader(x, y.roll(1) if t.fault else y))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(4, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.gru(x)[0]


@changed("inputs-changed")
def time_and_batch_axes_are_swapped(t):
    model = Recurrent()
    optimizer = SGD(model.parameters(), 0.05)
    for x, y in t.batches(*t.tensors(5, 4)):
        states = model(x.transpose(0, 1)).transpose(0, 1) if t.fault else model(x)  # culprit
        optimizer.zero_grad()
        F.cross_entropy(model.head(states[:, -1]), y).backward()
        optimizer.step()


@changed("inputs-changed", step=1)
def offset_never_advances(t):
    model, (x, y) = mlp(), t.tensors()
    optimizer = SGD(model.parameters(), 0.05)
    for step in range(t.steps):
        rows = (torch.arange(8) + (0 if t.fault else 3 * step)) % len(x)
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()  # culprit
        optimizer.step()


main()
