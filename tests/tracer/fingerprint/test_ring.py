"""The pinned memory in which a device's results arrive, on a stand-in for that device."""

import gc
import os

import pytest
import torch

from ranktrace._tracer.fingerprint import accelerator, downloads, ring
from ranktrace._tracer.fingerprint.fused.choice import decisions
from ranktrace._tracer.fingerprint.placement import Block
from ranktrace._tracer.fingerprint.tensors import fingerprint, is_readable
from ranktrace._tracer.runtime.tensors.fingerprints import take_fingerprints
from ranktrace._tracer.runtime.tensors.host_copies import HostCopies
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from tests.devices import StandIn
from tests.tracer.fingerprint.support import assert_agree, by_reference, gaussian


@pytest.fixture
def gpu(monkeypatch):
    """Its ring has room for four fingerprints in each chunk."""
    monkeypatch.setattr(ring, "CHUNK_BYTES", 1024)
    gpu = StandIn(monkeypatch.setattr)
    fingerprint([gaussian(1)]).result()  # the kernel's trial
    return gpu


def read_in_every_way(gpu):
    tensor = gaussian(3)
    return fingerprint([tensor], tiny=[0]), HostCopies([tensor]), ring.the_ring.flag(gpu.device)


def test_asking_reading_and_dropping_call_no_device(gpu):
    gpu.keep_busy()
    pending, copies, flag = read_in_every_way(gpu)
    calls = gpu.runtime.calls
    assert (pending.ready(), copies.ready(), flag.has_arrived()) == (False, False, False)
    gpu.finish()
    assert (pending.ready(), copies.ready(), flag.has_arrived()) == (True, True, True)
    assert pending.packed()[1][:12] == bytes(copies.buffers()[0]) == gaussian(3).numpy().tobytes()
    del pending, copies, flag
    gc.collect()
    assert gpu.runtime.calls == calls


def test_a_reading_with_tiny_values_is_one_launch(gpu):
    named = [NamedTensor("large", gaussian(9000)), NamedTensor("tiny", gaussian(2))]
    gpu.keep_busy()
    _, (rows,) = take_fingerprints(named)
    gpu.finish(1)
    assert rows.ready()
    assert rows.result()[1][:8] == gaussian(2).numpy().tobytes()


def test_what_came_before_an_assert_is_kept_and_the_rest_is_lost_quietly(gpu):
    gpu.keep_busy()
    before = read_in_every_way(gpu)
    gpu.fail()
    behind = read_in_every_way(gpu)
    with pytest.raises(RuntimeError, match="device-side assert"):
        gpu.finish()
    decided = list(decisions)
    after = read_in_every_way(gpu)  # none of this raises
    assert is_readable(gaussian(3))
    assert ring.the_ring.has_a_failed_device()
    assert_agree(before[0].result()[0], by_reference(gaussian(3)))
    assert (before[1].ready(), before[1].is_lost()) == (True, False)
    for pending, copies, _ in (behind, after):
        assert (pending.ready(), copies.ready(), copies.is_lost()) == (False, False, True)
        with pytest.raises(RuntimeError, match="device-side assert"):
            pending.result()
    assert list(decisions) == decided  # the kernel is not to blame


def test_the_ring_is_reused_although_nobody_reads_its_slots(gpu):
    unread = [fingerprint([torch.tensor(float(number))]) for number in range(8)]
    pinned = gpu.runtime.pinned_bytes
    unread += [fingerprint([torch.tensor(float(number))]) for number in range(8, 1000)]
    assert gpu.runtime.pinned_bytes == pinned
    assert [each.result()["norm"][0] for each in unread] == list(range(1000))


def test_a_stuck_stream_keeps_its_slot_and_holds_up_no_other(gpu):
    with gpu.side_stream():
        gpu.keep_busy()
        stuck = fingerprint([gaussian(3)])
    pinned = gpu.runtime.pinned_bytes
    for number in range(1000):
        assert fingerprint([torch.tensor(float(number))]).result()["norm"][0] == number
    assert gpu.runtime.pinned_bytes <= pinned + ring.CHUNK_BYTES
    assert (stuck.ready(), gpu.waits) == (False, 0)
    gpu.finish()
    assert_agree(stuck.result()[0], by_reference(gaussian(3)))


def test_a_full_ring_grows_and_the_host_does_not_wait(gpu):
    with gpu.never_waited_for():
        pending = [fingerprint([torch.tensor(float(number))] * 9) for number in range(300)]
    gpu.finish()
    assert [each.result()["norm"][8] for each in pending] == list(range(300))


def test_readings_that_fail_leave_nothing_in_the_ring(slow_device, monkeypatch):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(ring, "CHUNK_BYTES", 1024)
    monkeypatch.setattr("ranktrace._tracer.fingerprint.operators.fingerprint", run_out_of_memory)
    slow_device.finish()
    for _ in range(20):
        with pytest.raises(torch.OutOfMemoryError):
            fingerprint([gaussian(20_000)])
        with pytest.raises(ValueError, match="does not fit"):
            fingerprint([gaussian(3)], [Block((2,), (0,))])
    assert slow_device.runtime.pinned_bytes == 1024
    assert not accelerator.failed_devices


def test_a_dropped_copys_block_is_used_again_once_the_device_has_written_it(gpu):
    with gpu.side_stream():
        gpu.keep_busy()
        HostCopies([torch.zeros(5000)])
    kept = HostCopies([torch.ones(5000)])
    gpu.finish()
    assert bytes(kept.buffers()[0]) == torch.ones(5000).numpy().tobytes()
    pinned = gpu.runtime.pinned_bytes
    for _ in range(3):
        HostCopies([torch.zeros(4500)])
    assert gpu.runtime.pinned_bytes == pinned
    assert bytes(kept.buffers()[0]) == torch.ones(5000).numpy().tobytes()


def test_a_first_flag_leaves_nothing_in_a_memory_pool(gpu):
    with gpu.side_stream(), torch.inference_mode():
        assert gpu.left_in_pool(lambda: ring.the_ring.flag(gpu.device)) == 0
        assert ring.the_ring.flag(gpu.device).has_arrived()


def test_a_forked_child_asks_none_of_its_parents_devices(gpu):
    HostCopies([gaussian(3)])
    if not (child := os.fork()):
        os._exit(ring.the_ring.is_in_use or bool(downloads.idle_blocks()))
    assert os.waitpid(child, 0)[1] == 0
    assert (ring.the_ring.is_in_use, downloads.idle_blocks().total()) == (True, 1)
