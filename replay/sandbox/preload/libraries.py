"""Under Landlock, redirect the libraries that open files from native code, once imported."""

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
from ranktrace._replay.sandbox.preload.shadow import Shadow


class _PathArgument(NamedTuple):
    function: str
    position: int
    keyword: str
    # "mode": the next argument is a mode, as in `open`
    use: Literal["read", "overwrite", "update", "mode"]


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


def patch_on_import(shadow: Shadow) -> None:
    sys.meta_path.insert(0, _Finder(shadow))


class _Finder:
    """Lets the other finders find a module, and patches it after it has run."""

    def __init__(self, shadow: Shadow) -> None:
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


def _patch(module: ModuleType, argument: _PathArgument, shadow: Shadow) -> None:
    *owners, name = argument.function.split(".")
    owner = functools.reduce(getattr, owners, module)
    original: Function = getattr(owner, name)
    position, keyword = argument.position, argument.keyword

    @functools.wraps(original, updated=())
    def redirected(*args: Any, **kwargs: Any) -> Any:
        use = argument.use
        if use == "mode":
            mode = args[position + 1] if len(args) > position + 1 else kwargs.get("mode", "r")
            use = "read" if mode in ("r", "rb") else "overwrite" if mode == "w" else "update"
        if len(args) > position:
            path = _locate(shadow, args[position], use)
            args = (*args[:position], path, *args[position + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = _locate(shadow, kwargs[keyword], use)
        return original(*args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(redirected) if is_static else redirected)


def _locate(shadow: Shadow, path: object, use: str) -> object:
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
