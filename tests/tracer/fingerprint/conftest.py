import pytest

from tests.devices import StandIn


@pytest.fixture
def slow_device(monkeypatch):
    device = StandIn(monkeypatch.setattr)
    device.keep_busy()
    return device
