"""Every kind of tensor is either fingerprinted or known to be unreadable."""

import tracemalloc

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

from ranktrace._tracer.fingerprint import native
from ranktrace._tracer.fingerprint.placement import Block, FlatSlice
from ranktrace._tracer.fingerprint.tensors import fingerprint, is_readable
from ranktrace._tracer.format.fingerprint import FINGERPRINT
from tests.tracer.fingerprint.support import (
    assert_agree,
    assert_sketches_agree,
    by_operators,
    gaussian,
    row_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|prototype|deprecated)")


class Subclass(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        raise AssertionError("the subclass was consulted")


def inference_tensor():
    with torch.inference_mode():
        return gaussian(5, 3)


def complex_tensor():
    return torch.view_as_complex(gaussian(5, 3, 2))


DENSE = {
    "parameter": lambda: torch.nn.Parameter(gaussian(5, 3)),
    "in a graph": lambda: gaussian(5, 3).requires_grad_() * 2,
    "transposed": lambda: gaussian(50, 70).t(),
    "channels last": lambda: gaussian(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "expanded": lambda: gaussian(3, 1).expand(3, 1000),
    "empty": lambda: torch.empty(4, 0),
    "scalar": lambda: torch.tensor(2.5),
    "conjugate": lambda: complex_tensor().conj(),
    "negative": lambda: complex_tensor().conj().imag,
    "inference": inference_tensor,
}


@pytest.fixture(params=["kernel", "reference"])
def either_path(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(native, "_kernel", lambda: None)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("make", DENSE.values(), ids=DENSE)
def test_a_fingerprint_follows_the_logical_values(make):
    tensor = make()
    assert is_readable(tensor)
    expected = row_of(torch.tensor(tensor.tolist(), dtype=tensor.dtype))
    assert row_of(tensor).tobytes() == expected.tobytes()
    assert_agree(by_operators(tensor), expected)


def test_a_subclass_with_its_own_memory_is_read_without_being_asked():
    plain = gaussian(4, 4)
    subclass = plain.as_subclass(Subclass)
    assert is_readable(subclass)
    assert row_of(subclass) == row_of(plain)


@pytest.mark.usefixtures("either_path")
def test_no_tensors():
    rows = fingerprint([]).result()
    assert (rows.shape, rows.dtype) == ((0,), FINGERPRINT)


def test_placements_must_match_the_tensors():
    with pytest.raises(ValueError, match="1 tensors were given 2 placements"):
        fingerprint([torch.ones(1)], [None, None])


@pytest.mark.usefixtures("either_path")
def test_memory_is_bounded():
    tensor = torch.ones(1000).expand(1000, 1000)
    tracemalloc.start()
    try:
        assert row_of(tensor)["norm"] == pytest.approx(1000)
        assert tracemalloc.get_traced_memory()[1] < tensor.nbytes / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "dtype", [torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4], ids=str
)
def test_quantised_tensors_are_hashed_by_their_integers(dtype):
    tensor = torch.quantize_per_tensor(gaussian(3, 7).abs(), 0.5, 0, dtype)
    assert is_readable(tensor)
    row = row_of(tensor, Block((6, 7), (3, 0)))
    assert row["hash"] == row_of(tensor.int_repr())["hash"]


def holey(*shape):
    dense = gaussian(*shape)
    return dense.masked_fill(dense < 0.5, 0)


SPARSE = {
    "coo": torch.Tensor.to_sparse,
    "hybrid coo": lambda dense: dense.to_sparse(1),
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda dense: dense.to_sparse_bsr((2, 3)),
    "bsc": lambda dense: dense.to_sparse_bsc((2, 3)),
}


@pytest.mark.parametrize("convert", SPARSE.values(), ids=SPARSE)
@pytest.mark.parametrize("placement", [None, Block((30, 40), (3, 7)), FlatSlice((999,), 5)])
@pytest.mark.parametrize(
    "dense",
    [holey(8, 12), holey(8, 12).bfloat16(), holey(8, 12) * (1 + 2j), torch.zeros(8, 12)],
    ids=["float32", "bfloat16", "complex64", "zeros"],
)
def test_sparse_has_the_dense_sketch_and_one_hash_in_every_layout(convert, placement, dense):
    sparse = convert(dense)
    assert is_readable(sparse)
    expected = row_of(dense, placement)
    expected["hash"] = row_of(dense.to_sparse())["hash"]
    assert_agree(row_of(sparse, placement), expected)


def test_batched_compressed_tensor():
    dense = torch.stack([holey(4, 6), 2 * holey(4, 6)])
    assert row_of(dense.to_sparse_csr()) == row_of(dense.to_sparse())


def test_uncoalesced_gradient_is_summed_and_left_as_it_was():
    embedding = torch.nn.Embedding(10, 4, sparse=True)
    embedding(torch.tensor([7, 2, 7])).sum().backward()
    gradient = embedding.weight.grad
    assert row_of(gradient) == row_of(gradient.to_dense().to_sparse())
    assert not gradient.is_coalesced()


def test_a_huge_sparse_tensor_is_not_densified():
    shape, at = (2**25, 2**25), (2**24 + 1, 77)
    sparse = torch.sparse_coo_tensor([[at[0]], [at[1]]], [3.0], shape, check_invariants=True)
    expected = row_of(torch.tensor([[3.0]]), Block(shape, at))
    assert_sketches_agree(row_of(sparse)["sketch"], expected["sketch"], norm=3)


def with_storage_of(byte_count, view):
    view.untyped_storage().resize_(byte_count)
    return view


def fake_tensor():
    with FakeTensorMode():
        return torch.ones(3)


def sparse_with_freed_values():
    sparse = holey(4, 4).to_sparse()
    with_storage_of(0, sparse.values())
    return sparse


UNREADABLE = {
    "meta": lambda: torch.ones(3, device="meta"),
    "fake": fake_tensor,
    "functional": lambda: torch._to_functional_tensor(torch.ones(3)),
    "efficient zeros": lambda: torch._efficientzerotensor(3),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "wrapper subclass": lambda: TwoTensor(torch.ones(3), torch.ones(3)),
    "wrapper as parameter": lambda: torch.nn.Parameter(TwoTensor(torch.ones(3), torch.ones(3))),
    "lazy parameter": lambda: torch.nn.LazyLinear(3).weight,
    "lazy buffer": lambda: torch.nn.LazyBatchNorm1d().running_mean,
    "freed": lambda: with_storage_of(0, torch.nn.Parameter(torch.ones(8))),
    "short for the offset": lambda: with_storage_of(31, torch.ones(8)[4:]),
    "short for the strides": lambda: with_storage_of(27, torch.ones(8)[::2]),
    "sparse, freed": sparse_with_freed_values,
}


@pytest.mark.filterwarnings("error:.*data pointer")
@pytest.mark.parametrize("make", UNREADABLE.values(), ids=UNREADABLE)
def test_unreadable(make):
    assert is_readable(make()) is False


def test_a_storage_that_is_just_long_enough_is_readable():
    assert is_readable(with_storage_of(28, torch.ones(8)[::2]))


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad, torch.func.functionalize])
@pytest.mark.parametrize("width", [0, 3])
def test_inside_a_transform_only_unwrapped_tensors_are_readable(transform, width):
    outside = [complex_tensor().conj(), holey(4, 4).to_sparse()]
    expected = fingerprint(outside).result()
    seen = []

    def function(wrapped):
        seen.append((is_readable(wrapped), *map(is_readable, outside)))
        assert fingerprint(outside).result().tobytes() == expected.tobytes()
        return wrapped.sum()

    transform(function)(torch.ones(2, width))
    assert seen == [(False, True, True)]
