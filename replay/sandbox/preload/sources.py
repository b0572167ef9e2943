"""Without an overlay, makes Python run the replaced text of source files.

Python opens scripts and modules from native code, which the redirected `open` does not reach.
"""

import functools
import io
import os
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, SimpleNamespace
from typing import Any

from ranktrace._replay.sandbox.preload.patching import replace_builtin


def install(replaced: list[str]) -> None:
    """Patch the import system for the `replaced` files. Call it once `open` is redirected."""
    plain = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        if os.path.realpath(loader.path) not in replaced:
            return plain(loader, fullname)
        with open(loader.path, "rb") as file:  # past the cached bytecode too
            return compile(file.read(), loader.path, "exec", dont_inherit=True)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
    replace_builtin(io, "open_code", functools.partial(open, mode="rb"))  # for runpy
    script = os.path.join(os.getcwd(), sys.argv[0])
    if os.path.realpath(script) in replaced:
        sys.path_importer_cache[script] = _ScriptImporter(script)


class _ScriptImporter:
    """Loads the main script. Python asks for an importer of its path, as for a zip archive."""

    def __init__(self, path: str) -> None:
        self._path = path

    def find_spec(self, name: str, _target: object = None) -> Any:
        if name != "__main__":
            return None
        del sys.path_importer_cache[self._path]
        sys.path[sys.path.index(self._path)] = os.path.dirname(os.path.realpath(self._path))
        # Without a name, or multiprocessing would take the script for a module.
        return SimpleNamespace(
            name=None,
            parent=None,
            cached=None,
            submodule_search_locations=None,
            origin=self._path,
            loader=SourceFileLoader(name, self._path),
        )
