"""Private APIs of torch's dispatcher: operator kernels, schemas and dispatch modes.

The probe of collectives taps operators, and the level `op` uses a dispatch mode.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo

_C: Any = torch._C


def tap_operator(library: torch.library.Library, name: str, tap: Callable[..., Any]) -> None:
    """Call `tap(run, arguments)` for each call of an operator, also from C++ and compiled code.

    `run()` performs the call; unlike `get_kernel`, it releases the GIL. `arguments` maps
    names to values, defaults included.
    """
    operator = getattr(getattr(torch.ops, library.ns), name).default
    names = [argument.name for argument in operator._schema.arguments]
    defaults = [argument.default_value for argument in operator._schema.arguments]
    keys_below = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)

    def kernel(keys: Any, *args: Any) -> Any:
        arguments = dict(zip(names, [*args, *defaults[len(args) :]], strict=True))
        return tap(lambda: operator.redispatch(keys & keys_below, *args), arguments)

    hide_from_dynamo(kernel, callees_too=True)
    library.impl(name, kernel, "BackendSelect", with_keyset=True)


@functools.cache
def written_arguments(operator: Any) -> frozenset[int | str]:
    """Return both the positions and the names of the arguments that an operator writes."""
    if not hasattr(operator, "_schema"):
        return frozenset()
    written: set[int | str] = set()
    for position, argument in enumerate(operator._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            written.update((position, argument.name))
    return frozenset(written)


class DispatchMode(TorchDispatchMode):
    """A mode under which `torch.compile` still compiles. Under others it silently runs eagerly."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo; subclasses use `hide_from_dynamo` instead


def has_dispatch_mode(mode: DispatchMode) -> bool:
    """Return whether `mode` is on this thread's stack of dispatch modes."""
    depth = _C._len_torch_dispatch_stack()
    return any(_C._get_dispatch_stack_at(index) is mode for index in range(depth))


def set_lowest_dispatch_mode(mode: DispatchMode, present: bool) -> None:
    """Put `mode` at the bottom of this thread's stack of modes, or take it off the stack.

    At the bottom, it lets each of the user's own modes still pop itself.
    """
    popped = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
    if present:
        _C._push_on_torch_dispatch_stack(mode)
    for other in reversed(popped):
        if other is not mode:
            _C._push_on_torch_dispatch_stack(other)


@contextlib.contextmanager
def modes_and_autocast_off() -> Iterator[None]:
    """Run ops as they are written. Subclasses still work, and so does a mode entered inside."""
    with _disable_current_modes(), _C._DisableAutocast():
        yield


def is_faking() -> bool:
    """Return whether ops now run for their shapes alone, as when DTensor plans one."""
    keys = _C._TorchDispatchModeKey
    return _C._len_torch_dispatch_stack() > 0 and any(
        _C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.FUNCTIONAL, keys.PROXY)
    )


class ModeSubstitute:
    """Passes operators to a dispatch mode while the mode itself is off.

    The substitute is the fallback kernel of a dispatch key that lies next to the key of modes and
    that torch leaves unused. Unlike a mode, it does not make C++ take every tensor for a subclass.
    It cannot replace the mode throughout, because compiled functions guard on the thread's keys.
    """

    _UNUSED_KEY = _C._parse_dispatch_key("Fake")
    _KEY_ABOVE_AUTOGRAD = _C.DispatchKey.PythonTLSSnapshot

    def __init__(self, mode: DispatchMode) -> None:
        self._mode = mode
        self._own_keys = _C.DispatchKeySet(self._UNUSED_KEY)
        mode_keys = _C.DispatchKeySet(_C.DispatchKey.Python)
        self._inner_keys = _C._dispatch_keyset_full_after(self._KEY_ABOVE_AUTOGRAD) - mode_keys
        from_modes_down = _C._dispatch_keyset_full_after(_C.DispatchKey.Python) | mode_keys
        self._handled_keys = (_C._dispatch_keyset_full() - from_modes_down) | self._own_keys
        # A library's kernels are removed when it is collected.
        self._fallback_library = torch.library.Library("_", "IMPL")
        self._aten_library = torch.library.Library("aten", "IMPL")
        self._fallback_library.fallback(self._dispatch, "Fake")

    @classmethod
    def is_available(cls) -> bool:
        """Return whether this version of torch has the key, and leaves it unused."""
        key = cls._UNUSED_KEY
        return key is not None and not _C._dispatch_has_backend_fallback(key)

    def intercept(self, operator: Any, kernel: Callable[..., Any]) -> None:
        """Call `kernel(run, args)` above autograd, whenever a mode or a subclass is involved.

        `run(substituted)` performs the call: under the substitute, or else under the mode.
        """
        original = torch.library.get_kernel(operator, self._KEY_ABOVE_AUTOGRAD)

        def entry(keys: Any, *args: Any, **kwargs: Any) -> Any:
            def run(substituted: bool) -> Any:
                if not substituted or not self.take_over():
                    return original.call_boxed(keys, *args, **kwargs)
                try:
                    inner = (keys & self._inner_keys) | self._own_keys
                    return operator.redispatch(inner, *args, **kwargs)
                finally:
                    _C._dispatch_tls_set_dispatch_key_included(self._UNUSED_KEY, False)
                    set_lowest_dispatch_mode(self._mode, True)

            return kernel(run, args)

        hide_from_dynamo(entry, callees_too=True)
        self._aten_library.impl(operator, entry, self._KEY_ABOVE_AUTOGRAD.name, with_keyset=True)

    def take_over(self) -> bool:
        """Replace the mode on this thread, unless another mode is on too, and say if that worked.

        In a backward pass, autograd undoes the replacement after each node.
        """
        if _C._len_torch_dispatch_stack() != 1 or not has_dispatch_mode(self._mode):
            return False
        set_lowest_dispatch_mode(self._mode, False)
        _C._dispatch_tls_set_dispatch_key_included(self._UNUSED_KEY, True)
        return True

    def _dispatch(self, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _C._ExcludeDispatchKeyGuard(self._handled_keys):
            return self._mode.__torch_dispatch__(operator, (), args, kwargs)  # type: ignore[no-untyped-call]


hide_from_dynamo(ModeSubstitute._dispatch, callees_too=True)
