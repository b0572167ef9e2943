"""Redirects the paths given to libraries that open files from native code."""

import functools
import importlib.util
import inspect
import os
import posix
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Literal, NamedTuple

from ranktrace._replay.sandbox.preload.patching import Function
from ranktrace._replay.sandbox.preload.shadow import ShadowTree

# What a function does with a path. With "mode", its next argument says that, as in `open`.
_Use = Literal["read", "overwrite", "update", "mode"]


class _PathArgument(NamedTuple):
    """The argument of a library's function that is a path."""

    function: str
    position: int
    keyword: str
    use: _Use


_PATH_ARGUMENTS = {
    "torch.serialization": [
        _PathArgument("save", 1, "f", "overwrite"),
        _PathArgument("load", 0, "f", "read"),
    ],
    "torch.jit._serialization": [_PathArgument("load", 0, "f", "read")],
    "torch.jit._script": [_PathArgument("RecursiveScriptModule.save", 1, "f", "overwrite")],
    "torch.distributed.rendezvous": [_PathArgument("FileStore", 0, "file_name", "update")],
    "safetensors": [
        _PathArgument("serialize_file", 1, "filename", "overwrite"),
        _PathArgument("safe_open", 0, "filename", "read"),
    ],
    "tokenizers": [
        _PathArgument("Tokenizer.save", 1, "path", "overwrite"),
        _PathArgument("Tokenizer.from_file", 0, "path", "read"),
    ],
    "h5py._hl.files": [_PathArgument("make_fid", 0, "name", "mode")],
    "pyarrow": [_PathArgument("memory_map", 0, "path", "mode")],
    "sqlite3": [_PathArgument("connect", 0, "database", "update")],
}
_USE_BY_MODE: dict[str, _Use] = {"r": "read", "rb": "read", "w": "overwrite"}


def patch_on_import(shadow: ShadowTree) -> None:
    """Patch each library of the table when the script imports it."""
    sys.meta_path.insert(0, _PatchingFinder(shadow))


class _PatchingFinder:
    """Lets the other finders find a module, and patches it after it has run."""

    def __init__(self, shadow: ShadowTree) -> None:
        self._shadow = shadow
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _PATH_ARGUMENTS or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_patch(module: ModuleType) -> None:
                run(module)
                for argument in _PATH_ARGUMENTS.get(module.__name__, ()):
                    # In another version of the library the write is refused, which is safe.
                    with suppress(AttributeError, TypeError):
                        _patch(module, argument, self._shadow)

            spec.loader.exec_module = run_and_patch  # type: ignore[method-assign]
        return spec


def _patch(module: ModuleType, argument: _PathArgument, shadow: ShadowTree) -> None:
    *owners, name = argument.function.split(".")
    owner = functools.reduce(getattr, owners, module)
    original: Function = getattr(owner, name)
    position, keyword = argument.position, argument.keyword

    @functools.wraps(original, updated=())
    def redirected(*args: Any, **kwargs: Any) -> Any:
        use = argument.use
        if use == "mode":
            mode = args[position + 1] if len(args) > position + 1 else kwargs.get("mode", "r")
            use = _USE_BY_MODE.get(mode, "update")
        if len(args) > position:
            path = _locate(shadow, args[position], use)
            args = (*args[:position], path, *args[position + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = _locate(shadow, kwargs[keyword], use)
        return original(*args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(redirected) if is_static else redirected)


def _locate(shadow: ShadowTree, path: object, use: str) -> object:
    """Return the path that the library should open in place of `path`."""
    if not isinstance(path, str | bytes | os.PathLike):
        return path  # an open file
    text = os.fsdecode(path)
    if text == ":memory:" or text.startswith("file:"):
        return path  # SQLite's names that are not paths
    try:
        entry = shadow.find(text)
    except OSError:
        return path  # the library reports it in its own way
    if use == "read":
        location = entry.location
    else:
        location = shadow.for_writing(entry, keep_content=use == "update")
    # Unchanged where possible: torch.load goes by the suffix, which a link's target may lack.
    with suppress(OSError):
        if os.path.samestat(posix.stat(text), posix.stat(location)):
            return path
    return os.fsencode(location) if isinstance(path, bytes) else location
