"""Tensors to fingerprint, the ways to do it, and what it means for two ways to agree."""

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st

from ranktrace._tracer.fingerprint import host, native, operators
from ranktrace._tracer.fingerprint.dtypes import materialised
from ranktrace._tracer.fingerprint.tensors import fingerprint
from ranktrace._tracer.format.fingerprint import FINGERPRINT

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
FLOAT8S = [
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
]
INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
OPAQUE = [torch.float4_e2m1fn_x2, torch.bits8, torch.bits16, torch.uint4]
NUMERIC = [*FLOATS, *FLOAT8S, *INTEGERS, *COMPLEX, torch.bool]

seeds = st.integers(0, 2**32)


def examples(count):
    return settings(max_examples=count, derandomize=True, database=None, deadline=None)


def row_of(tensor, placement=None):
    return fingerprint([tensor], [placement]).result()[0]


def by_reference(tensor, placement=None):
    return host.by_reference([materialised(tensor)], [placement])[0]


def by_operators(tensor, placement=None):
    return operators.fingerprint(materialised(tensor), placement).numpy().view(FINGERPRINT)[0]


def by_kernel(variant):
    return lambda tensor, placement=None: host.by_kernel(
        [materialised(tensor)], [placement], variant
    )[0]


PATHS = {
    "reference": by_reference,
    "operators": by_operators,
    **{variant.name.lower(): by_kernel(variant) for variant in native.variants()},
}


def gaussian(*shape, seed=0, dtype=torch.float32):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape)).to(dtype)


def random_bits(count, dtype, seed):
    """Any bit pattern, so NaNs, infinities, subnormals and extremes all turn up."""
    limit = 2 if dtype is torch.bool else 256
    data = np.random.default_rng(seed).integers(limit, size=(count + 1) * dtype.itemsize)
    return torch.from_numpy(data.astype(np.uint8)).view(dtype)[:count]


def assert_sketches_agree(actual, expected, norm):
    if norm > np.finfo(np.float32).max / 64:  # a bucket may or may not have overflowed
        finite = np.isfinite(actual) & np.isfinite(expected)
        actual, expected = actual[finite], expected[finite]
    error = np.linalg.norm(actual.astype(np.float64) - expected)
    assert error <= 1e-6 * norm + 32 * np.finfo(np.float32).smallest_subnormal


def assert_agree(actual, expected):
    """Within the bounds that docs/fingerprints.md gives."""
    for exact in ("hash", "max_abs", "nonfinite"):
        np.testing.assert_equal(actual[exact], expected[exact], err_msg=exact)
    np.testing.assert_allclose(actual["norm"], expected["norm"], rtol=2e-6, equal_nan=True)
    if np.isnan(expected["norm"]):
        assert np.isnan(actual["sketch"]).all()
    else:
        assert_sketches_agree(actual["sketch"], expected["sketch"], expected["norm"])


def assert_paths_agree(tensor, placement=None):
    expected = by_reference(tensor, placement)
    for name, path in PATHS.items():
        if name != "reference":
            assert_agree(path(tensor, placement), expected)
    return expected
