"""How a replay gets to see each op, while the level `op` is on."""

import functools
import zlib
from dataclasses import dataclass
from typing import Any, Protocol

from ranktrace._tracer.runtime.process.stacks import Stack
from ranktrace._tracer.torch_private.tensors import written_arguments

# Namespaces of operators. A collective's results are not ready when it returns.
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional")
BOOKKEEPING_NAMESPACES = ("profiler", "prim")
# Their results are uninitialised memory.
_ALLOCATING = ("empty", "new_empty", "resize_", "set_")
# These do not read what they overwrite.
_OVERWRITING = ("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_")


@dataclass(eq=False, slots=True)
class OpCall:
    """One call of an operator on plain tensors. Views, allocations and collectives are too."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: str
    stack: Stack  # for a backward op, that of the forward op which it differentiates
    node: str  # the autograd node that runs it; empty outside backward
    event: int | None = None  # in the trace, which has no op event for a collective

    def arguments(self, *, written: bool) -> dict[int | str, Any]:
        """Those that its schema says it writes, or the others, by position or name."""
        names = written_arguments(self.func)
        pairs: list[tuple[int | str, Any]] = [*enumerate(self.args), *self.kwargs.items()]
        return {name: value for name, value in pairs if (name in names) == written}

    def updated(self) -> dict[int | str, Any]:
        """The written arguments whose old values go into the result."""
        name = self.func.__name__.partition(".")[0].removeprefix("_foreach_")
        written = {} if name in _OVERWRITING else self.arguments(written=True)
        return {key: value for key, value in written.items() if key not in self.kwargs}

    def numbers(self) -> int:
        """A checksum of the arguments that are plain numbers, or lists of them."""
        lists = (
            v if isinstance(v, list | tuple) else [v] for v in (*self.args, *self.kwargs.values())
        )
        numbers = [item for items in lists for item in items if isinstance(item, int | float)]
        return zlib.crc32(repr(numbers).encode())


class OpWatcher(Protocol):
    """Its own ops are not watched. It must keep no tensor alive, since torch then copies."""

    def before(self, call: OpCall) -> None: ...

    def after(self, call: OpCall, result: Any) -> None:
        """Not called if the op raises."""


@functools.cache
def computes_values(func: Any) -> bool:
    """False for views and allocations."""
    return not getattr(func, "is_view", False) and not func.__name__.startswith(_ALLOCATING)
