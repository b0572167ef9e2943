"""Does unusual things with and without the recorder, and prints what came of each."""

import contextlib
import gc
import json
import time
import tracemalloc
import weakref

import numpy as np
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import ConcatDataset, DataLoader, Dataset, TensorDataset

import ranktrace

MEGABYTE = 1 << 20
# Made before any recording, as a library's table is.
HANDLED = {torch.Tensor.add_, torch.Tensor.copy_, torch.Tensor.data.__get__}


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("scratch", torch.empty(2))  # so the recorder watches for writes

    def forward(self, inputs):
        return super().forward(inputs) * self.bias.data


class Zeros(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, _index):
        return torch.zeros(4)


class Position:
    def __init__(self, mode):
        self.tokens = np.memmap("tokens.bin", np.float32, mode)

    def __getstate__(self):
        return {"position": 3}


def steps(model, count, batch=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(count):
        optimizer.zero_grad()
        model(torch.ones(8, 4) if batch is None else batch.clone()).sum().backward()
        optimizer.step()
        yield


def stays_within_a_few_megabytes(function):
    tracemalloc.start()
    function()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak < 8 * MEGABYTE


def torch_function_tables():
    handled = []

    class Counting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            handled.append(function in HANDLED)
            return super().__torch_function__(function, types, args, kwargs or {})

    model, tensor = Scaled(), torch.zeros(1).as_subclass(Counting)
    _alias = model.state_dict()
    results = []
    for _ in steps(model, 3):
        handled.clear()  # a snapshot asks the program's tensors for their sizes
        tensor.add_(1).copy_(tensor.data)
        results += handled
    return results


def compilations():
    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, _types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))

    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    @torch.compile(backend=backend, fullgraph=True)
    def follow(average, weight):
        torch.Tensor.lerp_(average, weight, 0.1)
        return average.data + 1

    torch.compiler.reset()
    model, average = Scaled(), torch.zeros(2, 4).as_subclass(Subclass)
    weight = model.weight.detach()
    for _ in steps(torch.compile(model, backend=backend, fullgraph=True), 13):
        follow(average, weight)
    return len(graphs)


def swapped_batches():
    current, following = torch.zeros(8, 4), torch.ones(8, 4)
    for _ in steps(nn.Linear(4, 2), 5, current):
        torch.utils.swap_tensors(current, following)
    return current.sum().item()


def replaced_weights():
    class Shard(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.empty(100, 10))
            self.whole = StorageWeakRef(self.weight.untyped_storage())
            self.weight.data = torch.zeros(10, 10)

    class Sharded(nn.Module):
        def __init__(self):
            super().__init__()
            self.freed = [Shard().whole.expired() for _ in range(3)]

    return Sharded().freed


def saved_memory_map():
    with open("tokens.bin", "wb") as file:
        file.truncate(32 * MEGABYTE)
    list(steps(nn.Linear(4, 2), 1))
    state = [Position("r"), Position("r+"), torch.ones(3)]
    return stays_within_a_few_megabytes(lambda: torch.save(state, "position.pt"))


def shards_with_a_parent():
    whole = ConcatDataset([Zeros() for _ in range(200)])
    for shard in whole.datasets:
        shard.parent = whole
    start = time.process_time()
    DataLoader(whole)
    return time.process_time() - start < 2


def long_texts():
    dataset = Zeros()
    dataset.text = "a" * 16 * MEGABYTE
    dataset.files = [bytes(16 * MEGABYTE), bytearray(16 * MEGABYTE), dataset.text, "b"]
    return stays_within_a_few_megabytes(lambda: list(DataLoader(dataset, 2)))


def dataset_with_its_iterator():
    dataset = Zeros()
    dataset.iterator = iter(DataLoader(dataset))
    next(dataset.iterator)
    reference = weakref.ref(dataset)
    del dataset
    gc.collect()
    return reference() is None


def private_data():
    user, token = "@".join(["alice", "corp.example"]), "_".join(["hf", "aB3dE5gH7jK9mN1p" * 2])
    by_user = {user: torch.ones(8, 4), token: torch.ones(8, 4)}
    model = nn.Linear(4, 2)
    for _ in steps(model, 3):
        pass
    state = {"model": model.state_dict(), "users": by_user, 7_654_321: torch.ones(3)}
    torch.save(state | {"salary": 91234.5 + len(by_user), user: 0, token: 0}, "users.pt")

    ids, table = torch.arange(100) * 977 + 13, nn.Embedding(100_000, 1)
    loader = DataLoader(TensorDataset(ids, ids % 2), 100)
    for _ in range(2):
        for batch, _labels in loader:
            table(batch).sum().backward()


CASES = [
    torch_function_tables,
    compilations,
    swapped_batches,
    replaced_weights,
    saved_memory_map,
    shards_with_a_parent,
    long_texts,
    dataset_with_its_iterator,
    private_data,
]
results = {}
for case in CASES:
    for context in contextlib.nullcontext(), ranktrace.record(case.__name__):
        gc.freeze()  # or each recording would search all that the imports have made
        with context:
            results.setdefault(case.__name__, []).append(case())
            list(steps(nn.Linear(4, 2), 1))  # a trace is opened only if there is training
print(json.dumps(results))
