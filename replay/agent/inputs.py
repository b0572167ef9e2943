"""Lists what a script takes from outside itself: variables, the clock, files and the like.

Each Python imports this module at start-up, before any of the script, so it uses only the
standard library. A profile function sees calls that cannot be patched, such as `datetime.now`. It
slows every call, so only the attempt that tests for corruption has it.
"""

import os
import posix
import sys
import threading
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

# Of the lines in the listing. The other kinds are phrases.
VARIABLE, RECORDED_VARIABLE, FILE, MODULE = "variable", "recorded variable", "file", "module"
LISTING = "inputs"

_FOLDER_VARIABLE = "PYTHON_RANKTRACE_REPLAY"
_MOST_ENTRIES = 50_000
_BUILT_IN = {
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
    "a file's status": "stat lstat access readlink",
}
_PHRASES = {name: phrase for phrase, names in _BUILT_IN.items() for name in names.split()}
_PATH_MODULES = ("genericpath", "posixpath", "pathlib", "pathlib._local", "pathlib._abc")
_PATH_QUERIES = {"exists", "lexists", "isfile", "isdir", "is_file", "is_dir", "stat"}
_PATH_QUERIES |= {"getsize", "getmtime", "getctime"}

# What these read for themselves decides no value, or is recorded in other ways.
_IGNORED = {"torch", "triton", "ranktrace", "tqdm", "filelock", "sitecustomize"}
_IGNORED |= {"logging", "warnings", "linecache", "gettext", "argparse", "tempfile"}
# These read on their caller's behalf, as the standard library does.
_GO_BETWEENS = (
    "numpy.",
    "ranktrace._replay.sandbox.",
    "ranktrace._replay.agent.reads.",
    f"{__name__}.",
)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def install(recorded: Callable[[Mapping[str, str]], Mapping[str, str]]) -> None:
    """`recorded` picks the variables that a trace holds."""
    watcher = _Watcher(os.path.join(os.environ[_FOLDER_VARIABLE], LISTING), recorded)
    threading.setprofile(watcher.profile)
    sys.setprofile(watcher.profile)
    sys.addaudithook(watcher.audit)


class _Watcher:
    def __init__(
        self, listing: str, recorded: Callable[[Mapping[str, str]], Mapping[str, str]]
    ) -> None:
        self._listing, self._recorded = listing, recorded
        self._seen: set[tuple[str, str]] = set()

    def profile(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "c_call":
            if arg.__name__ in _PHRASES:
                self._built_in(frame, arg)
            elif arg.__name__.startswith("read") and _is_standard_input(arg.__self__):
                self._note(frame, "standard input")
        elif event == "call":
            name = frame.f_code.co_name
            if name == "<module>":
                if not frame.f_code.co_filename.startswith("<"):
                    self._write(MODULE, os.path.abspath(frame.f_code.co_filename), "")
            elif name in ("__getitem__", "__iter__") and _module_of(frame) == "os":
                self._environment(frame)
            elif name in _PATH_QUERIES and _module_of(frame) in _PATH_MODULES:
                self._file(frame, frame.f_locals[frame.f_code.co_varnames[0]])
        elif arg is None and frame.f_code.co_name == "_find_and_load" and event == "return":
            self._note(frame.f_back, "a module that is missing now", frame.f_locals["name"])

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_TRUNC:
                self._file(sys._getframe().f_back, path)
        elif event in ("os.listdir", "os.scandir", "sqlite3.connect"):
            self._file(sys._getframe().f_back, arguments[0] or ".")
        elif event == "sys.setprofile" and _module_of(sys._getframe(1)) != "threading":
            self._write("what it reads under a profiler", "", "")

    def _built_in(self, frame: FrameType, function: Any) -> None:
        owner = function.__self__
        if function.__name__ in ("time", "strftime", "ctime") and function.__module__ != "time":
            return  # a method of a date, which only converts it
        if function.__name__ == "connect" and "socket" not in type(owner).__module__:
            return
        if _PHRASES[function.__name__] == "a file's status" and _is_for_a_known_path(frame):
            return
        self._note(frame, _PHRASES[function.__name__])

    def _environment(self, frame: FrameType) -> None:
        if frame.f_code.co_name == "__iter__":
            self._note(frame, "the whole environment")
        elif isinstance(key := frame.f_locals.get("key"), str | bytes):
            name = os.fsdecode(key)
            self._note(frame, RECORDED_VARIABLE if self._recorded({name: ""}) else VARIABLE, name)

    def _file(self, frame: FrameType | None, path: Any) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            self._note(frame, FILE, os.path.abspath(os.fsdecode(path)))

    def _note(self, frame: FrameType | None, kind: str, name: str = "") -> None:
        if (kind, name) not in self._seen and (reader := _reader(frame)):
            self._write(kind, name, f"{reader.f_code.co_filename}:{reader.f_lineno}")

    def _write(self, kind: str, name: str, place: str) -> None:
        if len(self._seen) >= _MOST_ENTRIES:
            kind, name = "more files than could be listed", ""
        if (kind, name) in self._seen:
            return
        self._seen.add((kind, name))
        listing = posix.open(self._listing, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        os.write(listing, f"{(kind, name, place)!a}\n".encode())
        os.close(listing)


def _reader(innermost: FrameType | None) -> FrameType | None:
    """The frame of the script or library for which a read is made, if that can matter."""
    reader, frame = None, innermost
    is_importing = False
    while frame is not None:
        module = _module_of(frame)
        if module.startswith("torch.utils.data._utils"):
            return None  # it goes into a batch, and batches are compared
        if module.startswith("importlib._bootstrap"):
            if reader is None:
                return None  # the set-up of a module of the standard library or of NumPy
            is_importing = True
        elif f"{module}.".startswith(_GO_BETWEENS):
            pass
        elif module.partition(".")[0] in _IGNORED:
            if reader is None or (is_importing and _is_installed(reader)):
                return None  # for itself, or in setting up a package that it needs
        elif not _is_standard(frame):
            if not _is_installed(frame):
                is_importing = False
            reader = reader or frame
        frame = frame.f_back
    return reader


def _is_for_a_known_path(innermost: FrameType) -> bool:
    """The standard library's own queries are listed with their path, which a C call lacks here."""
    frame: FrameType | None = innermost
    while frame is not None and _module_of(frame).startswith("ranktrace._replay.sandbox"):
        frame = frame.f_back
    return frame is None or _is_standard(frame)


def _is_standard_input(owner: Any) -> bool:
    return owner is sys.__stdin__ or owner is getattr(sys.__stdin__, "buffer", sys.__stdin__)


def _module_of(frame: FrameType) -> str:
    """Also for a module that runs as `__main__`, and for the frozen ones of `import`."""
    if frame.f_code.co_filename.startswith("<frozen "):
        return frame.f_code.co_filename.removeprefix("<frozen ").removesuffix(">")
    spec = frame.f_globals.get("__spec__")
    return str(getattr(spec, "name", None) or frame.f_globals.get("__name__"))


def _is_installed(frame: FrameType) -> bool:
    return "-packages/" in frame.f_code.co_filename


def _is_standard(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith(("<frozen ", _STANDARD_LIBRARY)) and not _is_installed(frame)
