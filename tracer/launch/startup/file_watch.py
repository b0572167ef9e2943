"""Reports the YAML, JSON and TOML files that a program opens or replaces.

It stands in for `open`, through which pathlib, the YAML libraries, OmegaConf and Hydra all go. An
audit hook would also be called for each frame of each stack that the recorder reads.
"""

import builtins
import functools
import io
import os
from collections.abc import Callable
from typing import Any

_SUFFIXES = (".yaml", ".yml", ".json", ".toml")

Listener = Callable[[str, bool], None]  # a path as the program gave it, and whether it writes


def watch_files(listener: Listener) -> None:
    def opened(file: Any = None, mode: Any = "r", *_args: Any, **_kwargs: Any) -> None:
        if path := _config_path(file):
            listener(path, "r" not in mode or "+" in mode)

    def renamed(src: Any = None, dst: Any = None, **_kwargs: Any) -> None:
        if path := _config_path(dst):
            listener(path, True)

    vars(builtins)["open"] = vars(io)["open"] = _Watched(io.open, opened)
    for name in ("replace", "rename"):
        original = getattr(os, name)
        vars(os)[name] = watched = _Watched(original, renamed)
        if original in os.supports_dir_fd:
            os.supports_dir_fd.add(watched)


class _Watched:
    """An object and not a function, so that it stays unbound as a class attribute."""

    def __init__(self, original: Callable[..., Any], report: Callable[..., None]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._report = original, report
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
    if isinstance(file, str | bytes | os.PathLike):
        path = os.fsdecode(file)
        if path.lower().endswith(_SUFFIXES):
            return path
    return None
