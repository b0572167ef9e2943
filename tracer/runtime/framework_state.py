"""Lets adapters add to snapshots the state that a framework keeps outside models and optimizers."""

from collections.abc import Callable
from typing import Any, NamedTuple


class FrameworkState(NamedTuple):
    """How to read and write one kind of state.

    `read` returns nested lists and dictionaries of tensors and numbers, or None if there is nothing
    to store. It must not wait for a device. A replay copies the stored values into the tensors that
    `read` returns there, and then calls `write` with the result.
    """

    read: Callable[[], Any]
    write: Callable[[Any], None] | None = None


framework_states: dict[str, FrameworkState] = {}  # by the name under which a snapshot stores each
