"""Taking a fingerprint leaves no mark on the training program, nor the program on it."""

import contextlib
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ranktrace._tracer.fingerprint import native
from ranktrace._tracer.fingerprint.tensors import fingerprint, is_readable
from tests.tracer.fingerprint.support import gaussian

pytestmark = pytest.mark.usefixtures("route")


@pytest.fixture(params=["kernel", "reference", "device"])
def route(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(native, "_kernel", lambda: None)
    if request.param == "device":
        request.getfixturevalue("slow_device")


def plain_tensors():
    extremes = torch.tensor([torch.inf, torch.nan, 1e300, 1e-300], dtype=torch.float64)
    return [torch.nn.Parameter(gaussian(20, 30)), gaussian(9, 5).t(), extremes]


def all_tensors():
    sparse = gaussian(4, 4).relu().to_sparse().requires_grad_()
    return [*plain_tensors(), (gaussian(6) * 1j).requires_grad_().conj(), sparse]


def take(tensors):
    assert all(map(is_readable, tensors))
    return fingerprint(tensors).result().tobytes()


class NoFunctions(TorchFunctionMode):
    def __torch_function__(self, function, *args, **kwargs):
        pytest.fail(f"the mode saw {function}")


class NoOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, *args, **kwargs):
        pytest.fail(f"the mode saw {operator}")


def no_autograd():
    def pack(tensor):
        pytest.fail("autograd saved a tensor")

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed)


@contextlib.contextmanager
def switched(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


SURROUNDINGS = {
    "function mode": NoFunctions,
    "dispatch mode": NoOperators,
    "autograd": no_autograd,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "inference mode": torch.inference_mode,
    "default device": lambda: torch.device("meta"),
    "default dtype": lambda: switched(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "deterministic": lambda: switched(torch.set_deterministic_debug_mode, "error", "default"),
    "numpy errors": lambda: np.errstate(all="raise"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [plain_tensors, all_tensors])
@pytest.mark.parametrize("surrounding", SURROUNDINGS.values(), ids=SURROUNDINGS)
def test_surroundings_neither_see_nor_change_it(surrounding, make):
    tensors = make()
    expected = take(tensors)
    with surrounding():
        assert take(tensors) == expected


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore:.*deprecated")
def test_it_stays_out_of_a_jit_trace():
    others = all_tensors()

    def function(x):
        take([x.t()])
        take(others)
        return x + 1

    def operators(traced):
        return [node.kind() for node in traced.graph.nodes()]

    def unobserved(x):
        x.t()
        return x + 1

    traced, expected = (
        torch.jit.trace(f, torch.ones(2, 3), check_trace=False) for f in (function, unobserved)
    )
    assert operators(traced) == operators(expected)


def test_bits_versions_and_generators_are_untouched():
    def state():
        dense = [tensor.detach().to_dense().resolve_conj().clone() for tensor in tensors]
        return (
            [tensor.numpy().tobytes() for tensor in dense],
            [(tensor._version, tensor.requires_grad) for tensor in tensors],
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            random.getstate(),
            torch.is_grad_enabled(),
        )

    tensors = all_tensors()
    before = state()
    take(tensors)
    assert state() == before


def test_storage_can_still_be_freed():
    tensor = torch.ones(8, 8)
    take([tensor, tensor.t()])
    tensor.untyped_storage().resize_(0)
    assert not is_readable(tensor)


def test_pending_keeps_no_tensor_alive():
    tensors = all_tensors()
    objects = [weakref.ref(tensor) for tensor in tensors]
    storages = [
        StorageWeakRef((tensor._values() if tensor.is_sparse else tensor).untyped_storage())
        for tensor in tensors
    ]
    pending = fingerprint(tensors)
    del tensors
    assert [reference() for reference in objects] == [None] * len(objects)
    assert all(storage.expired() for storage in storages)
    assert len(pending.result()) == len(objects)


def test_subnormals_survive():
    take(all_tensors())
    assert np.float32(1e-38) / np.float32(4) > 0


@pytest.mark.parametrize("route", ["kernel", "reference"], indirect=True)
def test_threads_do_not_disturb_each_other():
    batches = [[gaussian(100_000, seed=seed)] for seed in range(4)] * 3
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(take, batches)) == list(map(take, batches))
