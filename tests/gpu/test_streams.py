"""What travels from the device: when it is read, what waits, and how much memory it takes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ranktrace._tracer.fingerprint import ring
from ranktrace._tracer.fingerprint.fused import choice, launcher, self_test
from ranktrace._tracer.fingerprint.tensors import fingerprint
from ranktrace._tracer.runtime.tensors.host_copies import HostCopies
from tests.tracer.fingerprint.support import assert_agree, by_reference, gaussian

MEGABYTE = 1 << 20


def bytes_of(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def read_in_every_way(tensors):
    return fingerprint(tensors), HostCopies(tensors), ring.the_ring.flag(tensors[0].device)


def arrivals(pending, copies, flag):
    return pending.ready(), copies.ready(), flag.has_arrived()


def test_the_host_never_waits_and_gets_the_tensors_as_they_were(gpu):
    tiny = [torch.tensor(number) for number in range(4)]
    given = [gaussian(40, 50).t(), gaussian(7).to(torch.float8_e5m2fnuz), gaussian(9000), *tiny]

    def read(tensors):
        taken = read_in_every_way(tensors)
        tensors[0].zero_()
        return taken

    first, second = ([each.to(gpu.device, copy=True) for each in given] for _ in range(2))
    read(first)  # loading a kernel for the first time may wait
    gpu.finish()
    with gpu.never_waited_for():
        pending, copies, flag = read(second)
        assert arrivals(pending, copies, flag) == (False, False, False)
    gpu.finish()
    assert arrivals(pending, copies, flag) == (True, True, True)
    assert list(map(bytes, copies.buffers())) == list(map(bytes_of, given))
    for row, tensor in zip(pending.result(), given, strict=True):
        assert_agree(row, by_reference(tensor))


def test_a_full_ring_grows_without_a_wait_and_loses_nothing(gpu, monkeypatch, large):
    monkeypatch.setattr(ring, "CHUNK_BYTES", 1024)
    monkeypatch.setattr(ring, "the_ring", ring.Ring())
    counter = torch.zeros(1, device=gpu.device)
    fingerprint([counter.add_(0)]).result()
    with gpu.never_waited_for():
        pending = [fingerprint([counter.add_(1)]) for _ in range(large(200, 12))]
    gpu.finish()
    assert [each.result()["norm"][0] for each in pending] == list(range(1, len(pending) + 1))


def test_the_arrival_word_never_overtakes_the_fingerprints(gpu, large):
    """The host polls, and copies a slot the moment that it sees the word."""
    tensors = torch.zeros(large(500, 2), 3, device=gpu.device).unbind()
    whole = tensors[0]._base
    for number in range(large(1000, 2)):
        whole.fill_(number)
        pending = fingerprint(tensors, tiny=range(len(tensors)))
        while not pending.ready():
            pass
        assert (pending.result()["max_abs"] == number).all()
        assert pending.packed()[1][-64:-52] == bytes_of(torch.full((3,), float(number)))


def test_a_side_stream_is_read_in_its_order_while_its_memory_is_reused(gpu):
    source, pending = gaussian(3000).to(gpu.device), []
    gpu.finish()
    for factor in (2.0, 4.0):
        with gpu.side_stream():
            gpu.keep_busy()
            for sign in (1, -1):  # the second takes the memory that the first has left
                pending.append((factor * sign, fingerprint([source * (factor * sign)])))
    for factor, each in pending:
        assert_agree(each.result()[0], by_reference(gaussian(3000) * factor))


def test_a_graph_capture_is_left_alone_and_results_arrive_during_it(gpu):
    tensor = torch.ones(5, device=gpu.device)
    earlier = read_in_every_way([tensor])
    gpu.finish()
    seen = []

    def work():
        tensor.fill_(3)
        if not seen:
            seen.extend(arrivals(*earlier))
            with pytest.raises(ValueError, match="during graph capture"):
                fingerprint([tensor])

    gpu.captured(work)()
    assert seen == [True, True, True]
    assert_agree(fingerprint([tensor]).result()[0], by_reference(torch.full((5,), 3.0)))


def test_another_thread_reads_during_a_capture_with_all_its_first_allocations(gpu, monkeypatch):
    given = [gaussian(3000), gaussian(70_000).to(torch.float8_e5m2fnuz)]
    tensors, captured = [each.to(gpu.device) for each in given], torch.ones(5, device=gpu.device)
    gpu.finish()
    monkeypatch.setattr(ring, "the_ring", ring.Ring())
    monkeypatch.setattr(choice, "_choices", {})
    taken = []

    def read():
        with gpu.side_stream():
            taken.extend(read_in_every_way(tensors))
            assert not ring.the_ring.has_a_failed_device()

    def work():
        captured.add_(1)
        if not taken:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(read).result()

    gpu.captured(work)()
    gpu.finish()
    assert arrivals(*taken) == (True, True, True)
    assert choice.choice_for(gpu.device).trusted_launcher(), choice.decisions
    for row, tensor in zip(taken[0].result(), given, strict=True):
        assert_agree(row, by_reference(tensor))


def test_nothing_stays_in_a_memory_pool(gpu, monkeypatch):
    """On a new stream, and with the kernel's trial, as in the warm-up of a graph."""
    tensors = [gaussian(count).to(gpu.device) for count in (3, 40_000)]
    monkeypatch.setattr(choice, "_choices", {})
    taken = []

    def work():
        with gpu.side_stream():
            for _ in range(2):  # the second time by the kernel
                taken.append(read_in_every_way(tensors))
                gpu.finish()

    gpu.finish()
    assert gpu.left_in_pool(work) == 0
    assert_agree(taken[-1][0].result()[1], by_reference(gaussian(40_000)))
    assert gpu.left_in_pool(lambda: taken.append(torch.ones(9, device=gpu.device))) > 0
    taken.clear()


def test_device_memory_is_bounded(gpu, large):
    side = large(8192, 40)
    tensors = [torch.randn(side, side, device=gpu.device) for _ in range(large(12, 2))]
    tensors += [tensors[0].t(), tensors[1][:, 1:]]
    assert gpu.extra_memory(lambda: fingerprint(tensors).result()) < 8 * MEGABYTE
    assert gpu.extra_memory(lambda: fingerprint(tensors).result()) == 0
    copies = []
    assert gpu.extra_memory(lambda: copies.append(HostCopies(tensors[-2:]))) < 40 * MEGABYTE
    gpu.finish()
    assert list(map(bytes, copies[0].buffers())) == [bytes_of(each.cpu()) for each in tensors[-2:]]


def test_until_the_kernel_has_passed_its_trial_torch_does_the_work(gpu, monkeypatch):
    tensor = gaussian(70_000).to(gpu.device)
    monkeypatch.setattr(choice, "_choices", {})
    monkeypatch.setattr(self_test.SelfTest, "is_over", lambda _: False)
    monkeypatch.setattr(choice.choice_for(gpu.device).launcher, "fill", None)
    assert_agree(fingerprint([tensor]).result()[0], by_reference(gaussian(70_000)))


def test_a_kernel_that_computes_wrongly_is_never_used(gpu, monkeypatch):
    fill = launcher.KernelLauncher.fill

    def wrongly(self, slot, stream, launches, tensors):
        fill(self, slot, stream, launches, [tensors[0] * 2, *tensors[1:]])

    monkeypatch.setattr(choice, "_choices", {})
    monkeypatch.setattr(launcher.KernelLauncher, "fill", wrongly)
    choice.choice_for(gpu.device)
    gpu.finish()
    rows = fingerprint([gaussian(70).to(gpu.device)] * 2).result()
    assert_agree(rows[0], by_reference(gaussian(70)))
    assert "wrong results" in choice.decisions[-1][1]


def test_a_launch_that_fails_loses_nothing_and_is_not_tried_again(gpu, monkeypatch):
    chosen, count = choice.choice_for(gpu.device), len(choice.decisions)
    monkeypatch.setattr(chosen.launcher, "_compiled", {})
    monkeypatch.setattr(chosen, "launcher", chosen.launcher)
    for _ in range(2):
        row = fingerprint([gaussian(70).to(gpu.device)]).result()[0]
        assert_agree(row, by_reference(gaussian(70)))
    assert [reason[:8] for _, reason in list(choice.decisions)[count:]] == ["KeyError"]
