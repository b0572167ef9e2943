import pytest

from tests.devices import StandIn

pytest.register_assert_rewrite(f"{__package__}.support")


@pytest.fixture
def slow_device(monkeypatch):
    device = StandIn(monkeypatch.setattr)
    device.keep_busy()
    return device
