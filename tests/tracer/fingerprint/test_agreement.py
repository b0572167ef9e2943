"""The C kernel's variants, the NumPy reference and the torch operators give one answer."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ranktrace._tracer.fingerprint import native, operators
from ranktrace._tracer.fingerprint.placement import Block, FlatSlice
from ranktrace._tracer.fingerprint.tensors import fingerprint
from tests.tracer.fingerprint.support import (
    FLOATS,
    NUMERIC,
    OPAQUE,
    assert_agree,
    assert_paths_agree,
    by_operators,
    by_reference,
    examples,
    gaussian,
    random_bits,
    row_of,
    seeds,
)

# Around the kernel's rows and blocks, and the reference's chunks.
counts = st.integers(0, 100) | st.builds(
    sum, st.tuples(st.sampled_from([2048, 4096, 8192]), st.integers(-40, 40))
)
shapes = st.lists(st.sampled_from([1, 2, 3, 7, 32, 45]), max_size=4).filter(
    lambda shape: math.prod(shape) < 8000
)


@st.composite
def placements(draw, shape):
    margin = st.sampled_from([0, 0, 1, 5, 32, 1000])
    offsets = tuple(draw(margin) for _ in shape)
    whole = tuple(at + size + draw(margin) for at, size in zip(offsets, shape, strict=True))
    start = draw(st.integers(0, 2**40))
    return draw(st.sampled_from([Block(whole, offsets), FlatSlice((2**41,), start), None]))


@st.composite
def views(draw):
    """Any shape over any strides: permuted, sliced, expanded or overlapping."""
    shape = draw(shapes)
    strides = [draw(st.sampled_from([0, 1, 1, 2, 3, 45, 64])) for _ in shape]
    offset = draw(st.integers(0, 9))
    extent = offset + 1 + sum(size * stride for size, stride in zip(shape, strides, strict=True))
    dtype = draw(st.sampled_from(FLOATS) | st.sampled_from([*NUMERIC, *OPAQUE]))
    if dtype in FLOATS:
        memory = gaussian(extent, seed=draw(seeds), dtype=dtype)
    else:
        memory = random_bits(extent, dtype, draw(seeds))
    return memory.as_strided(shape, strides, offset)


def test_the_kernel_is_among_the_paths_compared():
    assert native.available(), "build it: python setup.py build_ext --inplace"


@pytest.mark.parametrize("dtype", [*NUMERIC, *OPAQUE], ids=str)
@examples(6)
@given(count=counts, seed=seeds)
def test_any_bits(dtype, count, seed):
    assert_paths_agree(random_bits(count, dtype, seed))


@examples(120)
@given(st.sampled_from(FLOATS), counts, st.integers(-150, 127), seeds, st.data())
def test_floats_of_any_scale_with_a_few_outliers(dtype, count, exponent, seed, data):
    tensor = (gaussian(count, seed=seed, dtype=torch.float64) * 2.0**exponent).to(dtype)
    if count:
        outliers = st.tuples(st.integers(0, count - 1), st.floats(width=32))
        for position, value in data.draw(st.lists(outliers, max_size=2)):
            tensor[position] = torch.tensor(value)
    assert_paths_agree(tensor, data.draw(placements(tensor.shape)))


@examples(150)
@given(views(), st.data())
def test_any_view_at_any_placement(view, data):
    placement = data.draw(placements(view.shape))
    assert_paths_agree(view, placement)
    raw = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: view.dtype}
    copy = view.view(raw[view.itemsize]).contiguous().view(view.dtype)
    assert row_of(view, placement).tobytes() == row_of(copy, placement).tobytes()


@examples(40)
@given(views().filter(lambda view: view.numel() < 400), st.data())
def test_operators_across_their_chunks(view, data):
    placement = data.draw(placements(view.shape))
    with mock.patch.object(operators, "CHUNK", data.draw(st.sampled_from([32, 256]))):
        assert_agree(by_operators(view, placement), by_reference(view, placement))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_float(dtype):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    for similar in patterns.split(1024):
        assert_paths_agree(similar)


@pytest.mark.parametrize("offset", [0.0, 1000.0])
def test_rounding_does_not_build_up_in_a_large_tensor(offset):
    assert_paths_agree(gaussian(1_100_000) + offset)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("odd", [math.nan, math.inf, 1e30, 0.0])
@pytest.mark.parametrize("start", [0, 64, 7])
def test_an_odd_number_in_one_of_the_kernels_spans(dtype, odd, start):
    tensor = gaussian(2 * 32768 + 2085, dtype=dtype)
    tensor[40_000] = odd
    assert_paths_agree(tensor, FlatSlice((2**30,), start))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize(
    ("shape", "order"),
    [((301, 250), (1, 0)), ((33_001, 2), (1, 0)), ((3, 31, 29, 27), (0, 3, 1, 2))],
)
def test_lines_that_are_gathered_together(dtype, shape, order):
    view = (20 * gaussian(*shape)).to(dtype).permute(order)
    assert row_of(view).tobytes() == row_of(view.contiguous()).tobytes()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_unaligned_memory(dtype):
    aligned = gaussian(100, dtype=dtype)
    buffer = bytearray([0, *aligned.view(torch.uint8).tolist()])
    unaligned = torch.frombuffer(buffer, dtype=dtype, offset=1)
    assert row_of(unaligned).tobytes() == row_of(aligned).tobytes()


def test_a_row_does_not_depend_on_its_neighbours_in_the_call():
    tensors = [
        gaussian(3000),
        torch.full((70,), math.nan),
        random_bits(9, torch.bits8, seed=0),
        gaussian(30, 50).t(),
        torch.empty(0, 3),
        gaussian(500, dtype=torch.float64),
        gaussian(5, 5, dtype=torch.bfloat16),
    ]
    places = [None, FlatSlice((99,), 3), None, Block((60, 60), (1, 2)), None, None, None]
    together = fingerprint(tensors, places).result()
    assert together.tobytes() == b"".join(row.tobytes() for row in map(row_of, tensors, places))
