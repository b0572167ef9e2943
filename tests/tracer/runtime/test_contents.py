"""All of a batch is read, whatever holds it, and none of the user's code runs."""

import collections
import dataclasses
import enum
import pathlib
import threading
import types
from collections.abc import Mapping

import attrs
import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from ranktrace._tracer.runtime.batches.contents import contents_of


class Holder:
    def __init__(self, **fields):
        vars(self).update(fields)


class Slots:
    __slots__ = ("never_set", "x")

    def __init__(self, x):
        self.x = x


@attrs.define
class Attrs:
    x: object


@dataclasses.dataclass(slots=True)
class SlottedDataclass:
    x: object


class Storage(Mapping):
    def __init__(self, **fields):
        self._mapping = fields

    def fail(self, *_):
        raise AssertionError("the user's code ran")

    __getitem__ = __iter__ = __len__ = __getattr__ = __eq__ = __bool__ = __repr__ = fail


class ListWithMore(list):
    __iter__ = __len__ = Storage.fail

    def __init__(self, x):
        self.x = x


HOLDERS = {
    "object": lambda x: Holder(x=x),
    "slots": Slots,
    "attrs": Attrs,
    "slotted dataclass": SlottedDataclass,
    "namespace": lambda x: types.SimpleNamespace(x=x),
    "mapping": lambda x: Storage(x=x),
    "graph": lambda x: Holder(_store=Storage(x=x)),
    "user dict": lambda x: collections.UserDict(x=x),
    "list subclass": ListWithMore,
}
Colour = enum.Enum("Colour", "RED GREEN")
DIFFERENT = [
    ("a text", "another"),
    (b"\0", b"\1"),
    (1, 2),
    (0.5, 0.25),
    (np.float32(1), np.float32(2)),
    (Colour.RED, Colour.GREEN),
    (pathlib.Path("a"), pathlib.Path("b")),
    ({"a", "b"}, {"a", "c"}),
    (["ab", "c"], ["a", "bc"]),
    (np.array(["a", "b"]), np.array(["a", "c"])),
    (np.array([[1], "b"], dtype=object), np.array([[2], "b"], dtype=object)),
    ([{"role": "user", "content": "hi"}], [{"role": "user", "content": "ho"}]),
    (collections.deque([1, [2]]), collections.deque([1, [3]])),
]


def names(value):
    return [named.name for named in contents_of(value).tensors]


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_tensors_and_strings_are_found_in_any_object(hold):
    tensor = torch.ones(2)
    contents = contents_of(hold(tensor))
    assert [(each.name, each.tensor is tensor) for each in contents.tensors] == [("x", True)]
    assert contents.unread == []
    assert contents_of(hold("a")).hashes == contents_of(hold("a")).hashes
    assert contents_of(hold("a")).hashes != contents_of(hold("b")).hashes


@pytest.mark.parametrize(("one", "other"), DIFFERENT)
def test_plain_values_that_differ_have_different_hashes(one, other):
    first, second = contents_of({"field": one}), contents_of({"field": other})
    assert list(first.hashes) == ["field"]
    assert first.hashes != second.hashes
    assert first.unread == []


def test_a_field_has_the_hash_of_the_argument_that_it_becomes():
    texts = ["a", "b"]
    assert contents_of({"text": texts}).hashes["text"] == contents_of({0: tuple(texts)}).hashes["0"]


def test_any_number_of_fields_and_deep_nesting():
    assert len(names({f"f{number}": torch.ones(1) for number in range(700)})) == 700
    texts = {f"f{number}": "same" for number in range(700)}
    assert contents_of(texts).hashes != contents_of(texts | {"f699": "other"}).hashes
    nested = torch.ones(1)
    for _ in range(20):
        nested = [Holder(x=nested)]
    assert len(names(nested)) == 1


def test_keys_that_may_be_text_are_not_names():
    assert list(contents_of({"what is 2 + 2?": 4}).hashes) == ["(other fields)"]


def test_packed_and_jagged_sequences_and_arrays_give_their_tensors():
    rows = [torch.ones(3), torch.ones(2)]
    assert names(pack_sequence(rows)) == ["0", "1"]
    assert {"_values", "_offsets"} <= set(
        names(torch.nested.nested_tensor(rows, layout=torch.jagged))
    )
    frozen = np.arange(4.0)
    frozen.flags.writeable = False
    tensors = contents_of([frozen, np.arange(3)[::-1]]).tensors
    assert [each.tensor.tolist() for each in tensors] == [[0, 1, 2, 3], [2, 1, 0]]


def test_cycles_end():
    batch = Holder(x=torch.ones(1), items=[])
    batch.items += [batch, batch.items]
    assert names(batch) == ["x"]
    assert contents_of(batch).unread == []


def test_models_and_datasets_are_not_entered():
    data = torch.utils.data.TensorDataset(torch.ones(4))
    contents = contents_of(Holder(model=torch.nn.Linear(1, 1), data=data, x=torch.ones(1)))
    assert ([each.name for each in contents.tensors], contents.unread) == (["x"], [])


def test_what_is_too_large_or_opaque_is_listed_and_the_rest_is_read():
    cache = [torch.ones(1)] * 10_000
    meta = torch.ones(1, device="meta")
    contents = contents_of(Holder(cache=cache, lock=threading.Lock(), m=meta, x=torch.ones(1)))
    assert [each.name for each in contents.tensors] == ["x"]
    assert contents.unread == ["Tensor", "list", "lock"]


def test_objects_that_all_refer_to_each_other_take_bounded_work():
    nodes = [Holder() for _ in range(30)]
    for node in nodes:
        node.neighbours = nodes[:]
    assert contents_of(nodes[0]).unread == ["list"]
