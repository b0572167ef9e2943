import pytest

from tests.devices import StandIn


@pytest.fixture
def slow_device(monkeypatch):
    """A busy device without the kernel."""
    device = StandIn(monkeypatch.setattr, has_kernel=False)
    device.keep_busy()
    return device
