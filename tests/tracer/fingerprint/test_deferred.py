"""The path of tensors on a device, run on stand-ins for one."""

import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ranktrace._tracer.fingerprint import accelerator, flags, operators, tensors
from ranktrace._tracer.fingerprint.deferred import DeviceBatch
from ranktrace._tracer.fingerprint.host import raw_view
from ranktrace._tracer.fingerprint.placement import Block
from ranktrace._tracer.fingerprint.tensors import fingerprint, is_readable
from ranktrace._tracer.format.vocabulary import Role
from ranktrace._tracer.runtime.batches.held_batch import HeldBatch
from ranktrace._tracer.runtime.tensors.fingerprints import take_fingerprints
from ranktrace._tracer.runtime.tensors.host_copies import HostCopies
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from tests.tracer.fingerprint.support import assert_agree, by_reference, gaussian, row_of


def test_results_arrive_late_and_describe_the_tensors_as_they_were(slow_device):
    given = [gaussian(40, 50).t(), gaussian(7, dtype=torch.bfloat16), torch.empty(0)]
    placements = [Block((60, 60), (3, 4)), None, None]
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
    def from_meta(tensor):
        return torch.full(tensor.shape, 5, dtype=tensor.dtype)

    monkeypatch.setattr(tensors, "is_on_host", lambda device: device.type == "cpu")
    monkeypatch.setattr(accelerator, "start_download", from_meta)
    far, near = torch.ones(3, device="meta"), gaussian(3)
    hashes = fingerprint([far, near, far, -near]).result()["hash"]
    assert hashes.tolist() == [5, by_reference(near)["hash"], 5, by_reference(-near)["hash"]]


def test_nothing_is_taken_or_asked_during_graph_capture(slow_device):
    on_device = torch.empty(0, device="meta")
    pending = fingerprint([gaussian(3)])
    slow_device.finish()
    slow_device.capturing = True
    assert not is_readable(on_device)
    assert not pending.ready()
    with pytest.raises(ValueError, match="during graph capture"):
        fingerprint([gaussian(3)])
    slow_device.capturing = False
    assert is_readable(on_device)
    assert pending.ready()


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
    assert HeldBatch(listing, [found], 0, Role.BATCH).in_transit is not None


def test_tiny_values_share_a_transfer_and_keep_their_order(slow_device):
    given = [torch.tensor(1), torch.tensor([2.0]), torch.tensor(3), torch.tensor(4)]
    copies = HostCopies(given)
    slow_device.finish(1)
    assert not copies.ready()
    slow_device.finish(1)
    assert copies.ready()
    assert list(map(bytes, copies.buffers())) == [each.numpy().tobytes() for each in given]


def test_a_slot_of_the_flags_is_reused_only_once_it_was_set(slow_device, monkeypatch):
    monkeypatch.setattr(flags, "SLOTS", 2)
    with torch.inference_mode():
        ring, device = flags.StreamFlags(), torch.device("cpu")
    first, second = ring.queue(device), ring.queue(device)
    assert ring.queue(device) is None
    slow_device.finish(1)
    third = ring.queue(device)
    assert (first(), second(), third()) == (True, False, False)
    slow_device.finish()
    assert (first(), second(), third()) == (True, True, True)


def test_after_a_device_has_failed_its_pinned_memory_is_not_freed(slow_device, monkeypatch):
    def failing():
        raise RuntimeError("device-side assert triggered")

    batch = DeviceBatch([gaussian(3)], [None])
    monkeypatch.setattr(slow_device, "query", failing)
    with pytest.raises(RuntimeError, match="device-side"):
        batch.ready()
    batch = weakref.ref(batch)
    gc.collect()
    assert batch() is not None
