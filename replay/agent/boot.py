"""Loads the agent inside training, where `tracer` and `replay` may be the user's own modules.

The package gets a private name, and its imports of `tracer` lead to the injected recorder.
"""

import builtins
import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_PACKAGE = "_ranktrace_replay"


def attach(recorder: Any) -> None:
    folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location(_PACKAGE, os.path.join(folder, "__init__.py"))
    assert spec is not None
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    sys.meta_path.insert(0, _Finder())
    importlib.import_module(f"{_PACKAGE}.agent.conductor").Conductor(recorder)


def _import(name: str, *args: Any, **kwargs: Any) -> ModuleType:
    is_absolute = not (args[3] if len(args) > 3 else kwargs.get("level"))
    if is_absolute and name.partition(".")[0] == "tracer":
        name = "_ranktrace" + name.removeprefix("tracer")
    return builtins.__import__(name, *args, **kwargs)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, _target: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{_PACKAGE}.") else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec
