"""Runs a callback right after the user's program imports a module, without importing it first.

This is how the recorder attaches when torch is imported, and how adapters and probes wait for
their frameworks.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

ImportCallback = Callable[[ModuleType], None]

_callbacks: dict[str, list[ImportCallback]] = {}  # by the name of the module that they wait for


def when_imported(name: str, callback: ImportCallback) -> None:
    """Call `callback` with the module `name` once it is imported, or now if it already is."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _callbacks.setdefault(name, []).append(callback)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _CallbackFinder:
    """Lets the other finders locate an awaited module, and then wraps its loader."""

    def __init__(self) -> None:
        # Other import hooks also delegate to every finder, and so would call us again.
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _callbacks or name in self._searching:
            return None
        self._searching.add(name)
        try:
            for finder in sys.meta_path:
                if not hasattr(finder, "find_spec"):
                    continue
                spec = finder.find_spec(name, path, target)
                if spec is None:
                    continue
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _CallbackLoader(spec)  # type: ignore[assignment]
                return spec
        finally:
            self._searching.discard(name)
        return None


class _CallbackLoader:
    """Wraps the real loader, and runs the callbacks once the module has been executed.

    Finding a module is not enough, since libraries often only check whether one is installed.
    """

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        for callback in _callbacks.pop(self._spec.name, []):
            callback(module)


_FINDER = _CallbackFinder()
