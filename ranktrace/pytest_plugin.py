"""The pytest plugin, which provides the fixture `training_trace`.

pytest loads this file in every project that has ranktrace installed, so it imports the rest of
ranktrace only when a test asks for the fixture.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ranktrace import TrainingTrace


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the option --ranktrace-update."""
    parser.getgroup("ranktrace").addoption(
        "--ranktrace-update",
        action="store_true",
        help="Store the runs that training_trace.assert_matches() compares with.",
    )


@pytest.fixture
def training_trace(request: pytest.FixtureRequest, tmp_path: Path) -> "TrainingTrace":
    """Record a few training steps, and assert that they have no findings or match a stored run."""
    from ranktrace import TrainingTrace

    return TrainingTrace(tmp_path / "traces", request.config.getoption("ranktrace_update"))
