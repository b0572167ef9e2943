"""The definition is frozen: stored traces are compared with new ones."""

import math
import struct

import numpy as np
import pytest
import torch

from ranktrace._tracer.fingerprint import reference
from ranktrace._tracer.fingerprint.placement import FlatSlice
from tests.tracer.fingerprint.support import (
    FLOAT8S,
    NUMERIC,
    OPAQUE,
    PATHS,
    gaussian,
    random_bits,
    row_of,
)

every_path = pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
G, C, MODULUS = 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 2**64


def documented_hash(data):
    """docs/fingerprints.md in Python's integers, sharing nothing with the implementations."""

    def r(z):
        high, low = divmod(z, 2**32)
        return (low * high + low * 2**32 + high) % MODULUS

    words = [int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), 8)]
    terms = (r(r(w ^ (i + 1) * G % MODULUS) ^ C) for i, w in enumerate([*words, len(data)]))
    return sum(terms) % MODULUS


def documented_sketch(values, start):
    sketch = [0] * 32
    for index, value in enumerate(values, start):
        row, lane = divmod(index, 32)
        z = (row + 1) * G % MODULUS
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % MODULUS
        z = (z ^ z >> 27) * 0x94D049BB133111EB % MODULUS
        key = z ^ z >> 31
        sketch[(lane + (key >> 59)) % 32] += -value if key >> lane & 1 else value
    return sketch


@every_path
def test_known_answers(path):
    assert path(torch.empty(0))["hash"] == 0x0952895470080326
    assert path(torch.tensor(list(b"ranktrace"), dtype=torch.uint8))["hash"] == 0xDDC0CC134F647224
    row = path(torch.arange(100.0))
    assert row["hash"] == 0xECD0353B800389CC
    assert (row["norm"], row["max_abs"], row["nonfinite"]) == (math.sqrt(328350), 99, 0)
    assert row["sketch"][:8].tolist() == [-14, -220, -212, -20, 5, 22, -23, 118]
    far = path(torch.arange(100.0), FlatSlice((2**41,), 2**40 + 5))
    assert far["sketch"][:8].tolist() == [143, -112, 113, 48, 115, -50, -51, 118]


@every_path
def test_hash_is_as_documented_for_every_tail(path):
    for length in [*range(18), 127, 128, 129, 2047, 2048, 2057]:
        data = random_bits(length, torch.uint8, seed=length)
        assert path(data)["hash"] == documented_hash(bytes(data.tolist()))


@every_path
@pytest.mark.parametrize("start", [0, 31, 2**32 - 40, 2**37 + 3, 2**62])
def test_sketch_is_as_documented(path, start):
    row = path(torch.arange(200.0), FlatSlice((2**63 - 1,), start))
    assert row["sketch"].tolist() == documented_sketch(range(200), start)


def test_sparse_hash_is_as_documented():
    sparse = torch.tensor([[0.0, 1.5, 0.0], [0.0, 0.0, -2.0]]).to_sparse()
    assert row_of(sparse)["hash"] == documented_hash(struct.pack("<3q2f", 6, 1, 5, 1.5, -2.0))


@pytest.mark.parametrize("dtype", NUMERIC, ids=str)
def test_numbers_are_those_that_torch_sees(dtype):
    tensor = random_bits(32 // (1 + dtype.is_complex), dtype, seed=1)
    values = (torch.view_as_real(tensor) if dtype.is_complex else tensor).double().flatten()
    finite = values.nan_to_num(0, 0, 0).tolist()
    row = row_of(tensor)
    assert row["nonfinite"] == (~values.isfinite()).sum()
    assert row["max_abs"] == max(map(abs, finite))
    assert row["norm"] == pytest.approx(math.hypot(*finite), rel=2e-6)
    assert row["sketch"].tolist() == torch.tensor(documented_sketch(finite, 0)).float().tolist()


@every_path
@pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
def test_every_float8_is_read_as_torch_reads_it(path, dtype):
    for row in torch.arange(256, dtype=torch.uint8).view(dtype).view(8, 32):
        values = row.double()
        fingerprint = path(row)
        assert fingerprint["nonfinite"] == (~values.isfinite()).sum()
        expected = documented_sketch(values.nan_to_num(0, 0, 0).tolist(), 0)
        assert fingerprint["sketch"].tolist() == expected


@every_path
@pytest.mark.parametrize("dtype", OPAQUE, ids=str)
def test_opaque_dtypes_have_a_hash_only(path, dtype):
    tensor = random_bits(21, dtype, seed=2)
    row = path(tensor)
    assert row["hash"] == documented_hash(bytes(tensor.view(torch.uint8).tolist()))
    assert np.isnan([row["norm"], row["max_abs"], *row["sketch"]]).all()
    assert row["nonfinite"] == 0


@every_path
@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        *((torch.float32, size) for size in (1e38, 1e19, 7e16, 6e-14, 1e-20, 1e-30, 1e-44)),
        *((torch.bfloat16, size) for size in (1e38, 1e-30)),
        *((torch.float16, size) for size in (6e4, 1e-7)),
        *((torch.float64, size) for size in (1e305, 1e160, 1e-160, 1e-305)),
    ],
)
def test_norm_neither_overflows_nor_underflows(path, dtype, size):
    tensor = torch.full((10_000,), size, dtype=dtype)
    assert path(tensor)["norm"] == pytest.approx(100 * tensor[0].item(), rel=2e-6, abs=0)


@every_path
def test_nonfinite_elements_are_counted_and_left_out(path):
    clean = gaussian(5000)
    clean[[0, 2500, 4999]] = 0
    spoilt = clean.clone()
    spoilt[[0, 2500, 4999]] = torch.tensor([math.inf, math.nan, -math.inf])
    row, expected = path(spoilt), path(clean)
    assert row["nonfinite"] == 3
    assert row["max_abs"] == expected["max_abs"]
    assert row["norm"] == pytest.approx(expected["norm"], rel=2e-6)
    np.testing.assert_allclose(row["sketch"], expected["sketch"], atol=1e-6 * row["norm"])


def distinct_hashes(tensors):
    return len({int(row_of(tensor)["hash"]) for tensor in tensors})


@pytest.mark.parametrize("base", [torch.zeros(37), gaussian(37)], ids=["zeros", "gaussian"])
def test_every_bit_changes_the_hash(base):
    flips = np.packbits(np.eye(37 * 32 + 1, 37 * 32, dtype=np.uint8), axis=1)
    assert distinct_hashes(base.view(torch.uint8) ^ torch.from_numpy(flips)) == len(flips)


WORDS = 1 << 18
LARGE = {
    "zeros": lambda: torch.zeros(2 * WORDS),
    "ones": lambda: torch.ones(2 * WORDS),
    "gaussian": lambda: gaussian(2 * WORDS),
    "bfloat16": lambda: gaussian(4 * WORDS, dtype=torch.bfloat16),
    "counting": lambda: torch.arange(WORDS),
}


@pytest.mark.parametrize("make", LARGE.values(), ids=LARGE)
def test_no_two_flips_in_a_large_tensor_cancel_or_collide(make):
    # The hash is a sum over words, so one sort of the changes tries every pair of flips.
    words = make().view(torch.uint8).numpy().view(np.uint64)
    terms = reference.hash_terms(words, 0)
    flips = [np.uint64(1 << bit) for bit in (0, 15, 30, 31, 32, 47, 62, 63)]
    changes = np.concatenate([reference.hash_terms(words ^ flip, 0) - terms for flip in flips])
    magnitudes = np.sort(np.minimum(changes, -changes))
    assert magnitudes[0] > 0
    assert np.diff(magnitudes).all()


def test_swaps_and_pairs_of_sign_flips_change_the_hash():
    base = gaussian(40).numpy()
    variants = [base, -base]
    for pair in np.transpose(np.triu_indices(40, 1)):
        swapped, negated = base.copy(), base.copy()
        swapped[pair] = base[pair[::-1]]
        negated[pair] *= -1
        variants += [swapped, negated]
    assert distinct_hashes(map(torch.from_numpy, variants)) == len(variants)


def test_length_changes_the_hash():
    assert distinct_hashes(torch.zeros(length, dtype=torch.uint8) for length in range(300)) == 300


def test_reference_takes_numpy_arrays():
    tensor = gaussian(30, 40)
    assert reference.fingerprint(tensor.numpy().T)["hash"] == row_of(tensor.t())["hash"]
