"""Lets adapters add to snapshots the state that a framework keeps outside models and optimizers."""

from collections.abc import Callable
from typing import Any, NamedTuple


class FrameworkState(NamedTuple):
    """How to read and write one kind of state.

    `read` returns nested lists and dictionaries of tensors and numbers, and must not wait for a
    device. A replay, once it has set the global generators, copies the stored values into the
    tensors that `read` returns there. It then calls `write` with the result.
    """

    read: Callable[[], Any]
    write: Callable[[Any], None] | None = None


framework_states: dict[str, FrameworkState] = {}  # by the name under which a snapshot stores each


def read_framework_states() -> dict[str, Any]:
    """Return each kind of state of which this process has any."""
    values = {name: state.read() for name, state in framework_states.items()}
    return {name: value for name, value in values.items() if value}


def restore_framework_state(name: str, decode: Callable[[Any], Any]) -> None:
    """Restore one kind of state. `decode` copies the stored values into the present ones."""
    state = framework_states.get(name)
    if state is None:  # an edited script may do without the framework
        return
    value = decode(state.read())
    if state.write:
        state.write(value)
