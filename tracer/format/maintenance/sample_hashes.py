"""Hides the hashes of single samples in a copy of a trace, for `trace pack`.

The hash of an id, a label or a short sample can be inverted, or found by trying. Rules only ask
which hashes of one run are equal, so a copy gets hashes of them under a key that is never stored.
"""

import os
from collections.abc import Iterator
from hashlib import blake2b

import numpy as np

from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.sample_statistics import LABEL_BITS
from ranktrace._tracer.format.vocabulary import Role

_KEY_BYTES = 32
_LABEL_MASK = (1 << LABEL_BITS) - 1


class SampleHashHider:
    """Gives tables of a trace with other hashes. Use one for a run, so equal samples stay equal."""

    def __init__(self) -> None:
        self._key = os.urandom(_KEY_BYTES)

    def readings(self, file: TraceFile) -> Iterator[np.ndarray]:
        """Yield the blocks of `readings`. The rollup of a few samples can be found by trying."""
        for stored in file.tables.blocks("readings"):
            block = stored.copy()
            of_samples = _are_of_samples(file, block)
            rollups = block["rollup"][of_samples].tolist()
            block["rollup"][of_samples] = [self._keyed(each, b"rollup") for each in rollups]
            yield block

    def fingerprints(self, file: TraceFile) -> Iterator[np.ndarray]:
        """Yield the blocks of `fingerprints`. A row that lost its reading may be a sample's too."""
        is_kept = _rows_of_other_roles(file)
        start = 0
        for stored in file.tables.blocks("fingerprints"):
            block = stored.copy()
            is_hidden = ~is_kept[start : start + len(block)] & (block["hash"] != 0)
            block["hash"][is_hidden] = list(map(self._hidden, block["hash"][is_hidden].tolist()))
            start += len(block)
            yield block

    def _hidden(self, value: int) -> int:
        """The labels' bits depend on the sample too, so they do not show which share a label."""
        sample = self._keyed(value >> LABEL_BITS, b"sample")
        return (sample & ~_LABEL_MASK) | (self._keyed(value, b"label") & _LABEL_MASK)

    def _keyed(self, value: int, purpose: bytes) -> int:
        hasher = blake2b(value.to_bytes(8, "little"), digest_size=8, key=self._key, person=purpose)
        return int.from_bytes(hasher.digest(), "little")


def _are_of_samples(file: TraceFile, readings: np.ndarray) -> np.ndarray:
    roles = np.unique(readings["role"]).tolist()
    return np.isin(readings["role"], [row for row in roles if file.text(row) == Role.SAMPLE_HASH])


def _rows_of_other_roles(file: TraceFile) -> np.ndarray:
    """Return for each row of `fingerprints` whether a reading of anything but samples has it."""
    tables = file.tables
    tensors = np.zeros(tables.length("tensors"), bool)
    for block in tables.blocks("readings"):
        others = block[~_are_of_samples(file, block)]
        for first, count in zip(others["first"].tolist(), others["count"].tolist(), strict=True):
            tensors[first : first + count] = True
    fingerprints = np.zeros(tables.length("fingerprints"), bool)
    start = 0
    for block in tables.blocks("tensors"):
        rows = block["fingerprint"][tensors[start : start + len(block)]]
        fingerprints[rows[rows < len(fingerprints)]] = True
        start += len(block)
    return fingerprints
