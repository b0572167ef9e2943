"""Finds the user's own lines on the call stack, and reads the files that they are in.

A `Stack` holds only the user's frames, innermost first. If the user's code has called an installed
package, such as a trainer, that package's innermost frame goes in front of them.
`format/locations.py` decides when that frame is shown.
"""

import functools
import hashlib
import importlib.util
import linecache
import os
import re
import sys
import sysconfig
from traceback import walk_stack
from types import FrameType, FunctionType, ModuleType, TracebackType

# Plain tuples, since a stack is made, hashed and compared for every event.
Frame = tuple[str, int, str]  # file, line, function
Stack = tuple[Frame, ...]

_MAX_FRAMES = 8
_MAX_SOURCE_BYTES = 1 << 20  # a larger file is not copied into the trace
_INSTALL_FOLDERS = ("/site-packages/", "/dist-packages/")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# These are libraries also when they are installed from a checkout.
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
# These modules only pass a call on to torch, so the line to act on is their caller's.
_PASS_THROUGH = re.compile(
    r"(?:ranktrace|torch|accelerate|deepspeed|peft|lightning\.fabric|lightning_fabric"
    r"|lightning_utilities|tqdm|wrapt|decorator|typing_extensions)(?:\.|$)"
)

# By a code object's file name: its absolute path, or "" if the file is not the user's.
_user_paths: dict[str, str] = {}
_library_paths: dict[str, str] = {}  # the same for installed packages that may run a loop
library_files: set[str] = set()  # the values of `_library_paths`
loop_lines: set[str] = set()  # the user's lines that are known to have handed over the loop


def current_stack() -> Stack:
    """Return the user's stack on this thread."""
    return stack_from(sys._getframe(1))


def construction_stack() -> Stack:
    """Return the current stack without constructors, which say less than their callers."""
    stack = current_stack()
    return tuple(frame for frame in stack if frame[2] != "__init__") or stack


def stack_from(frame: FrameType | None, caller: FrameType | None = None) -> Stack:
    """Return the user's stack from this frame outwards.

    `caller` is a frame of another thread that waits for this one. The stack goes on there.
    """
    found: list[Frame] = []
    library_frame = None
    outermost = None
    while frame is not None:
        file = frame.f_code.co_filename
        # Most frames are known to be a library's, and are passed without a call.
        path = _user_paths.get(file)
        if path is None:
            path = _user_path(frame)
        if path:
            found.append((path, frame.f_lineno, frame.f_code.co_name))
            if len(found) == _MAX_FRAMES:
                break
        elif file in _library_paths and not library_frame and not found:
            library_frame = (_library_paths[file], frame.f_lineno, frame.f_code.co_name)
        outermost = frame
        frame = frame.f_back
        if frame is None:
            frame, caller = caller, None
    if library_frame is None:
        return tuple(found)
    # With `python -c` no frame is the user's.
    if found or (outermost and outermost.f_globals.get("__name__") == "__main__"):
        return (library_frame, *found)
    return ()


def traceback_stack(traceback: TracebackType | None) -> Stack:
    """Return the user's stack at the point where an exception was raised."""
    found: list[Frame] = []
    library_frames: Stack = ()  # at most one
    while traceback is not None:
        code = traceback.tb_frame.f_code
        line = traceback.tb_lineno
        if path := _user_path(traceback.tb_frame):
            found.append((path, line, code.co_name))
            library_frames = ()
        elif code.co_filename in _library_paths:
            library_frames = ((_library_paths[code.co_filename], line, code.co_name),)
        traceback = traceback.tb_next
    return library_frames + tuple(reversed(found))[:_MAX_FRAMES]


def users_frames(innermost: FrameType | None = None) -> list[FrameType]:
    """Return the frame objects of the user's running code, innermost first."""
    return [frame for frame, _ in walk_stack(innermost or sys._getframe(1)) if _user_path(frame)]


def is_called_by_user(through: tuple[str, ...]) -> bool:
    """Return whether the user's code called one of these modules directly, and that called us."""
    has_passed_through = False
    for frame, _ in walk_stack(sys._getframe(1)):
        module = str(frame.f_globals.get("__name__"))
        if module in through:
            has_passed_through = True
        elif not module.startswith("ranktrace._"):
            return has_passed_through and bool(_user_path(frame))
    return False


def is_users_class(kind: type) -> bool:
    """Return whether a class is defined in the user's code, and not in a library."""
    module = getattr(kind, "__module__", None)
    return isinstance(module, str) and _is_users_module(module)


def is_launcher_script() -> bool:
    """Return whether the main script has imported nothing of torch, and so cannot itself train."""
    main_globals = getattr(sys.modules.get("__main__"), "__dict__", {})
    for value in list(main_globals.values()):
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
    """Return a source file's "text", and its "sha256" if it is on disk; None if it has no text."""
    try:
        if os.path.getsize(path) > _MAX_SOURCE_BYTES:
            return None
        with open(path, "rb") as file:
            data = file.read()
    except OSError:
        lines = linecache.getlines(path)  # a notebook's cell, or a file in a zip application
        return {"text": "".join(lines)} if lines else None
    try:
        text = importlib.util.decode_source(data)
    except (SyntaxError, UnicodeDecodeError):  # an import lets undeclared Latin-1 pass in comments
        text = re.sub(r"\r\n?", "\n", data.decode("latin-1"))
    return {"text": text, "sha256": hashlib.sha256(data).hexdigest()}


def _user_path(frame: FrameType) -> str:
    """Return the absolute path of a frame's file if that is the user's, and else ""."""
    file = frame.f_code.co_filename
    path = _user_paths.get(file)
    if path is not None:
        return path
    if file.startswith("<"):  # generated code has no end of names, so it is not cached
        return ""
    module = str(frame.f_globals.get("__name__"))
    package = module.partition(".")[0]
    path = os.path.abspath(file) if _is_users_file(file, package) else ""
    is_library = package in _FRAMEWORKS or _is_installed(file)
    if not path and is_library and not _PASS_THROUGH.match(module):
        _library_paths[file] = os.path.abspath(file)
        library_files.add(_library_paths[file])
    _user_paths[file] = path
    return path


@functools.lru_cache(1024)
def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return isinstance(file, str) and _is_users_file(file, name.partition(".")[0])


def _is_users_file(file: str, package: str) -> bool:
    if package in _FRAMEWORKS:
        return False
    if _is_installed(file):
        # A program that is run as `python -m package.train` is the user's wherever it lies.
        main_package = getattr(sys.modules.get("__main__"), "__package__", None) or ""
        return package in ("__main__", "__mp_main__", main_package.partition(".")[0])
    return not file.startswith(_STANDARD_LIBRARY)


def _is_installed(file: str) -> bool:
    return any(folder in file for folder in _INSTALL_FOLDERS)
