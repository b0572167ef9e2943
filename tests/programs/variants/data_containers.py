"""Batches that are objects or text, and loaders that are not quite torch's."""

import itertools

import numpy as np
import torch
from harness import correct, faulty, main
from torch import nn
from torch.utils.data import DataLoader, RandomSampler
from torch.utils.data.dataloader import _DatasetKind, _SingleProcessDataLoaderIter

RANKS = 1
TEXTS = [f"text {number:03}" for number in range(32)]


class Graphs:
    __slots__ = ("x",)

    def __init__(self, samples):
        self.x = torch.stack(samples)


class Reader(nn.Linear):
    def forward(self, batch):
        if isinstance(batch, Graphs):
            return super().forward(batch.x)
        if not isinstance(batch, torch.Tensor):
            batch = torch.tensor([list(text.encode())[-4:] for text in batch]) / 100
        return super().forward(batch)


def learner():
    model = Reader(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def learn(batch):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return learn


@faulty("same-batch-every-step", step=1)
def first_object_again():
    learn, loader = learner(), DataLoader(list(torch.randn(32, 4)), 4, collate_fn=Graphs)
    for _ in range(4):
        learn(next(iter(loader)))  # culprit


@faulty("same-batch-every-step", step=1)
def first_texts_again():
    learn, loader = learner(), DataLoader(TEXTS, 4)
    for _ in range(4):
        learn(next(iter(loader)))  # culprit


@faulty("same-batch-every-step", step=1)
def first_batch_again_with_a_new_id():
    ids = itertools.count()

    def collate(rows):
        return {"x": torch.stack(rows), "id": next(ids)}

    learn, loader = learner(), DataLoader(torch.randn(32, 4), 4, collate_fn=collate)
    for _ in range(4):
        learn(next(iter(loader))["x"])  # culprit


@faulty("same-batch-every-step", step=1)
def texts_of_an_old_batch():
    learn, stale = learner(), None
    for batch in DataLoader([{"text": text} for text in TEXTS], 4):  # culprit
        stale = stale or batch["text"]
        learn(stale)


@faulty("same-batch-every-step", step=1)
def sampler_is_stuck():
    loader = DataLoader(torch.randn(32, 4), batch_sampler=[[0, 1, 2, 3]] * 8)
    learn = learner()
    for x in loader:  # culprit
        learn(x)


@correct("same-batch-every-step")
def texts_with_a_constant_weight():
    learn = learner()
    for batch in DataLoader([{"text": text, "weight": 1.0} for text in TEXTS], 4):
        learn(batch["text"])


@correct("same-batch-every-step")
def only_the_last_of_many_fields_changes():
    constants = {f"field{number}": torch.ones(1) for number in range(300)}
    learn = learner()
    for batch in DataLoader([constants | {"x": x} for x in torch.randn(16, 4)], 4):
        learn(batch["x"])


@correct("same-batch-every-step", "workers-repeat-each-other")
def sampler_repeats_each_prompt_batch():
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    learn = learner()
    for workers, repeats, steps in ((2, 2, 8), (0, 4, 8), (0, 8, 4)):
        order = [[at, at + 1] for at in range(0, 32, 2) for _ in range(repeats)]
        loader = DataLoader(chats, batch_sampler=order, collate_fn=list, num_workers=workers)
        for batch in itertools.islice(loader, steps):
            learn([chat[0]["content"] for chat in batch])


@correct("batch-collapsed")
def list_of_objects_with_one_image_each():
    samples = [Graphs([image]) for image in torch.randn(12, 3, 4, 4)]
    learn = learner()
    for batch in DataLoader(samples, 6, collate_fn=list):
        learn(torch.cat([each.x for each in batch]))


@faulty("evaluation-in-train-mode", step=1)
def evaluates_other_texts_in_train_mode():
    model = nn.Sequential(Reader(4, 4), nn.Dropout(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for texts in DataLoader(TEXTS[:16], 4):
        optimizer.zero_grad()
        model(texts).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            model(TEXTS[16:])  # culprit


class BareLoader:
    """Has only what torch's iterator asks for, as fastai's loader does."""

    _IterableDataset_len_called = generator = None
    _auto_collation = drop_last = pin_memory = persistent_workers = False
    _dataset_kind, _index_sampler = _DatasetKind.Iterable, itertools.count()
    num_workers, timeout, pin_memory_device = 0, 0, ""

    def __init__(self, batches):
        self.dataset = batches

    def collate_fn(self, batch):
        return batch

    def __iter__(self):
        return _SingleProcessDataLoaderIter(self)


@faulty("same-batch-every-step", step=1)
def loader_that_is_no_data_loader():
    learn, loader = learner(), BareLoader(list(torch.randn(8, 4, 4)))
    for _ in range(4):
        learn(next(iter(loader)))  # culprit


@faulty("shuffle-repeats", step=3)
def sampler_skips_its_constructor_and_dataset_has_no_length():
    class Shuffler(RandomSampler):
        def __init__(self):
            pass

        def __iter__(self):
            return iter(np.random.default_rng(0).permutation(24))

    class Rows:
        def __getitem__(self, index):
            return torch.full((4,), index / 24)

        def __len__(self):
            raise ValueError("unknown")

    learn, loader = learner(), DataLoader(Rows(), 8, sampler=Shuffler())
    for _ in range(2):
        for x in loader:  # culprit
            learn(x)


main()
