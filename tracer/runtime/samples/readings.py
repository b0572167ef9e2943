"""Turns the hashes and statistics of samples into readings, at once or when a device is done."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from ranktrace._tracer.fingerprint import host
from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.format.schema import TINY_BYTES
from ranktrace._tracer.format.writing.reading_header import ReadingHeader
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows
from ranktrace._tracer.runtime.tensors.host_copies import HostCopies
from ranktrace._tracer.torch_private.tensors import operators_unobserved

_FLOAT32_BYTES = 4


class DerivedRows(FingerprintRows):
    """Fingerprints that are computed on the host, from copies that a device is still sending."""

    __slots__ = ("_copies", "_derive")

    def __init__(
        self, heading: ReadingHeader, copies: HostCopies, derive: Callable[[], FingerprintRows]
    ) -> None:
        super().__init__(heading, b"", b"")
        self.is_on_host = False
        self._copies = copies
        self._derive = derive

    def ready(self) -> bool:
        return self._copies.ready()

    def result(self) -> tuple[bytes, bytes]:
        return self._derive().result()


@functools.lru_cache(64)
def heading_of_hashes(count: int) -> ReadingHeader:
    """Describe a reading of one hash for each of `count` samples."""
    return ReadingHeader([(str(number), "{}") for number in range(count)])


def heading_of_arrays(shapes: Mapping[str, Sequence[int]]) -> ReadingHeader:
    """Describe a reading of float32 arrays that have yet to be computed."""
    tensors = []
    tiny = []
    for position, (name, shape) in enumerate(shapes.items()):
        layout = {"dtype": "float32", "shape": list(shape)}
        tensors.append((name, json.dumps(layout, separators=(",", ":"))))
        if 0 < np.prod(shape) * _FLOAT32_BYTES <= TINY_BYTES:
            tiny.append(position)
    return ReadingHeader(tensors, tiny=tiny)


def rows_of_sample_hashes(hashes: np.ndarray) -> FingerprintRows:
    """Return fingerprints that hold these hashes and nothing else."""
    rows = np.zeros(len(hashes), FINGERPRINT)
    rows["hash"] = hashes
    return FingerprintRows(heading_of_hashes(len(hashes)), rows.tobytes(), b"")


def rows_of_arrays(arrays: Mapping[str, np.ndarray]) -> FingerprintRows:
    """Return the fingerprints of float32 arrays of our own, with the values of the tiny ones."""
    heading = heading_of_arrays({name: array.shape for name, array in arrays.items()})
    with operators_unobserved():
        tensors = [torch.from_numpy(array) for array in arrays.values()]
        rows = host.fingerprint(tensors, [None] * len(tensors))
        values = [host.padded_value(tensors[position]) for position in heading.tiny]
    return FingerprintRows(heading, rows.tobytes(), b"".join(values))
