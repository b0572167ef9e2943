"""The part of the API that reads traces. Importing it makes our other packages safe to use.

A program may well have a `tracer`, an `analyzer` or a `replay` of its own. So ours are loaded as
submodules of this package, and an `import` in our code, and only there, is redirected to those.
"""

import builtins
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_PACKAGES = ("tracer", "analyzer", "replay")
_HOME = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    package = name.partition(".")[0]
    if level or package not in _PACKAGES:
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = builtins.__import__(f"{__name__}.{name}", globals, locals, fromlist)
    return module if fromlist else sys.modules[f"{__name__}.{package}"]


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith("ranktrace._"):
            return None
        is_package = name.removeprefix(f"{__name__}.") in _PACKAGES
        spec = PathFinder.find_spec(name, [_HOME] if is_package else path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


def _goes_by_its_own_name() -> bool:
    """As in the `trace` command, whose classes a file of own rules must get."""
    file = getattr(sys.modules.get("analyzer"), "__file__", None) or os.devnull
    return os.path.realpath(os.path.dirname(file)) == os.path.realpath(f"{_HOME}/analyzer")


if not _goes_by_its_own_name():
    sys.meta_path.insert(0, _Finder())
