"""Lets our packages import each other by their plain names, while they go by private ones.

A program may well have a `tracer`, an `analyzer` or a `replay` of its own. So an `import` in our
code, and only there, is redirected.
"""

import builtins
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def install(prefix: str, aliases: Mapping[str, str]) -> None:
    """For modules whose names begin with `prefix`. `aliases` has each package's private name.

    One that is not loaded yet must end in the plain name, as `_ranktrace.replay` does.
    """
    sys.meta_path.insert(0, _Finder(prefix, aliases))


class _Finder:
    def __init__(self, prefix: str, aliases: Mapping[str, str]) -> None:
        self._prefix, self._aliases = prefix, aliases

    def find_spec(
        self, name: str, path: Sequence[str] | None, _target: object = None
    ) -> ModuleSpec | None:
        if not name.startswith(self._prefix):
            return None
        spec = PathFinder.find_spec(name, [_HOME] if name in self._aliases.values() else path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
            spec.loader_state = self._import
        return spec

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        package, dot, rest = name.partition(".")
        if level or (alias := self._aliases.get(package)) is None:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(alias + dot + rest, globals, locals, fromlist)
        return module if fromlist else sys.modules[alias]


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": module.__spec__.loader_state}
        super().exec_module(module)
