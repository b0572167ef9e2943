"""Speed and accuracy of fingerprints. Run `python benchmarks/fingerprint.py`."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from ranktrace._tracer.fingerprint import host, native, operators
from ranktrace._tracer.fingerprint.fused.choice import choice_for, decisions
from ranktrace._tracer.fingerprint.placement import Block
from ranktrace._tracer.fingerprint.tensors import fingerprint, is_readable
from ranktrace._tracer.runtime.tensors.fingerprints import take_fingerprints
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList

MEGABYTE = 1 << 20
Generator = np.random.Generator
Tensors = list[torch.Tensor]


def best_seconds(
    actions: dict[str, Callable[[], object]],
    rounds: int,
    between: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """The actions take turns, so that a busy machine slows them all alike."""
    best = dict.fromkeys(actions, float("inf"))
    for _ in range(rounds):
        for name, action in actions.items():
            between()
            start = time.perf_counter()
            action()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def throughput(dtype: torch.dtype, megabytes: int) -> None:
    tensor = torch.randn(megabytes * MEGABYTE // dtype.itemsize).to(dtype).view(-1, 1024)
    words = host.raw_view(tensor).view(np.uint64)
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
    show(tensor, read, seconds)


def show(tensor: torch.Tensor, read: float, seconds: dict[str, float]) -> None:
    print(f"\n{tensor.nbytes // MEGABYTE} MB of {tensor.dtype}")
    for name, taken in {"memory read": read, **seconds}.items():
        print(f"  {name:18}{tensor.nbytes / taken / 1e9:8.2f} GB/s {read / taken:6.0%}")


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


def device_seconds(action: Callable[[Tensors], object], inputs: list[Tensors]) -> float:
    """The median on the GPU's clock. The calls are queued while it sleeps, and so leave no gaps."""
    for each in inputs:
        action(each)
    times = []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(50_000_000)
        start.record()
        for each in inputs:
            action(each)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / len(inputs))
    return statistics.median(times)


def device_throughput(device: torch.device, dtype: torch.dtype, megabytes: int) -> None:
    """Tensors take turns, so that none is found in the GPU's cache."""
    rows = megabytes * MEGABYTE // dtype.itemsize // 1024
    count = max(2, 512 // megabytes)
    inputs = [[torch.randn(rows, 1024, device=device, dtype=dtype)] for _ in range(count)]
    columns = Block((rows, 4000), (0, 1001))
    actions: dict[str, Callable[[Tensors], object]] = {
        "torch sum": lambda one: one[0].view(torch.float32).sum(),
        "torch max": lambda one: one[0].view(torch.int32).max(),
        "Triton": fingerprint,
        "column shard": lambda one: fingerprint(one, [columns]),
        "misaligned": lambda one: fingerprint([one[0].view(-1)[1:]]),
        "transposed": lambda one: fingerprint([one[0].t()]),
        "as float8": lambda one: fingerprint([one[0].view(torch.float8_e4m3fn)]),
    }
    seconds = {name: device_seconds(action, inputs) for name, action in actions.items()}
    read = min(seconds.pop("torch sum"), seconds.pop("torch max"))
    by_operators = device_seconds(lambda one: operators.fingerprint(one[0], None), inputs[:1])
    show(inputs[0][0], read, seconds | {"torch operators": by_operators})


def device_overhead(device: torch.device) -> None:
    width = 768
    layer = [(width,)] * 6 + [(3 * width, width), (3 * width,), (width, width)]
    layer += [(4 * width, width), (4 * width,), (width, 4 * width)]
    shapes = [(50304, width), (1024, width), *layer * 12, (width,), (width,)]
    parameters = [torch.randn(shape, device=device) for shape in shapes]
    print(f"\nThe {len(parameters)} parameters of GPT-2, in float32")
    print(f"  on the device, in one call {device_seconds(fingerprint, [parameters]) * 1e6:8.0f} us")
    named = [NamedTensor(str(number), tensor) for number, tensor in enumerate(parameters)]
    whole, singles = TensorList.of(named), [TensorList.of([one]) for one in named]
    actions: dict[str, Callable[[], object]] = {  # as the recorder reads them
        "in one call": lambda: take_fingerprints(whole),
        "a call each": lambda: [take_fingerprints(one) for one in singles],
    }
    for name, taken in best_seconds(actions, rounds=30, between=torch.cuda.synchronize).items():
        print(f"  on the host, {name:14}{taken * 1e6:8.0f} us")


def measure_device(device: torch.device) -> None:
    began = time.perf_counter()
    choice = choice_for(device)
    torch.cuda.synchronize()
    if not choice.trusted_launcher():
        sys.exit(f"the Triton kernel is not in use: {list(decisions)}")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"The kernel was compiled or loaded, and tried, in {time.perf_counter() - began:.1f} s")
    for megabytes in (64, 1024):
        for dtype in (torch.float32, torch.bfloat16):
            device_throughput(device, dtype, megabytes)
    device_overhead(device)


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    torch.set_num_threads(1)
    if parser.parse_args().device == "cuda":
        if not torch.cuda.is_available():
            parser.error("torch finds no GPU")
        measure_device(torch.device("cuda", torch.cuda.current_device()))
        return
    for megabytes in (64, 1):
        for dtype in (torch.float32, torch.bfloat16):
            throughput(dtype, megabytes)
    overhead()
    for rows, columns in ((16, 32), (256, 256), (100, 333), (64, 4096)):
        accuracy(rows, columns)


if __name__ == "__main__":
    main()
