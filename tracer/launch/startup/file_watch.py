"""Tells `config_files` about each YAML, JSON or TOML file that the program opens or replaces.

It wraps `open`, through which pathlib, the YAML libraries, OmegaConf and Hydra all go, and the two
functions that rename files. An audit hook would be slower: Python would also call it for each frame
of each stack that the recorder reads.
"""

import builtins
import functools
import io
import os
from collections.abc import Callable
from typing import Any

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml")

# Takes the path as the program gave it, and whether the program writes to it.
FileListener = Callable[[str, bool], None]


def watch_files(listener: FileListener) -> None:
    """Call `listener` after every successful open or rename of a possible config file."""

    def after_open(file: Any = None, mode: Any = "r", *_args: Any, **_kwargs: Any) -> None:
        if path := _config_path(file):
            listener(path, "r" not in mode or "+" in mode)

    def after_rename(src: Any = None, dst: Any = None, **_kwargs: Any) -> None:
        if path := _config_path(dst):
            listener(path, True)

    vars(builtins)["open"] = vars(io)["open"] = _WatchedFunction(io.open, after_open)
    for name in ("replace", "rename"):
        original = getattr(os, name)
        watched = _WatchedFunction(original, after_rename)
        vars(os)[name] = watched
        if original in os.supports_dir_fd:
            os.supports_dir_fd.add(watched)


class _WatchedFunction:
    """Wraps a built-in function, and passes the arguments of each successful call to `report`.

    A Python function would become a bound method when used as a class attribute, which the
    built-in does not. So this is a callable object.
    """

    def __init__(self, original: Callable[..., Any], report: Callable[..., None]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original = original
        self._report = report
        self._name = original.__name__
        self.__module__ = "io" if self._name == "open" else "os"  # where pickle looks for it

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self._original(*args, **kwargs)
        except BaseException as error:
            if error.__traceback__:  # leave our frame out of the traceback that the user sees
                error.__traceback__ = error.__traceback__.tb_next
            raise
        self._report(*args, **kwargs)
        return result

    def __reduce__(self) -> str:
        return self._name


def _config_path(file: Any) -> str | None:
    """Return `file` as a string if it is a path with the suffix of a config file."""
    if isinstance(file, str | bytes | os.PathLike):
        path = os.fsdecode(file)
        if path.lower().endswith(_CONFIG_SUFFIXES):
            return path
    return None
