"""Notices which parameters and buffers a user's module makes of uninitialised memory.

Nothing about a tensor says that it came from `torch.empty`, and that function cannot be wrapped:
TorchScript, Dynamo and `with torch.device(...)` know it by identity. So Python's profile hook
follows the calls of a module's constructor while that runs. It looks for one statement in which an
allocation is followed at once by `nn.Parameter`, `nn.Buffer` or `register_buffer`.

The hook gives way to a debugger, a coverage tool, a profiler and Dynamo, and holds no tensor.
"""

import sys
import threading
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from ranktrace._tracer.fingerprint.readable import memory_of
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.process.stacks import is_users_class, users_frames
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo, is_start_of_compilation
from ranktrace._tracer.torch_private.tensors import (
    MetadataUnobserved,
    pin_storage_key,
    storage_key,
    times_written,
)

# The hook slows Python down. Further instances of a class tell nothing new, and a constructor that
# makes this many calls is loading something.
_MAX_INSTANCES = 16
_MAX_CALLS = 20_000

_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided)
# The code of the functions that make a tensor part of a module, and their argument for it.
_WRAPPERS = {
    torch.nn.Parameter.__new__.__code__: "data",
    torch.nn.Buffer.__new__.__code__: "data",
    Module.register_buffer.__code__: "tensor",
}


class _Constructor(NamedTuple):
    """A running constructor. Its frame would keep its variables alive if the hook were taken."""

    frame_id: int
    filename: str


class ConstructorWatch:
    """Follows the running constructors of the user's modules, on the main thread."""

    def __init__(self) -> None:
        self._instances: IdentityMap[type, int] = IdentityMap()
        self._constructors: list[_Constructor] = []  # outermost first
        self._calls_left = 0
        self._allocation: tuple[FrameType, int] | None = None  # and its line, if it came last
        # By storage key: the version, and what keeps another storage from getting the key.
        self._uninitialised: dict[int, tuple[int, object]] = {}

    def follow(self, module: Module) -> None:
        """Follow the user's constructor that is calling `Module.__init__`, until it returns."""
        kind = type(module)
        instances = self._instances.get(kind) or 0
        if instances >= _MAX_INSTANCES or not is_users_class(kind):
            return
        if not self._is_hook_free() or threading.current_thread() is not threading.main_thread():
            return
        frames = users_frames()
        if not frames or frames[0].f_code.co_name != "__init__":
            return
        if sys.getprofile() is None:
            self._stop()  # in case an exception or a profiler ended the last watch
        self._instances[kind] = instances + 1
        self._constructors.append(_Constructor(id(frames[0]), frames[0].f_code.co_filename))
        self._calls_left = _MAX_CALLS
        sys.setprofile(self._on_call)

    def forget_classes(self) -> None:
        """Count instances afresh, for a new trace."""
        self._instances = IdentityMap()

    def is_uninitialised(self, tensor: torch.Tensor) -> bool:
        """Return whether a running constructor has allocated a tensor, and not written it since."""
        if not self._uninitialised or not memory_of(tensor):
            return False
        with MetadataUnobserved():
            allocated = self._uninitialised.get(storage_key(tensor))
            return allocated is not None and allocated[0] == times_written(tensor)

    def _is_hook_free(self) -> bool:
        # yappi sets the hook in a way that `getprofile` does not show.
        is_unused = sys.getprofile() in (None, self._on_call) and "yappi" not in sys.modules
        return is_unused and sys.gettrace() is None

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        allocation, self._allocation = self._allocation, None
        self._calls_left -= 1
        if self._calls_left <= 0 or sys.gettrace() is not None or is_start_of_compilation(frame):
            self._stop()
        elif event == "c_return":
            if function in _ALLOCATORS:
                self._note_allocation(frame)
        elif event == "call":
            if allocation and frame.f_code in _WRAPPERS:
                self._note_wrapper(frame, *allocation)
        elif event == "return":
            while self._constructors and id(frame) == self._constructors[-1].frame_id:
                self._constructors.pop()
            if not self._constructors:
                self._stop()

    def _note_allocation(self, frame: FrameType) -> None:
        # torch's own layers initialise what they allocate.
        if frame.f_code.co_filename == self._constructors[-1].filename:
            self._allocation = (frame, frame.f_lineno)

    def _note_wrapper(self, wrapper: FrameType, allocator: FrameType, line: int) -> None:
        # A call begins on or before the line of its argument, and a later statement after it.
        if wrapper.f_back is allocator and allocator.f_lineno <= line:
            tensor = wrapper.f_locals.get(_WRAPPERS[wrapper.f_code])
            if type(tensor) is torch.Tensor and memory_of(tensor):
                with MetadataUnobserved():
                    pin = pin_storage_key(tensor)
                    self._uninitialised[storage_key(tensor)] = (times_written(tensor), pin)

    def _stop(self) -> None:
        if sys.getprofile() == self._on_call:
            sys.setprofile(None)
        self._calls_left = 0  # a profiler may put back the hook that it found
        self._constructors.clear()
        self._uninitialised.clear()


hide_from_dynamo(ConstructorWatch._on_call, callees_too=True)
