"""The interface through which a replay sees each op, while the level `op` is on.

An `OpWatcher` is appended to `recorder.hooks.op_watchers`, and `probes/ops.py` calls it.
"""

import functools
import zlib
from dataclasses import dataclass
from typing import Any, Protocol

from ranktrace._tracer.runtime.process.stacks import Stack
from ranktrace._tracer.torch_private.dispatcher import written_arguments

# Namespaces of operators. A collective's results are not ready when it returns.
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional")
BOOKKEEPING_NAMESPACES = ("profiler", "prim")
# The results of these ops are uninitialised memory.
_ALLOCATING_OPS = ("empty", "new_empty", "resize_", "set_")
# These ops do not read what they overwrite.
_OVERWRITING_OPS = ("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_")


@dataclass(eq=False, slots=True)
class OpCall:
    """One call of an operator on plain tensors. Views, allocations and collectives count too."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: str  # the path of the module that called it
    stack: Stack  # for a backward op, that of the forward op which it differentiates
    node: str  # the autograd node that runs it; empty outside backward
    event: int | None = None  # in the trace, which has no op event for a collective

    def arguments(self, *, written: bool) -> dict[int | str, Any]:
        """Return the arguments that the op writes, or the others, by position or name."""
        written_keys = written_arguments(self.func)
        pairs: list[tuple[int | str, Any]] = [*enumerate(self.args), *self.kwargs.items()]
        return {key: value for key, value in pairs if (key in written_keys) == written}

    def updated(self) -> dict[int | str, Any]:
        """Return the written arguments whose old values go into the result, so no `out=`."""
        name = self.func.__name__.partition(".")[0].removeprefix("_foreach_")
        if name in _OVERWRITING_OPS:
            return {}
        written = self.arguments(written=True)
        return {key: value for key, value in written.items() if key not in self.kwargs}

    def numbers(self) -> int:
        """Return a checksum of the arguments that are plain numbers, or lists of them."""
        found = []
        for argument in (*self.args, *self.kwargs.values()):
            if isinstance(argument, list | tuple):
                found += [item for item in argument if isinstance(item, int | float)]
            elif isinstance(argument, int | float):
                found.append(argument)
        return zlib.crc32(repr(found).encode())


class OpWatcher(Protocol):
    """Sees every op but its own. It must keep no tensor alive, since torch would then copy it."""

    def before(self, call: OpCall) -> None:
        """Look at an op that is about to run."""

    def after(self, call: OpCall, result: Any) -> None:
        """Look at an op's result. This is not called if the op raises."""


@functools.cache
def computes_values(func: Any) -> bool:
    """Return whether an operator computes anything, unlike a view or an allocation."""
    return not getattr(func, "is_view", False) and not func.__name__.startswith(_ALLOCATING_OPS)
