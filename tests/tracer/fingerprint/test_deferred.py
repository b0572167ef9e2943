"""The path of tensors on a device, run on stand-ins for one."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ranktrace._tracer.fingerprint import accelerator, operators, tensors
from ranktrace._tracer.fingerprint.deferred import MOST_COPIED_BYTES
from ranktrace._tracer.fingerprint.host import raw_view
from ranktrace._tracer.fingerprint.placement import Block
from ranktrace._tracer.fingerprint.tensors import fingerprint, is_readable
from ranktrace._tracer.format.fingerprint import hashes_in
from ranktrace._tracer.format.vocabulary import Role
from ranktrace._tracer.runtime.batches.held_batch import HeldBatch
from ranktrace._tracer.runtime.tensors.fingerprints import take_fingerprints
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from tests.devices import StandIn
from tests.tracer.fingerprint.support import assert_agree, by_reference, gaussian, row_of


def test_results_arrive_late_and_describe_the_tensors_as_they_were(slow_device):
    given = [gaussian(400, 50).t(), gaussian(7, dtype=torch.bfloat16), torch.empty(0)]
    placements = [Block((60, 600), (3, 4)), None, None]
    expected = list(map(by_reference, given, placements))
    pending = fingerprint(given, placements)
    given[0].zero_()
    assert not pending.ready()
    slow_device.finish()
    assert pending.ready()
    for row, expected_row in zip(pending.result(), expected, strict=True):
        assert_agree(row, expected_row)
    assert slow_device.waits == 0


def test_result_waits_for_the_device(slow_device):
    pending = fingerprint([gaussian(9)])
    assert_agree(pending.result()[0], by_reference(gaussian(9)))
    assert slow_device.waits == 1
    assert pending.ready()
    assert_agree(pending.result()[0], by_reference(gaussian(9)))


@pytest.mark.filterwarnings("ignore:.*beta state")
def test_sparse_tensors_are_finished_on_the_host(request):
    uncoalesced = torch.sparse_coo_tensor([[4, 1, 4]], gaussian(3, 2), check_invariants=True)
    dense = gaussian(4, 6).relu()
    given = [uncoalesced, dense, dense.to_sparse_csr(), dense.to_sparse_bsc((2, 2))]
    expected = list(map(row_of, given))
    request.getfixturevalue("slow_device")
    pending = fingerprint(given)
    assert not pending.ready()
    for row, expected_row in zip(pending.result(), expected, strict=True):
        assert_agree(row, expected_row)


def test_rows_keep_their_order_across_devices(slow_device, monkeypatch):
    def from_meta(pinned, tensor):
        pinned.fill_(5)

    monkeypatch.setattr(tensors, "is_on_host", lambda device: device.type == "cpu")
    monkeypatch.setattr(accelerator, "download_into", from_meta)
    far, near = torch.ones(MOST_COPIED_BYTES, device="meta"), gaussian(3)
    hashes = fingerprint([far, near, far, -near]).result()["hash"]
    assert hashes.tolist() == [5, by_reference(near)["hash"], 5, by_reference(-near)["hash"]]


def test_nothing_is_taken_during_graph_capture_and_results_still_arrive(slow_device):
    on_device = torch.empty(0, device="meta")
    pending = fingerprint([gaussian(3)])
    slow_device.finish()
    slow_device.capturing = True
    assert not is_readable(on_device)
    assert pending.ready()
    with pytest.raises(ValueError, match="during graph capture"):
        fingerprint([gaussian(3)])
    slow_device.capturing = False
    assert is_readable(on_device)


class Outputs(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.devices = set()
        self.largest = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **(kwargs or {}))
        self.devices.add(output.device.type)
        if not operator.is_view:
            self.largest = max(self.largest, output.numel())
        return output


@pytest.mark.parametrize(
    ("shape", "placement"),
    [((3, 700_000), None), ((40_000, 1), Block((40_000, 8), (0, 3)))],
    ids=["long run", "short runs"],
)
def test_operators_stay_on_the_device_in_bounded_chunks(shape, placement):
    # A meta tensor has no values, so any read by the host would raise.
    tensor = torch.empty(shape[::-1], device="meta").t()
    with Outputs() as outputs:
        operators.fingerprint(tensor, placement)
    assert outputs.devices == {"meta"}
    assert outputs.largest <= operators.CHUNK + 32


def test_a_large_view_is_packed_piece_by_piece(monkeypatch):
    monkeypatch.setattr(accelerator, "_MOST_PACKED_BYTES", 256)
    view = gaussian(50, 7, 3).permute(2, 1, 0)
    target, sizes, copy = torch.zeros(view.shape), [], torch.Tensor.copy_
    monkeypatch.setattr(
        torch.Tensor, "copy_", lambda to, part, **_: sizes.append(part.nbytes) or copy(to, part)
    )
    accelerator.download_into(target, view)
    assert torch.equal(target, view)
    assert max(sizes) <= 256


@pytest.mark.parametrize("lazy", [torch.conj, lambda each: each.conj().imag], ids=["conj", "neg"])
def test_a_lazy_conjugate_is_worked_out_before_its_bytes_are_sent(monkeypatch, lazy):
    def send_bytes(target, source, **_):
        target.numpy()[...] = raw_view(source).view(target.numpy().dtype)

    view = lazy(torch.tensor([1 + 2j, 3 - 4j]))
    target = torch.zeros(2, dtype=view.dtype)
    monkeypatch.setattr(torch.Tensor, "copy_", send_bytes)
    accelerator.download_into(target, view)
    assert target.tolist() in ([1 - 2j, 3 + 4j], [-2, 4])


def test_a_devices_batch_is_not_read_as_host_memory_once_its_sample_has_arrived(slow_device):
    listing, (found,) = take_fingerprints([NamedTensor("x", gaussian(40))])
    slow_device.finish()
    found.result()  # as another thread's commit may, before the black box gets its turn
    slow_device.keep_busy()
    bundle, _ = HeldBatch(listing, [found], 0, Role.BATCH).as_bundle()
    assert (found.is_on_host, bundle.ready()) == (False, False)


@pytest.mark.parametrize("has_kernel", [True, False])
def test_tiny_values_arrive_with_the_fingerprints(monkeypatch, has_kernel):
    given = [torch.tensor(1), gaussian(20_000), gaussian(3, 2).t(), torch.tensor([1j]).conj()]
    given += [torch.empty(0), gaussian(5).to(torch.float8_e5m2fnuz), torch.tensor([True])]
    named = [NamedTensor(str(number), tensor) for number, tensor in enumerate(given)]
    lists = [named, named[:3], named[:3]]  # the last is read by the recipe of the one before
    expected = [take_fingerprints(each)[1][0].result() for each in lists]
    device = StandIn(monkeypatch.setattr, has_kernel=has_kernel)
    for each, (rows, values) in zip(lists, expected, strict=True):
        _, (found,) = take_fingerprints([one._replace(owner="on a device") for one in each])
        device.finish()
        assert found.ready()
        assert found.result()[1] == values
        assert hashes_in(found.result()[0]) == hashes_in(rows)


def test_without_the_kernel_a_small_tensor_is_one_copy(slow_device, monkeypatch):
    monkeypatch.setattr(operators, "fingerprint", None)
    pending = fingerprint([gaussian(MOST_COPIED_BYTES // 4)])
    slow_device.finish(2)  # the copy and the arrival word
    assert pending.ready()
    assert_agree(pending.result()[0], by_reference(gaussian(MOST_COPIED_BYTES // 4)))
