"""The line at which each module got its weights: its constructor, or the call that left `meta`."""

from torch.nn import Module

from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack

_origins: IdentityMap[Module, Stack] = IdentityMap()


def note_origin(module: Module, *, again: bool = False) -> None:
    if again or _origins.get(module) is None:
        # A class's own constructor says less than the line that calls it.
        frames = current_stack()
        _origins[module] = tuple(frame for frame in frames if frame[2] != "__init__") or frames


def origin_of(module: Module) -> Stack | None:
    return _origins.get(module)
