"""Computes hashes and statistics of samples on the host. The first axis always counts samples.

`format/sample_statistics.py` says what the statistics are.
"""

import math
from collections.abc import Sequence

import numpy as np

from ranktrace._tracer.format.sample_statistics import MAX_CHANNELS, OverallStatistics

_MAX_ELEMENTS_PER_SAMPLE = 1024
_MAX_SORTED_ELEMENTS = 4096
_PRIME_STRIDES = (1, 7, 31, 127, 257)  # so that none meets only one channel or column
_TAIL_SHARE = 0.02
_FLOAT32_MAX = float(np.finfo(np.float32).max)

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)
_HALF_WORD = np.uint64(32)


def thinning(
    shape: Sequence[int], is_floating: bool, most: int = _MAX_ELEMENTS_PER_SAMPLE
) -> tuple[slice, ...]:
    """Return the index that takes at most `most` elements of a sample, from all channels."""
    if len(shape) == 1 and not is_floating:
        return (slice(most),)  # the start of a text does not depend on its padding
    strides = [1] * len(shape)
    sizes = list(shape)
    while math.prod(sizes) > most:
        longest = sizes.index(max(sizes))
        strides[longest] *= 2
        sizes[longest] = -(-shape[longest] // strides[longest])
    return tuple([slice(None, None, stride) for stride in strides])


def sample_hashes(samples: np.ndarray) -> np.ndarray:
    """Return a hash of each sample. It does not depend on the length of a padding at the end."""
    rows = samples.reshape(len(samples), -1)
    if rows.dtype.kind == "f":
        with np.errstate(all="ignore"):
            words = rows.astype(np.float32).view(np.uint32).astype(np.uint64)
    else:
        words = rows.astype(np.int64).view(np.uint64)
    positions = np.arange(1, words.shape[1] + 1, dtype=np.uint64)
    terms = _mix(words + positions * _GOLDEN_RATIO)

    # Of the equal elements at the end, only the first counts.
    differs = words != words[:, -1:]
    run_lengths = np.where(differs.any(axis=1), differs[:, ::-1].argmax(axis=1), words.shape[1])
    is_counted = np.arange(words.shape[1]) <= (words.shape[1] - run_lengths)[:, None]
    hashes: np.ndarray = (terms * is_counted).sum(axis=1, dtype=np.uint64)
    return hashes


def joint_hashes(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Return one hash for each sample, from the hashes of its parts."""
    hashes = np.zeros(len(parts[0]), np.uint64)
    for part in parts:
        hashes = _mix(hashes + _GOLDEN_RATIO + part)
    return hashes


def channel_count(shape: Sequence[int]) -> int:
    """Return how many channels or features of a sample get statistics of their own."""
    axis = _channel_axis(shape)
    return 0 if axis is None else min(shape[axis], MAX_CHANNELS)


def statistics(samples: np.ndarray) -> dict[str, np.ndarray]:
    """Return `overall`, and `means` and `deviations` if the samples have channels."""
    with np.errstate(all="ignore"):
        values = _finite(samples)
        results = {"overall": np.array(_overall(values.reshape(len(values), -1)))}
        axis = _channel_axis(values.shape[1:])
        if axis is not None:
            channels = np.moveaxis(values, axis + 1, 0)[:MAX_CHANNELS]
            channels = channels.reshape(len(channels), -1)
            results["means"] = channels.mean(axis=1)
            results["deviations"] = channels.std(axis=1)
        return {name: _as_float32(result) for name, result in results.items()}


def deviations_from_mean(samples: np.ndarray) -> np.ndarray:
    """Return the samples less their mean. A shift leaves that as it is, and a scale parallel."""
    with np.errstate(all="ignore"):
        values = _finite(samples)
        return _as_float32(values - values.mean(axis=0))


def _overall(rows: np.ndarray) -> OverallStatistics:
    stride = _PRIME_STRIDES[-1]
    for prime in reversed(_PRIME_STRIDES):
        if rows.size <= prime * _MAX_SORTED_ELEMENTS:
            stride = prime
    ordered = np.sort(rows.ravel()[::stride])
    tail = int(_TAIL_SHARE * len(ordered))
    variance_within = float(rows.var(axis=1).mean())
    means = rows.mean(axis=1)
    return OverallStatistics(
        mean=float(means.mean()),
        deviation=math.sqrt(variance_within + means.var()),
        deviation_within=math.sqrt(variance_within),
        least=float(ordered[0]),
        low=float(ordered[tail]),
        high=float(ordered[-1 - tail]),
        greatest=float(ordered[-1]),
        distinct=float(1 + np.count_nonzero(ordered[1:] != ordered[:-1])),
        examined=len(ordered),
        samples=len(rows),
    )


def _channel_axis(shape: Sequence[int]) -> int | None:
    """Return the axis of a vector's features, or the shorter of a sample's first and last axes."""
    if len(shape) <= 1:
        return 0 if shape else None
    axis = 0 if shape[0] <= shape[-1] else len(shape) - 1
    return axis if shape[axis] <= MAX_CHANNELS else None


def _finite(samples: np.ndarray) -> np.ndarray:
    values = samples.astype(np.float64)
    values[~np.isfinite(values)] = 0
    return values


def _as_float32(values: np.ndarray) -> np.ndarray:
    """Round without overflow, since an infinity in a trace is taken for one of the program's."""
    rounded: np.ndarray = _finite(values).clip(-_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32)
    return rounded


def _mix(words: np.ndarray) -> np.ndarray:
    words = (words ^ (words >> _HALF_WORD)) * _MULTIPLIER
    mixed: np.ndarray = words ^ (words >> _HALF_WORD)
    return mixed
