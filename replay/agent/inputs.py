"""Lists what a script takes from outside itself: variables, the clock, files and the like.

`isolate/unrecorded_inputs.py` reads the listing. Each Python process imports this module at
start-up, before any of the script, so it uses only the standard library. It works through a profile
function, which sees calls that cannot be patched, such as `datetime.now`. That slows every call, so
only the attempt that tests for corruption has it.
"""

import os
import posix
import sys
import threading
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

# The file in the mailbox's folder. Each line is a Python tuple of a kind, a name and a place.
LISTING = "inputs"
# Kinds of input. The other kinds are phrases, such as "the clock".
VARIABLE = "variable"
RECORDED_VARIABLE = "recorded variable"
FILE = "file"
MODULE = "module"

_FOLDER_VARIABLE = "PYTHON_RANKTRACE_REPLAY"  # as in mailbox.py, which imports too much
# A dataset of single files would otherwise give a listing without end.
_MAX_ENTRIES = 50_000
_FILE_STATUS = "a file's status"
# The C functions that read each kind of input, by their bare names.
_C_FUNCTIONS = {
    "the clock": (
        "time time_ns monotonic monotonic_ns perf_counter perf_counter_ns process_time "
        "process_time_ns thread_time clock_gettime clock_gettime_ns localtime gmtime ctime asctime "
        "strftime now utcnow today times"
    ),
    "a process id": "getpid getppid getpgid getpgrp get_native_id",
    "the host name": "gethostname uname",
    "the user": "getuid geteuid getlogin getpwuid",
    "the machine's resources": "cpu_count sched_getaffinity sysconf getloadavg getrusage statvfs",
    "the system's randomness": "urandom getrandom",
    "the terminal": "input isatty get_terminal_size",
    "the network": "connect connect_ex getaddrinfo gethostbyname accept _accept recvfrom",
    "another program": "fork_exec system posix_spawn",
    "another thread": "start_new_thread start_joinable_thread",
    _FILE_STATUS: "stat lstat access readlink",
}
_KIND_BY_C_FUNCTION: dict[str, str] = {}
for _kind, _names in _C_FUNCTIONS.items():
    _KIND_BY_C_FUNCTION |= dict.fromkeys(_names.split(), _kind)
# The standard library's Python functions that look at the path in their first argument.
_PATH_MODULES = ("genericpath", "posixpath", "pathlib", "pathlib._local", "pathlib._abc")
_PATH_QUERIES = {"exists", "lexists", "isfile", "isdir", "is_file", "is_dir", "stat"}
_PATH_QUERIES |= {"getsize", "getmtime", "getctime"}

# What these packages read for themselves decides no value, or is recorded in other ways.
_IGNORED_PACKAGES = {"torch", "triton", "ranktrace", "tqdm", "filelock", "sitecustomize"}
_IGNORED_PACKAGES |= {"logging", "warnings", "linecache", "gettext", "argparse", "tempfile"}
# These modules read on their caller's behalf, as the standard library does.
_SANDBOX = "ranktrace._replay.sandbox."
_TRANSPARENT_MODULES = ("numpy.", _SANDBOX, "ranktrace._replay.agent.opened_files.", f"{__name__}.")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

# Picks, from some environment variables, those that a trace holds.
_VariableFilter = Callable[[Mapping[str, str]], Mapping[str, str]]


def install(recorded_variables: _VariableFilter) -> None:
    """Begin to list the inputs of this process, on all its threads."""
    listing = os.path.join(os.environ[_FOLDER_VARIABLE], LISTING)
    watcher = _InputWatcher(listing, recorded_variables)
    threading.setprofile(watcher.profile)
    sys.setprofile(watcher.profile)
    sys.addaudithook(watcher.audit)


class _InputWatcher:
    def __init__(self, listing: str, recorded_variables: _VariableFilter) -> None:
        self._listing = listing
        self._recorded_variables = recorded_variables
        self._seen: set[tuple[str, str]] = set()  # kinds and names

    def profile(self, frame: FrameType, event: str, arg: Any) -> None:
        """The profile function. `arg` is the C function that is called, or the value returned."""
        if event == "c_call":
            if arg.__name__ in _KIND_BY_C_FUNCTION:
                self._note_c_call(frame, arg)
            elif arg.__name__.startswith("read") and _is_standard_input(arg.__self__):
                self._note(frame, "standard input")
        elif event == "call":
            name = frame.f_code.co_name
            if name == "<module>":
                if not frame.f_code.co_filename.startswith("<"):
                    self._write(MODULE, os.path.abspath(frame.f_code.co_filename), "")
            elif name in ("__getitem__", "__iter__") and _module_of(frame) == "os":
                self._note_environment_read(frame)
            elif name in _PATH_QUERIES and _module_of(frame) in _PATH_MODULES:
                self._note_file(frame, frame.f_locals[frame.f_code.co_varnames[0]])
        elif arg is None and frame.f_code.co_name == "_find_and_load" and event == "return":
            # importlib's function gives no value only if it raises.
            self._note(frame.f_back, "a module that is missing now", frame.f_locals["name"])

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """The audit hook, which unlike the profile function is told a C function's arguments."""
        if event == "open":
            path, _, flags = arguments
            can_read_old_content = flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_TRUNC
            if can_read_old_content:
                self._note_file(sys._getframe().f_back, path)
        elif event in ("os.listdir", "os.scandir", "sqlite3.connect"):
            self._note_file(sys._getframe().f_back, arguments[0] or ".")
        elif event == "sys.setprofile" and _module_of(sys._getframe(1)) != "threading":
            self._write("what it reads under a profiler", "", "")  # which has replaced ours

    def _note_c_call(self, frame: FrameType, function: Any) -> None:
        name = function.__name__
        kind = _KIND_BY_C_FUNCTION[name]
        if name in ("time", "strftime", "ctime") and function.__module__ != "time":
            return  # a method of a date, which only converts it
        if name == "connect" and "socket" not in type(function.__self__).__module__:
            return
        if kind == _FILE_STATUS and _is_listed_with_path(frame):
            return
        self._note(frame, kind)

    def _note_environment_read(self, frame: FrameType) -> None:
        """`frame` is that of a method of `os.environ`."""
        if frame.f_code.co_name == "__iter__":
            self._note(frame, "the whole environment")
            return
        key = frame.f_locals.get("key")
        if isinstance(key, str | bytes):
            name = os.fsdecode(key)
            is_recorded = self._recorded_variables({name: ""})
            self._note(frame, RECORDED_VARIABLE if is_recorded else VARIABLE, name)

    def _note_file(self, frame: FrameType | None, path: Any) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            self._note(frame, FILE, os.path.abspath(os.fsdecode(path)))

    def _note(self, frame: FrameType | None, kind: str, name: str = "") -> None:
        if (kind, name) in self._seen:
            return
        if reader := _reading_frame(frame):
            self._write(kind, name, f"{reader.f_code.co_filename}:{reader.f_lineno}")

    def _write(self, kind: str, name: str, place: str) -> None:
        if len(self._seen) >= _MAX_ENTRIES:
            kind, name = "more files than could be listed", ""
        if (kind, name) in self._seen:
            return
        self._seen.add((kind, name))
        # Through `posix`, since the sandbox may have replaced `os.open`.
        listing = posix.open(self._listing, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        os.write(listing, f"{(kind, name, place)!a}\n".encode())
        os.close(listing)


def _reading_frame(innermost: FrameType | None) -> FrameType | None:
    """Return the frame of the script or library that a read is for, or None if it cannot matter."""
    reader = None
    is_importing = False
    frame = innermost
    while frame is not None:
        module = _module_of(frame)
        if module.startswith("torch.utils.data._utils"):
            return None  # the value goes into a batch, and batches are compared
        if module.startswith("importlib._bootstrap"):
            if reader is None:
                return None  # the set-up of a module of the standard library or of NumPy
            is_importing = True
        elif f"{module}.".startswith(_TRANSPARENT_MODULES):
            pass
        elif module.partition(".")[0] in _IGNORED_PACKAGES:
            if reader is None or (is_importing and _is_installed(reader)):
                return None  # it reads for itself, or in setting up a package that it needs
        elif not _is_standard_library(frame):
            if not _is_installed(frame):
                is_importing = False
            reader = reader or frame
        frame = frame.f_back
    return reader


def _is_listed_with_path(innermost: FrameType) -> bool:
    """Whether the standard library called `stat` or the like, in a query that is listed already."""
    frame: FrameType | None = innermost
    while frame is not None and f"{_module_of(frame)}.".startswith(_SANDBOX):
        frame = frame.f_back
    return frame is None or _is_standard_library(frame)


def _is_standard_input(stream: Any) -> bool:
    return stream is sys.__stdin__ or stream is getattr(sys.__stdin__, "buffer", sys.__stdin__)


def _module_of(frame: FrameType) -> str:
    """Return the real name, also of a module that runs as `__main__` or is frozen."""
    if frame.f_code.co_filename.startswith("<frozen "):
        return frame.f_code.co_filename.removeprefix("<frozen ").removesuffix(">")
    spec = frame.f_globals.get("__spec__")
    return str(getattr(spec, "name", None) or frame.f_globals.get("__name__"))


def _is_installed(frame: FrameType) -> bool:
    return "-packages/" in frame.f_code.co_filename


def _is_standard_library(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith(("<frozen ", _STANDARD_LIBRARY)) and not _is_installed(frame)
