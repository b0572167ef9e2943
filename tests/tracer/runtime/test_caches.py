"""The recorder's caches never give a stale answer, and keep nothing alive."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from ranktrace._tracer.fingerprint.tensors import fingerprint
from ranktrace._tracer.format.schema import TINY_BYTES
from ranktrace._tracer.runtime.determinism.rng import read_generators
from ranktrace._tracer.runtime.identity import ObjectLabels
from ranktrace._tracer.runtime.models.catalog import ModelCatalog, Replication
from ranktrace._tracer.runtime.tensors.fingerprints import merge_rows, take_fingerprints
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.runtime.tensors.tensor_list import TensorBoundedCache
from ranktrace._tracer.runtime.writing.trace_log import _details_json


def read(*tensors):
    numbered = [NamedTensor(str(number), tensor) for number, tensor in enumerate(tensors)]
    pieces, fingerprints = take_fingerprints(numbered)
    return [piece.name for piece in pieces], fingerprints


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def shrunk(tensor):
    tensor.untyped_storage().resize_(tensor.nbytes // 2)
    return tensor


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.add_(1),
        lambda x: x.t_(),
        lambda x: x.resize_(2, 4),
        lambda x: x.view(torch.int32),
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse_csr(),
        lambda x: torch.complex(x, x).conj(),
        lambda x: torch.complex(x, x).conj().imag,
        torch._neg_view,
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_tensor_that_has_changed_is_read_as_it_is_now(change):
    tensor = torch.randn(4, 4)
    read(tensor)
    changed = change(tensor)
    for _ in range(2):
        _, (taken,) = read(changed)
        rows, values = taken.result()
        assert rows == fingerprint([changed]).result().tobytes()
        assert taken.heading.tensors == [("0", NamedTensor("", changed).layout)]
        if changed.layout is torch.strided and not changed.is_complex():
            plain = changed.resolve_neg().contiguous().numpy().tobytes()
            assert values == plain.ljust(TINY_BYTES, b"\0")


@pytest.mark.parametrize(
    "spoil",
    [
        freed,
        shrunk,
        lambda _: freed(torch.ones(9, 4)[5:]),
        lambda x: x.to("meta"),
        lambda x: torch.nested.nested_tensor([x]),
        lambda x: torch._efficientzerotensor(x.shape),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_tensor_that_has_lost_its_memory_is_left_out(spoil):
    first, second = torch.randn(3), torch.randn(4, 4)
    assert read(first, second)[0] == ["0", "1"]
    assert read(first, spoil(second))[0] == ["0"]


def test_merged_fingerprints_equal_one_of_all_their_tensors():
    sizes = {"a": 2, "b": 99, "c": 3}
    tensors = [NamedTensor(name, torch.randn(size)) for name, size in sizes.items()]
    _, (whole,) = take_fingerprints(tensors)
    parts = merge_rows([take_fingerprints([tensor])[1][0] for tensor in tensors])
    assert parts.result() == whole.result()
    assert (parts.heading.tensors, parts.heading.tiny) == (whole.heading.tensors, [0, 2])


def test_a_cache_forgets_by_the_tensors_that_it_describes():
    kept = TensorBoundedCache()
    for number in range(1000):
        kept.keep(number, "value", tensors=1000)
    assert 999 in kept
    assert len(kept) <= 51


def rename_buffer(model):
    model[1].register_buffer("mean", model[1]._buffers.pop("running_mean"))


SURGERY = {
    "child deleted": lambda model: model.__delitem__(0),
    "child inserted": lambda model: model.insert(1, nn.Linear(2, 2)),
    "child replaced": lambda model: model.__setitem__(2, nn.Linear(2, 2, bias=False)),
    "parameter set to None": lambda model: setattr(model[0], "bias", None),
    "parameter deleted": lambda model: delattr(model[0], "weight"),
    "parameter swapped": lambda model: setattr(model[0], "bias", nn.Parameter(torch.ones(2))),
    "tied": lambda model: setattr(model[2], "weight", model[0].weight),
    "buffer added": lambda model: model[2].register_buffer("cache", torch.ones(1)),
    "buffer renamed": rename_buffer,
    "parametrised": lambda model: nn.utils.parametrizations.weight_norm(model[0]),
}


@pytest.fixture
def catalogued():
    catalog = ModelCatalog(ObjectLabels())
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    catalog.place(model)
    catalog.all_buffers()
    return [catalog, model]


@pytest.mark.parametrize("surgery", SURGERY)
def test_the_catalog_follows_surgery_that_no_hook_reports(catalogued, surgery):
    catalog, model = catalogued
    SURGERY[surgery](model)
    for ours, torchs in [
        (catalog.all_parameters(), model.named_parameters()),
        (catalog.all_buffers(), model.named_buffers()),
    ]:
        assert [(n.name, id(n.tensor)) for n in ours] == [(name, id(t)) for name, t in torchs]


def test_the_catalog_follows_a_new_replication(catalogued):
    catalog, model = catalogued
    catalog.set_replication(model[2], Replication("[0,1]", frozenset({"bias"})))
    assert [n.name for n in catalog.all_parameters() if n.replicas] == ["2.weight"]


def test_the_catalog_keeps_nothing_alive(catalogued):
    catalog, model = catalogued[0], catalogued.pop()
    take_fingerprints(catalog.all_parameters())
    references = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    del model
    gc.collect()
    assert not any(reference() is not None for reference in references)


DRAWS = [
    lambda: None,
    random.random,
    lambda: random.gauss(0, 1),
    lambda: random.gauss(0, 1),  # the second of a pair leaves the twister alone
    np.random.normal,
    np.random.normal,
    lambda: np.random.seed(3),
    lambda: torch.rand(1),
    lambda: np.random.set_bit_generator(np.random.PCG64(1)),
    np.random.random,
]


def test_the_generators_states_are_always_the_present_ones():
    bit_generator, seen = np.random.get_bit_generator(), []
    try:
        for draw in DRAWS:
            read_generators()
            draw()
            states, hashes, _ = read_generators()
            assert states["python"] == random.getstate()
            np.testing.assert_equal(states["numpy"], np.random.get_state(legacy=False))
            assert states["torch"].equal(torch.get_rng_state())
            seen.append(tuple(hashes.values()))
    finally:
        np.random.set_bit_generator(bit_generator)
    assert len(set(seen)) == len(DRAWS) - 2


def test_the_generators_hashes_are_those_of_earlier_releases():
    """A replay compares them with the recording's."""
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    assert read_generators().hashes == {
        "torch": 13196248898917267179,
        "python": 15487704030761404740,
        "numpy": 15933561793892121018,
    }


def test_details_that_compare_equal_keep_their_own_text():
    texts = [_details_json({"a": value}) for value in (1, True, 1.0, 0.0, -0.0, 1)]
    assert texts == [f'{{"a":{each}}}' for each in ("1", "true", "1.0", "0.0", "-0.0", "1")]
