"""Speed and accuracy of fingerprints. Run `python benchmarks/fingerprint.py`."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from tracer.fingerprint import host, native, operators
from tracer.fingerprint.placement import Block
from tracer.fingerprint.tensors import fingerprint, is_readable

MEGABYTE = 1 << 20
Generator = np.random.Generator


def best_seconds(actions: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The actions take turns, so that a busy machine slows them all alike."""
    best = dict.fromkeys(actions, float("inf"))
    for _ in range(rounds):
        for name, action in actions.items():
            start = time.perf_counter()
            action()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def throughput(dtype: torch.dtype, megabytes: int) -> None:
    tensor = torch.randn(megabytes * MEGABYTE // dtype.itemsize).to(dtype).view(-1, 1024)
    words = host.borrow(tensor).view(np.uint64)
    # Two ways to do next to nothing with every byte; the faster one is the memory's speed.
    actions: dict[str, Callable[[], object]] = {
        "torch sum": tensor.view(torch.int64).sum,
        "numpy max": words.max,
    }
    for variant in native.variants():
        actions[f"C, {variant.name}"] = partial(host.by_kernel, [tensor], [None], variant)
    columns = Block((len(tensor), 4000), (0, 1001))
    actions["column shard"] = partial(fingerprint, [tensor], [columns])
    seconds = best_seconds(actions, rounds=30)
    read = min(seconds.pop("torch sum"), seconds.pop("numpy max"))
    slow_actions: dict[str, Callable[[], object]] = {
        "transposed": partial(fingerprint, [tensor.t()]),
        "NumPy reference": partial(host.by_reference, [tensor], [None]),
        "torch operators": partial(operators.fingerprint, tensor, None),
    }
    seconds |= best_seconds(slow_actions, rounds=2)

    print(f"\n{megabytes} MB of {dtype}")
    for name, taken in {"memory read": read, **seconds}.items():
        print(f"  {name:18}{tensor.nbytes / taken / 1e9:6.2f} GB/s {read / taken:6.0%}")


def overhead() -> None:
    count = 200
    parameters = [torch.nn.Parameter(torch.randn(4, 4)) for _ in range(count)]
    placements = [Block((8, 4), (4, 0))] * count
    actions: dict[str, Callable[[], object]] = {
        "is_readable": lambda: [is_readable(parameter) for parameter in parameters],
        "fingerprint, in one call": lambda: fingerprint(parameters).result(),
        "the same with placements": lambda: fingerprint(parameters, placements).result(),
        "fingerprint, a call each": lambda: [fingerprint([one]).result() for one in parameters],
    }
    print("\nPer tensor of 16 elements")
    for name, taken in best_seconds(actions, rounds=200).items():
        print(f"  {name:26}{taken / count * 1e6:5.1f} us")


def differences(random: Generator, rows: int, columns: int) -> dict[str, NDArray[np.float64]]:
    row, column = np.zeros((rows, 1)), np.zeros(columns)
    row[random.integers(rows)] = column[random.integers(columns)] = 1
    gaussian = random.standard_normal((rows, columns))
    return {
        "Gaussian": gaussian,
        "rank one": np.outer(gaussian[:, 0], gaussian[-1]),
        "one row": gaussian * row,
        "one column": gaussian * column,
        "constant": np.ones_like(gaussian),
        "constant column": np.ones_like(gaussian) * column,
        "one element": row * column,
    }


def accuracy(rows: int, columns: int, trials: int = 1000) -> None:
    random = np.random.default_rng(0)
    ratios: dict[str, list[float]] = {}
    for _ in range(trials):
        # Signs are fixed, so it is the place in a larger tensor that varies for a constant.
        placement = Block((1 << 31, columns), (int(random.integers(1 << 30)), 0))
        for name, difference in differences(random, rows, columns).items():
            row = fingerprint([torch.from_numpy(difference)], [placement]).result()[0]
            ratios.setdefault(name, []).append(float(np.linalg.norm(row["sketch"]) / row["norm"]))
    print(f"\nEstimated over true distance, 5th to 95th percentile, {rows} x {columns}")
    for name, values in ratios.items():
        low, high = np.percentile(values, [5, 95])
        print(f"  {name:18}{low:.2f}-{high:.2f}")


def main() -> None:
    torch.set_num_threads(1)
    for megabytes in (64, 1):
        for dtype in (torch.float32, torch.bfloat16):
            throughput(dtype, megabytes)
    overhead()
    for rows, columns in ((16, 32), (256, 256), (100, 333), (64, 4096)):
        accuracy(rows, columns)


if __name__ == "__main__":
    main()
