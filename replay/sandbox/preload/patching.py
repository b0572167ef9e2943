"""Replaces a builtin function with an object that pickles and binds as the original does."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


class _BuiltinReplacement:
    """Like a builtin and unlike a function, this gets no `self` when it is stored in a class."""

    def __init__(self, module: ModuleType, name: str, replacement: Function) -> None:
        functools.update_wrapper(self, getattr(module, name), updated=())
        self.__module__ = module.__name__
        self._name = name
        self._replacement = replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def replace_builtin(module: ModuleType, name: str, replacement: Function) -> None:
    original = getattr(module, name)
    builtin = _BuiltinReplacement(module, name, replacement)
    setattr(module, name, builtin)
    # shutil and others look functions up in these sets.
    for supported in (
        os.supports_dir_fd,
        os.supports_fd,
        os.supports_follow_symlinks,
        os.supports_effective_ids,
    ):
        if original in supported:
            supported.add(builtin)
