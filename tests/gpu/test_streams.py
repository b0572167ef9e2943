"""What travels from the device: when it is read, what waits, and how much memory it takes."""

import pytest
import torch

from ranktrace._tracer.fingerprint import accelerator
from ranktrace._tracer.fingerprint.flags import StreamFlags
from ranktrace._tracer.fingerprint.fused import choice, launcher
from ranktrace._tracer.fingerprint.tensors import fingerprint
from ranktrace._tracer.runtime.tensors.host_copies import HostCopies
from tests.tracer.fingerprint.support import assert_agree, by_reference, gaussian

MEGABYTE = 1 << 20


def bytes_of(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def test_the_host_never_waits_and_gets_the_tensors_as_they_were(gpu):
    tiny = [torch.tensor(number) for number in range(4)]
    given = [gaussian(40, 50).t(), gaussian(7).to(torch.float8_e5m2), gaussian(9000), *tiny]
    flags = StreamFlags()

    def read(tensors):
        taken = fingerprint(tensors), HostCopies(tensors), flags.queue(gpu.device)
        tensors[0].zero_()
        return taken

    first, second = ([each.to(gpu.device, copy=True) for each in given] for _ in range(2))
    read(first)  # loading a kernel for the first time may wait
    gpu.finish()
    with gpu.never_waited_for():
        pending, copies, is_set = read(second)
        assert (pending.ready(), copies.ready(), is_set()) == (False, False, False)
    gpu.finish()
    assert (pending.ready(), copies.ready(), is_set()) == (True, True, True)
    assert list(map(bytes, copies.buffers())) == list(map(bytes_of, given))
    for row, tensor in zip(pending.result(), given, strict=True):
        assert_agree(row, by_reference(tensor))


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


def test_a_graph_capture_is_left_alone(gpu):
    tensor, flags = torch.ones(5, device=gpu.device), StreamFlags()
    earlier, copies, is_set = fingerprint([tensor]), HostCopies([tensor]), flags.queue(gpu.device)
    gpu.finish()
    seen = []

    def work():
        tensor.fill_(3)
        if not seen:
            seen.extend([earlier.ready(), copies.ready(), is_set()])
            with pytest.raises(ValueError, match="during graph capture"):
                fingerprint([tensor])

    gpu.captured(work)()
    assert seen == [False, False, True]
    assert (earlier.ready(), copies.ready()) == (True, True)
    assert_agree(fingerprint([tensor]).result()[0], by_reference(torch.full((5,), 3.0)))


def test_device_memory_is_bounded(gpu, large):
    side = large(8192, 40)
    tensors = [torch.randn(side, side, device=gpu.device) for _ in range(large(12, 2))]
    tensors += [tensors[0].t(), tensors[1][:, 1:]]
    assert gpu.extra_memory(lambda: fingerprint(tensors).result()) < 8 * MEGABYTE
    copies = []
    assert gpu.extra_memory(lambda: copies.append(HostCopies(tensors[-2:]))) < 40 * MEGABYTE
    gpu.finish()
    assert list(map(bytes, copies[0].buffers())) == [bytes_of(each.cpu()) for each in tensors[-2:]]


def test_until_the_kernel_has_passed_its_trial_torch_does_the_work(gpu, monkeypatch):
    tensor = gaussian(70).to(gpu.device)
    monkeypatch.setattr(choice, "_choices", {})
    monkeypatch.setattr(accelerator, "has_passed", lambda *_: False)
    monkeypatch.setattr(choice.choice_for(gpu.device).launcher, "fill", None)
    assert_agree(fingerprint([tensor]).result()[0], by_reference(gaussian(70)))


def test_a_kernel_that_computes_wrongly_is_never_used(gpu, monkeypatch):
    fill = launcher.KernelLauncher.fill

    def wrongly(self, results, *arguments):
        fill(self, results, *arguments)
        results[1, 10] ^= 1 << 30
        return []

    monkeypatch.setattr(choice, "_choices", {})
    monkeypatch.setattr(launcher.KernelLauncher, "fill", wrongly)
    choice.choice_for(gpu.device)
    gpu.finish()
    rows = fingerprint([gaussian(70).to(gpu.device)] * 2).result()
    assert_agree(rows[1], by_reference(gaussian(70)))
    assert "wrong results" in choice.decisions[-1][1]


def test_a_launch_that_fails_loses_nothing_and_is_not_tried_again(gpu, monkeypatch):
    chosen, count = choice.choice_for(gpu.device), len(choice.decisions)
    monkeypatch.setattr(chosen.launcher, "_compiled", {})
    monkeypatch.setattr(chosen, "launcher", chosen.launcher)
    for _ in range(2):
        row = fingerprint([gaussian(70).to(gpu.device)]).result()[0]
        assert_agree(row, by_reference(gaussian(70)))
    assert [reason[:8] for _, reason in list(choice.decisions)[count:]] == ["KeyError"]
