"""The Triton kernel against the NumPy reference."""

import math

import pytest
import torch

from ranktrace._tracer.fingerprint import accelerator, host, operators
from ranktrace._tracer.fingerprint.deferred import reader_for
from ranktrace._tracer.fingerprint.fused import launcher, table
from ranktrace._tracer.fingerprint.fused.choice import choice_for
from ranktrace._tracer.fingerprint.placement import Block, FlatSlice
from ranktrace._tracer.fingerprint.tensors import fingerprint
from ranktrace._tracer.format.schema import TINY_BYTES
from tests.tracer.fingerprint.support import (
    COMPLEX,
    FLOAT8S,
    FLOATS,
    INTEGERS,
    OPAQUE,
    assert_agree,
    by_reference,
    gaussian,
    random_bits,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:ComplexHalf")
BLOCK = 32 * table.PLAIN_ROWS


def moved(tensor, device):
    """With the same strides and the same offset into its storage."""
    storage = tensor.untyped_storage()
    memory = torch.empty(0, dtype=torch.uint8).set_(storage).to(device, copy=True)
    shape = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=device).set_(memory.untyped_storage(), *shape)


@pytest.fixture
def check(gpu, monkeypatch):
    """One call for all the tensors, of which `left_out` may take the torch path."""
    plan, without_kernel = table.plan, []

    def plan_and_note(*arguments):
        planned = plan(*arguments)
        without_kernel.extend(planned.left_out)
        return planned

    monkeypatch.setattr(table, "plan", plan_and_note)

    def check(tensors, placements=None, left_out=0):
        placements = placements or [None] * len(tensors)
        reader_for.cache_clear()
        rows = fingerprint([moved(each, gpu.device) for each in tensors], placements).result()
        for row, tensor, placement in zip(rows, tensors, placements, strict=True):
            assert_agree(row, by_reference(tensor, placement))
        assert len(without_kernel) == left_out
        assert choice_for(gpu.device).trusted_launcher()
        return rows

    return check


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_sizes_around_words_rows_blocks_and_tiles(check, dtype, large):
    counts = [0, 1, 33, BLOCK + 31, 5 * BLOCK + 3, *large([BLOCK - 1, 4 * BLOCK, 3_000_001], [])]
    check([gaussian(count, seed=count, dtype=dtype) for count in counts])


def test_any_bits_of_every_dtype(check, large):
    dtypes = [*FLOATS, *INTEGERS, *COMPLEX, *OPAQUE, torch.bool]
    check([random_bits(large(40_003, 203), dtype, seed) for seed, dtype in enumerate(dtypes)])


def test_every_value_of_nvidias_float8(check):
    every_byte = torch.arange(256, dtype=torch.uint8)
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu):
        # Apart, since the largest values would hide the others, and leave rows partly empty.
        check([part.view(dtype) for part in every_byte.split(43)])


def test_tiny_values_come_in_row_major_order_and_then_zeros(gpu):
    tiny = [torch.tensor(2.5), gaussian(4, 4).t(), torch.arange(9)[::3], torch.tensor([True] * 3)]
    tiny += [gaussian(7, dtype=torch.bfloat16), gaussian(2).to(torch.complex128)]
    given = [moved(each, gpu.device) for each in (gaussian(50), *tiny)]
    _, values = fingerprint(given, tiny=range(1, len(given))).packed()
    assert values == b"".join(host.raw_view(t).tobytes().ljust(TINY_BYTES, b"\0") for t in tiny)


def test_odd_dtypes_and_layouts_go_to_torch_and_keep_their_place(check):
    six_dimensions = gaussian(2, 2, 2, 2, 2, 2).permute(5, 4, 3, 2, 1, 0)
    odd = [random_bits(70_000, FLOAT8S[1], 0), random_bits(70, FLOAT8S[3], 0)]
    check([odd[0], gaussian(5), odd[1], six_dimensions, gaussian(6)], left_out=3)


def test_values_that_float32_cannot_sum(check):
    tensors = [gaussian(BLOCK) * 1e-30, gaussian(BLOCK) * 1e30, torch.zeros(BLOCK)]
    for dtype, value in zip(FLOATS, [math.nan, math.inf, -math.inf], strict=False):
        tensors.append(gaussian(BLOCK, dtype=dtype))
        tensors[-1][77] = value
    tensors += [gaussian(70, dtype=torch.float64) * scale for scale in (1e-300, 1e-120, 1e300)]
    assert check(tensors)["nonfinite"].tolist() == [0, 0, 0, 1, 1, 1, 0, 0, 0]


def test_views(check):
    images = gaussian(2, 5, 6, 7, dtype=torch.bfloat16).to(memory_format=torch.channels_last)
    tokens = torch.arange(4 * 33).view(4, 33)
    check(
        [
            gaussian(BLOCK + 1)[1:],
            gaussian(100, dtype=torch.float16)[3:],
            gaussian(90, 101).t(),
            gaussian(9, 1).expand(9, 40),
            gaussian(3, 4, 5, 2, 3).permute(4, 2, 0, 3, 1),
            gaussian(5, 6).to(torch.complex64).t(),
            *(images, tokens[:, :-1], tokens[::2, 1], torch.tensor(2.5), torch.empty(3, 0, 2)),
        ]
    )


def test_shards_are_sketched_where_they_lie(check):
    shards = [
        (gaussian(BLOCK), FlatSlice((2**41,), 2**40)),
        (gaussian(BLOCK + 20), FlatSlice((2**41,), 2**40 + 29)),
        (gaussian(64, 128, dtype=torch.bfloat16), Block((256, 128), (64, 0))),
        (gaussian(20, 64), Block((20, 256), (0, 64))),
        (gaussian(20, 64), Block((20, 256), (0, 70))),
        (gaussian(45, 33).t(), Block((40, 1001), (2, 500))),
        (gaussian(150, 1), Block((150, 8), (0, 3))),
        (gaussian(3, 4, 5), Block((5, 6, 7), (1, 1, 1))),
        (gaussian(3, 5).to(torch.complex64), Block((4, 9), (1, 3))),
        (torch.empty(0, 4), Block((4, 4), (9, 9))),
    ]
    check(*zip(*shards, strict=True))


def test_a_row_depends_neither_on_its_neighbours_nor_on_the_launch(gpu, check, monkeypatch, large):
    tensors = [gaussian(count, seed=count) for count in (7, large(5_000_000, 5 * BLOCK), 900)]
    alone = b"".join(check([each]).tobytes() for each in tensors)
    on_device = [each.to(gpu.device) for each in tensors]
    for _ in range(large(200, 2)):  # the same table each time
        assert fingerprint(on_device).result().tobytes() == alone
    monkeypatch.setattr(table, "MOST_TILES", 2)
    assert check(tensors[::-1])[::-1].tobytes() == alone


def test_more_tensors_than_a_launch_takes(check, monkeypatch, large):
    monkeypatch.setattr(table, "MOST_JOBS", large(table.MOST_JOBS, 3))
    check([gaussian(1 + number % 50, seed=number) for number in range(2 * table.MOST_JOBS + 1)])


def test_rounding_does_not_build_up(check, large):
    check([gaussian(large(40_000_000, 4 * BLOCK)) + 1000])


def test_tables_are_reused_and_bounded(gpu, monkeypatch):
    chosen = choice_for(gpu.device).launcher
    monkeypatch.setattr(chosen, "_memory_of", {})
    monkeypatch.setattr(launcher, "_FIRST_TABLE_BYTES", 300)
    monkeypatch.setattr(launcher, "MOST_TABLE_BYTES", 600)
    tensors = [gaussian(9, seed=seed).to(gpu.device) for seed in range(6)]
    fingerprint(tensors[:1])
    tables = chosen._memory_of[accelerator.current_stream(gpu.device)].tables
    known = list(map(id, tables.values()))
    tensors[0].neg_()
    assert_agree(fingerprint(tensors[:1]).result()[0], by_reference(-gaussian(9)))
    assert list(map(id, tables.values())) == known
    gpu.keep_busy()  # so that the tables are overwritten while earlier launches are still queued
    pending = [fingerprint([each]) for each in tensors[1:]]
    assert len(tables) <= 2
    for seed, each in enumerate(pending, start=1):
        assert_agree(each.result()[0], by_reference(gaussian(9, seed=seed)))


def test_more_numbers_than_32_bits_can_count(gpu, large):
    """All but the last few are zero, so those alone make the sketch."""
    count, tail = large(2**32 + 2 * BLOCK + 5, 2 * BLOCK + 5), gaussian(BLOCK, dtype=torch.bfloat16)
    if gpu.device.type == "cuda" and torch.cuda.mem_get_info()[0] < 3 * count:
        pytest.skip("the GPU has too little memory")
    tensor = torch.zeros(count, dtype=torch.bfloat16, device=gpu.device)
    tensor[-BLOCK:] = tail
    row, expected = (
        fingerprint([tensor]).result()[0],
        by_reference(tail, FlatSlice((count,), count - BLOCK)),
    )
    expected["hash"] = operators.fingerprint(tensor, None)[0].item() % 2**64
    assert_agree(row, expected)
