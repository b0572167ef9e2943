"""Checks the Triton kernel against the NumPy reference on known tensors, before it is trusted."""

import numpy as np
import torch

from ranktrace._tracer.fingerprint import accelerator, host, reference, ring
from ranktrace._tracer.fingerprint.dtypes import dtype_name
from ranktrace._tracer.fingerprint.fused import table
from ranktrace._tracer.fingerprint.fused.launcher import KernelLauncher, upload
from ranktrace._tracer.fingerprint.placement import Block, FlatSlice, Placement
from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.format.schema import TINY_BYTES

_TOLERANCE = 1e-5  # relative to the norm: the fast path sums in float32


class SelfTest:
    """Queues the test on a device. The host asks for the result later, and never waits for it."""

    def __init__(self, launcher: KernelLauncher, device: torch.device) -> None:
        tensors, placements = zip(*_known_tensors(), strict=True)
        rows = [
            reference.fingerprint(host.raw_view(each), at, dtype_name(each.dtype))
            for each, at in zip(tensors, placements, strict=True)
        ]
        self._expected = np.array(rows, dtype=FINGERPRINT)
        self._expected_value = host.padded_value(tensors[-1])
        uploaded = accelerator.outside_memory_pools(
            device, lambda: [_in_column_major_order(each, device) for each in tensors]
        )
        pairs = zip(uploaded, placements, strict=True)
        forms = [(each.dtype, each.shape, each.stride(), placement) for each, placement in pairs]
        launches, _ = table.plan(forms, {len(forms) - 1: self._expected.nbytes})
        # The second launch is made as all later ones are, and finds what the first has left.
        for _ in range(2):
            self._results = ring.the_ring.reserve(device, self._expected.nbytes + TINY_BYTES)
            launcher.fill(self._results, accelerator.current_stream(device), launches, uploaded)
        # Not the kernel's own arrival word, since that is on trial too.
        self._end = ring.the_ring.reserve(device, 0)
        self._end.seal()

    def is_over(self) -> bool:
        return self._end.has_arrived()

    def has_succeeded(self) -> bool:
        contents = self._results.contents if self._results.has_arrived() else None
        if contents is None or contents[-TINY_BYTES:] != self._expected_value:
            return False
        actual, expected = np.frombuffer(contents[:-TINY_BYTES], FINGERPRINT), self._expected
        if any((actual[name] != expected[name]).any() for name in ("hash", "max_abs", "nonfinite")):
            return False
        with np.errstate(all="ignore"):
            errors = np.abs(actual["sketch"] - expected["sketch"]).max(axis=1)
            errors = np.maximum(errors, np.abs(actual["norm"] - expected["norm"]))
            return bool((errors <= _TOLERANCE * expected["norm"]).all())


def _in_column_major_order(matrix: torch.Tensor, device: torch.device) -> torch.Tensor:
    transposed = torch.empty(matrix.shape[::-1], dtype=matrix.dtype, device=device)
    upload(transposed, matrix.t())
    return transposed.t()


def _known_tensors() -> list[tuple[torch.Tensor, Placement | None]]:
    """Matrices that take each of the kernel's paths. The last is tiny, and is read by value too."""
    wave = torch.from_numpy(100 * np.sin(np.arange(33_003.0) ** 2))[None]
    with_nan = wave[:, :8192].float()
    with_nan[0, 5] = torch.nan
    return [
        (wave.float(), None),
        (wave[:, :8192].bfloat16(), FlatSlice((2**41,), 2**40)),
        (wave[:, :8200].half(), None),
        (with_nan, None),
        (wave[0, :315].reshape(7, 45), Block((10, 100), (2, 33))),
        (wave[:, :50].long(), None),
        (wave[:, :300].to(torch.float8_e4m3fn), None),
        (wave[:, :13] > 0, None),
    ]
