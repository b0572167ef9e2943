"""The C kernel, loaded with ctypes so that any Python can use what another one built."""

import ctypes
import functools
from array import array
from enum import IntEnum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..format.fingerprint import FINGERPRINT
from .encodings import byte_values
from .walk import Walk

# Equal to INTERFACE_VERSION in kernel/kernel.h, so that a stale build in a checkout is not used.
_INTERFACE_VERSION = 1


class Variant(IntEnum):
    """Instruction sets, slowest first. The numbers are those of kernel/kernel.h."""

    PORTABLE = 0
    AVX2 = 1


def available() -> bool:
    """Whether the C kernel was built and loads here."""
    return _kernel() is not None


def variants() -> list[Variant]:
    """The variants that this machine can run."""
    kernel = _kernel()
    return [variant for variant in Variant if kernel and variant <= kernel.best_variant]


def run(jobs: list[int], count: int, variant: Variant | None = None) -> NDArray[np.void]:
    """Fingerprint `count` tensors in one call, without the GIL.

    `jobs` holds, for one tensor after the other: the address of its first number, how many numbers
    it has, their Encoding, and its `layout`. Complex elements count twice, opaque ones by the byte.
    """
    kernel = _kernel()
    assert kernel is not None
    packed = array("q", jobs)
    rows = np.empty(count, dtype=FINGERPRINT)
    if count:
        kernel.fingerprint(
            packed.buffer_info()[0],
            count,
            kernel.byte_values_address,
            kernel.best_variant if variant is None else min(variant, kernel.best_variant),
            ctypes.byref(ctypes.c_char.from_buffer(rows.data)),
        )
    return rows


# The layout of a contiguous tensor that is its own whole.
PLAIN_LAYOUT = (0, 0, 0)


def layout(indices: Walk, offsets: Walk | None) -> tuple[int, ...]:
    """A job's indices in the whole tensor, and its offsets in memory unless it is contiguous."""
    memory = (0,) if offsets is None else _dimensions(offsets)
    return (indices.start, *_dimensions(indices), *memory)


def _dimensions(walk: Walk) -> tuple[int, ...]:
    return (len(walk.sizes), *walk.sizes, *walk.strides)


class _Kernel:
    def __init__(self, library: ctypes.CDLL) -> None:
        pointer, integer = ctypes.c_void_p, ctypes.c_int64
        self.fingerprint = library.ranktrace_fingerprint
        self.fingerprint.argtypes = [pointer, integer, pointer, integer, pointer]
        self.fingerprint.restype = None
        self.best_variant: int = library.ranktrace_best_variant()
        self._byte_values = byte_values()
        self.byte_values_address = self._byte_values.ctypes.data


@functools.cache
def _kernel() -> _Kernel | None:
    for path in sorted(Path(__file__).parent.glob("_kernel*.so")):
        try:
            library = ctypes.CDLL(str(path))
            if library.ranktrace_interface_version() == _INTERFACE_VERSION:
                return _Kernel(library)
        except (OSError, AttributeError):  # built for another machine, or not ours
            continue
    return None
