"""Checks the Triton kernel against the NumPy reference on known tensors, before it is trusted."""

import numpy as np
import torch

from ranktrace._tracer.fingerprint import accelerator, host, reference
from ranktrace._tracer.fingerprint.dtypes import dtype_name
from ranktrace._tracer.fingerprint.fused.launcher import KernelLauncher
from ranktrace._tracer.fingerprint.fused.table import RESULT_WORDS
from ranktrace._tracer.fingerprint.placement import Block, FlatSlice, Placement
from ranktrace._tracer.format.fingerprint import FINGERPRINT

_TOLERANCE = 1e-5  # relative to the norm: the fast path sums in float32


class SelfTest:
    """Queues the test on a device. The host asks for the result later, and never waits for it."""

    def __init__(self, launcher: KernelLauncher, device: torch.device) -> None:
        self._device = device
        tensors, placements = zip(*_known_tensors(), strict=True)
        rows = [
            reference.fingerprint(host.raw_view(each), at, dtype_name(each.dtype))
            for each, at in zip(tensors, placements, strict=True)
        ]
        self._expected = np.array(rows, dtype=FINGERPRINT)
        uploaded = [accelerator.start_upload(each.t(), device).t() for each in tensors]
        # The second launch is made as all later ones are, and finds what the first has left.
        for _ in range(2):
            results = torch.zeros((len(rows), RESULT_WORDS), dtype=torch.int64, device=device)
            launcher.fill(results, uploaded, placements)
        self._results = accelerator.start_download(results)
        self._done = accelerator.record_event(device)

    def is_over(self) -> bool:
        return accelerator.has_passed(self._device, self._done, self._results)

    def has_succeeded(self) -> bool:
        actual, expected = host.raw_view(self._results).view(FINGERPRINT)[:, 0], self._expected
        if any((actual[name] != expected[name]).any() for name in ("hash", "max_abs", "nonfinite")):
            return False
        with np.errstate(all="ignore"):
            errors = np.abs(actual["sketch"] - expected["sketch"]).max(axis=1)
            errors = np.maximum(errors, np.abs(actual["norm"] - expected["norm"]))
            return bool((errors <= _TOLERANCE * expected["norm"]).all())


def _known_tensors() -> list[tuple[torch.Tensor, Placement | None]]:
    """Matrices that take each of the kernel's paths. They are uploaded in column-major order."""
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
        (wave[:, :13] > 0, None),
    ]
