"""Finds the user's own lines on the call stack, and reads the files that they are in."""

import functools
import hashlib
import importlib.util
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from traceback import walk_stack
from types import FrameType, TracebackType

Frame = tuple[str, int, str]  # file, line, function
Stack = tuple[Frame, ...]  # innermost first

_MOST_FRAMES = 8
_LARGEST_SOURCE = 1 << 20
_INSTALLED = ("/site-packages/", "/dist-packages/")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# Libraries also when they are installed from a checkout.
_FRAMEWORKS = {
    "ranktrace",
    "torch",
    "accelerate",
    "deepspeed",
    "lightning",
    "pytorch_lightning",
    "peft",
    "transformers",
}

_paths: dict[
    str, str
] = {}  # a code object's file name -> its absolute path, or "" if not the user's


def current_stack() -> Stack:
    return stack_from(sys._getframe(1))


def stack_from(frame: FrameType | None) -> Stack:
    found: list[Frame] = []
    while frame is not None:
        # Most frames are known to be a library's, and are passed without a call.
        if _paths.get(frame.f_code.co_filename) != "" and (path := _users_path(frame)):
            found.append((path, frame.f_lineno, frame.f_code.co_name))
            if len(found) == _MOST_FRAMES:
                break
        frame = frame.f_back
    return tuple(found)


def is_called_by_user(through: tuple[str, ...]) -> bool:
    """Whether the user's code called one of these modules, and that called us."""
    has_passed = False
    for frame, _ in walk_stack(sys._getframe(1)):
        module = str(frame.f_globals.get("__name__"))
        if module in through:
            has_passed = True
        elif not module.startswith("_ranktrace"):
            return has_passed and bool(_users_path(frame))
    return False


def users_frames(innermost: FrameType | None = None) -> list[FrameType]:
    """Innermost first."""
    return [frame for frame, _ in walk_stack(innermost or sys._getframe(1)) if _users_path(frame)]


def is_users_class(kind: type) -> bool:
    module = getattr(kind, "__module__", None)
    return isinstance(module, str) and _is_users_module(module)


def traceback_stack(traceback: TracebackType | None) -> Stack:
    found: list[Frame] = []
    while traceback is not None:
        if path := _users_path(traceback.tb_frame):
            found.append((path, traceback.tb_lineno, traceback.tb_frame.f_code.co_name))
        traceback = traceback.tb_next
    return tuple(reversed(found))[:_MOST_FRAMES]


def read_source(path: str) -> dict[str, str] | None:
    try:
        if os.path.getsize(path) > _LARGEST_SOURCE:
            return None
        with open(path, "rb") as file:
            data = file.read()
    except OSError:
        lines: Iterable[str] = linecache.getlines(path)  # a notebook's cell, a zip application
        return {"text": "".join(lines)} if lines else None
    try:
        text = importlib.util.decode_source(data)
    except (SyntaxError, UnicodeDecodeError):  # an import lets undeclared Latin-1 pass in comments
        text = re.sub(r"\r\n?", "\n", data.decode("latin-1"))
    return {"text": text, "sha256": hashlib.sha256(data).hexdigest()}


def _users_path(frame: FrameType) -> str:
    name = frame.f_code.co_filename
    if (path := _paths.get(name)) is None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if name.startswith("<"):  # generated code has no end of names, so it is not cached
            return ""
        path = _paths[name] = os.path.abspath(name) if _is_users(name, package) else ""
    return path


@functools.lru_cache(1024)
def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return isinstance(file, str) and _is_users(file, name.partition(".")[0])


def _is_users(file: str, package: str) -> bool:
    if package in _FRAMEWORKS or package.startswith("_ranktrace"):
        return False
    if any(part in file for part in _INSTALLED):
        # A program that is run as `python -m package.train` is the user's wherever it lies.
        main = getattr(sys.modules.get("__main__"), "__package__", None) or ""
        return package in ("__main__", "__mp_main__", main.partition(".")[0])
    return not file.startswith(_STANDARD_LIBRARY)
