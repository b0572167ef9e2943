"""Finds the user's own lines on the call stack, and reads the files that they are in.

In front of them goes the innermost line of an installed package that they called, if there is
one. `format.locations` decides when that is shown.
"""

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
from types import FrameType, FunctionType, ModuleType, TracebackType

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

# These pass a call on to torch, so the line to act on is their caller's.
_PASS_THROUGH = re.compile(
    r"(?:ranktrace|torch|accelerate|deepspeed|peft|lightning\.fabric|lightning_fabric"
    r"|lightning_utilities|tqdm|wrapt|decorator|typing_extensions)(?:\.|$)"
)

# By a code object's file name: its absolute path, or "" if it is not the user's.
_paths: dict[str, str] = {}
_library_paths: dict[str, str] = {}  # the same for installed packages that may run a loop
library_files: set[str] = set()  # the values of that
loop_lines: set[str] = set()  # the user's lines that are known to have handed over the loop


def current_stack() -> Stack:
    return stack_from(sys._getframe(1))


def stack_from(frame: FrameType | None) -> Stack:
    found: list[Frame] = []
    library = outermost = None
    while frame is not None:
        name = frame.f_code.co_filename
        # Most frames are known to be a library's, and are passed without a call.
        if _paths.get(name) != "" and (path := _users_path(frame)):
            found.append((path, frame.f_lineno, frame.f_code.co_name))
            if len(found) == _MOST_FRAMES:
                break
        elif name in _library_paths and not library and not found:
            library = (_library_paths[name], frame.f_lineno, frame.f_code.co_name)
        outermost, frame = frame, frame.f_back
    # With `python -c` no frame is the user's. On autograd's thread, the parent call has the stack.
    if library and (found or (outermost and outermost.f_globals.get("__name__") == "__main__")):
        return (library, *found)
    return tuple(found)


def is_called_by_user(through: tuple[str, ...]) -> bool:
    """Whether the user's code called one of these modules, and that called us."""
    has_passed = False
    for frame, _ in walk_stack(sys._getframe(1)):
        module = str(frame.f_globals.get("__name__"))
        if module in through:
            has_passed = True
        elif not module.startswith("ranktrace._"):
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
    library: Stack = ()
    while traceback is not None:
        code, line = traceback.tb_frame.f_code, traceback.tb_lineno
        if path := _users_path(traceback.tb_frame):
            found.append((path, line, code.co_name))
            library = ()
        elif code.co_filename in _library_paths:
            library = ((_library_paths[code.co_filename], line, code.co_name),)
        traceback = traceback.tb_next
    return library + tuple(reversed(found))[:_MOST_FRAMES]


def is_launcher_script() -> bool:
    """Whether the main script has imported nothing of torch, and so cannot do the training."""
    for value in list(getattr(sys.modules.get("__main__"), "__dict__", {}).values()):
        if issubclass(type(value), ModuleType):
            module = object.__getattribute__(value, "__name__")  # a lazy module must not load
        elif issubclass(type(value), type | FunctionType):
            module = value.__module__
        else:
            continue
        if str(module).partition(".")[0] == "torch":
            return False
    return True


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
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if name.startswith("<"):  # generated code has no end of names, so it is not cached
            return ""
        path = os.path.abspath(name) if _is_users(name, package) else ""
        is_installed = package in _FRAMEWORKS or any(part in name for part in _INSTALLED)
        if not path and is_installed and not _PASS_THROUGH.match(module):
            _library_paths[name] = os.path.abspath(name)
            library_files.add(_library_paths[name])
        _paths[name] = path
    return path


@functools.lru_cache(1024)
def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return isinstance(file, str) and _is_users(file, name.partition(".")[0])


def _is_users(file: str, package: str) -> bool:
    if package in _FRAMEWORKS or package == "ranktrace":
        return False
    if any(part in file for part in _INSTALLED):
        # A program that is run as `python -m package.train` is the user's wherever it lies.
        main = getattr(sys.modules.get("__main__"), "__package__", None) or ""
        return package in ("__main__", "__mp_main__", main.partition(".")[0])
    return not file.startswith(_STANDARD_LIBRARY)
