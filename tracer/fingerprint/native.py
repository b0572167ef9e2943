"""Loads the C kernel for CPU tensors. It uses ctypes, so one build serves every Python."""

import ctypes
import functools
import struct
from array import array
from collections.abc import Sequence
from enum import IntEnum
from itertools import chain
from pathlib import Path

from ranktrace._tracer.fingerprint.encodings import byte_values
from ranktrace._tracer.fingerprint.walk import StridedWalk
from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.format.schema import TINY_BYTES

# Equal to INTERFACE_VERSION in kernel/kernel.h, so that a stale build in a checkout is not used.
_INTERFACE_VERSION = 2


class InstructionSet(IntEnum):
    """Instruction sets, slowest first. The numbers are those of kernel/kernel.h."""

    PORTABLE = 0
    AVX2 = 1


def available() -> bool:
    """Whether the C kernel was built and loads here."""
    return _kernel() is not None


def variants() -> list[InstructionSet]:
    """The variants that this machine can run."""
    kernel = _kernel()
    return [variant for variant in InstructionSet if kernel and variant <= kernel.best_variant]


class KernelJobs:
    """A list of tensor layouts that the C kernel fingerprints in one call, without the GIL."""

    def __init__(
        self, jobs: Sequence[Sequence[int]], tiny: int, variant: InstructionSet | None = None
    ) -> None:
        """Each job holds how many numbers the tensor has, their Encoding, and its `layout`.

        Complex elements count twice, opaque ones by the byte. `tiny` of the tensors have between 1
        and TINY_BYTES bytes.
        """
        kernel = _kernel()
        assert kernel is not None
        best = kernel.best_variant if variant is None else min(variant, kernel.best_variant)
        self._run = kernel.fingerprint
        self._jobs = array("q", chain((len(jobs), best, kernel.byte_values_address), *jobs))
        self._jobs_address = self._jobs.buffer_info()[0]
        self._pack = struct.Struct(f"{len(jobs)}Q").pack
        self._rows_size = len(jobs) * FINGERPRINT.itemsize
        self._zeros = array("Q", bytes(self._rows_size + tiny * TINY_BYTES))

    def run(self, addresses: Sequence[int]) -> tuple[bytes, bytes]:
        """Return the FINGERPRINT rows of the tensors at `addresses`, and the tiny ones' padded
        bytes.
        """
        output = self._zeros[:]
        self._run(self._jobs_address, self._pack(*addresses), output.buffer_info()[0])
        both = output.tobytes()
        return both[: self._rows_size], both[self._rows_size :]


# The layout of a contiguous tensor that is its own whole.
PLAIN_LAYOUT = (0, 0, 0)


def layout(indices: StridedWalk, offsets: StridedWalk | None) -> tuple[int, ...]:
    """Return a job's indices in the whole tensor, and its offsets in memory unless it is
    contiguous.
    """
    memory = (0,) if offsets is None else _dimensions(offsets)
    return (indices.start, *_dimensions(indices), *memory)


def _dimensions(walk: StridedWalk) -> tuple[int, ...]:
    return (len(walk.sizes), *walk.sizes, *walk.strides)


class _Kernel:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.fingerprint = library.ranktrace_fingerprint
        self.fingerprint.argtypes = [ctypes.c_void_p] * 3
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
