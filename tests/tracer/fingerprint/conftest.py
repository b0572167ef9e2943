import pytest

from tracer.fingerprint import accelerator, tensors
from tracer.torch_private import operators_unobserved

pytest.register_assert_rewrite(f"{__package__}.support")


class SlowDevice:
    """Makes CPU tensors take a device's path. Downloads hold rubbish until `finish`."""

    def __init__(self):
        self.capturing = False
        self.waits = 0
        self._downloads = []

    def start_download(self, tensor):
        target = tensor.new_full(tensor.shape, 1)
        self._downloads.append((target, tensor.clone()))
        return target

    def finish(self):
        with operators_unobserved():  # a real device finishes without running an operator
            while self._downloads:
                target, source = self._downloads.pop()
                target.data.copy_(source)

    def query(self):
        assert not self.capturing
        return not self._downloads

    def synchronize(self):
        self.waits += bool(self._downloads)
        self.finish()


@pytest.fixture
def slow_device(monkeypatch):
    device = SlowDevice()
    monkeypatch.setattr(tensors, "_is_plain_host_memory", lambda tensor: False)
    monkeypatch.setattr(tensors, "_is_on_host", lambda _: False)
    monkeypatch.setattr(accelerator, "start_download", device.start_download)
    monkeypatch.setattr(accelerator, "record_event", lambda _: device)
    monkeypatch.setattr(accelerator, "is_capturing", lambda _: device.capturing)
    return device
