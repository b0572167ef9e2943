"""Finds what a replayed step may depend on that the recording does not hold.

`agent/inputs.py` lists everything that the script reads from outside. This file drops the entries
that are known to be as they were. If any is left, a difference cannot be called corruption.
"""

import ast
import os
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ranktrace._analyzer.trace.rank import Rank
from ranktrace._location import PACKAGE_FOLDER
from ranktrace._replay.agent import inputs
from ranktrace._replay.attempt.nodes import hosts_of
from ranktrace._replay.attempt.runner import ReplayAttempt
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.redacted import missing_secrets
from ranktrace._replay.planning.sources import is_config_file
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.launch.secret_store import state_folder

_ALWAYS_CHANGING_FOLDERS = ("/proc/", "/sys/", "/dev/")
# In a checkout, the subpackages are symbolic links, and a file may be opened by either path.
_PACKAGE = Path(PACKAGE_FOLDER)
_OWN_PACKAGES = (f"{_PACKAGE}/", *(f"{path.resolve()}/" for path in _PACKAGE.glob("_*/")))


class _ListedInput(NamedTuple):
    """A line of the listing that `agent/inputs.py` writes."""

    kind: str  # one of its constants, or a phrase such as "the clock"
    name: str = ""
    place: str = ""  # the file and line that read it


def unrecorded_inputs(attempt: ReplayAttempt) -> list[str]:
    """Describe the unrecorded inputs of an attempt that listed its inputs, the user's own first."""
    run = attempt.plan.run
    found = []
    if missing_secrets(attempt.plan, run.launches):
        found.append("a secret that the trace does not hold")
    found += [f"the answer to {blocked}" for blocked in attempt.outcome.blocked]
    if _ranks_differ(attempt, lambda rank: rank.process.get("argv")):
        found.append("arguments that were others in the recording")
    if _has_unread_parts(attempt.plan):
        found.append("a part of a batch or of a model's inputs that the recorder did not read")
    for listed in _listed_inputs(attempt):
        if description := _describe(attempt, listed):
            place = run.short_path(listed.place).rpartition("-packages/")[2]
            found.append(f"{description} ({place})" if place else description)
    return list(dict.fromkeys(found))


def _has_unread_parts(plan: ReplayPlan) -> bool:
    for rank in plan.run.ranks.values():
        for call in (*rank.of_kind(Kind.BATCH), *rank.of_kind(Kind.FORWARD)):
            if call.step > plan.step or not call.succeeded:
                continue
            # An early version read only a batch's plain tensors, and did not say what else it held.
            is_unknown = call.kind == Kind.BATCH and "unread" not in call.outcome
            if is_unknown or call.outcome.get("unread"):
                return True
    return False


def _listed_inputs(attempt: ReplayAttempt) -> list[_ListedInput]:
    """Return what the user's own lines read, then what libraries read, then other open files."""
    listing = attempt.mailbox.folder / inputs.LISTING
    if listing.exists():
        lines = listing.read_text().splitlines()
        listed = [_ListedInput(*ast.literal_eval(line)) for line in lines]
    else:  # it would hold the script's own file at least
        listed = [_ListedInput("what it reads, which could not be watched")]
    listed.sort(key=lambda each: "-packages/" in each.place)
    names = {each.name for each in listed}
    opened = [path for path in attempt.files_read() if path not in names]
    return listed + [_ListedInput(inputs.FILE, path) for path in opened]


def _describe(attempt: ReplayAttempt, listed: _ListedInput) -> str | None:
    """Return None if the input is known to be as it was."""
    kind, name, _ = listed
    if kind == inputs.RECORDED_VARIABLE and not _variable_differs(attempt, name):
        return None
    if kind in (inputs.VARIABLE, inputs.RECORDED_VARIABLE):
        return f"the environment variable {name}"
    if kind in (inputs.FILE, inputs.MODULE):
        if _is_file_unchanged(attempt, name, is_data=kind == inputs.FILE):
            return None
        return f"the file {attempt.plan.run.short_path(name)}"
    return f"{kind}: {name}" if name else kind


def _variable_differs(attempt: ReplayAttempt, name: str) -> bool:
    return _ranks_differ(attempt, lambda rank: (rank.process.get("environment") or {}).get(name))


def _ranks_differ(attempt: ReplayAttempt, value_of: Callable[[Rank], object]) -> bool:
    """Whether some rank has another value in the replay than in the recording."""
    for number, replayed in attempt.require_trace().ranks.items():
        recorded = attempt.plan.run.ranks.get(number)
        if recorded and value_of(recorded) != value_of(replayed):
            return True
    return False


def _is_file_unchanged(attempt: ReplayAttempt, path: str, *, is_data: bool) -> bool:
    run = attempt.plan.run
    own_prefixes = (
        f"{os.path.abspath(run.path)}/",
        f"{attempt.scratch_folder}/",
        f"{os.path.realpath(tempfile.gettempdir())}/ranktrace-",
        f"{state_folder()}/",
        *_OWN_PACKAGES,
    )
    if path == os.devnull or path.startswith(own_prefixes):
        return True
    # Source was compared by its hash. A configuration file may have been read more than once.
    if run.source(path) and not is_config_file(run, path):
        return True
    if path.startswith(_ALWAYS_CHANGING_FOLDERS):
        return False
    if is_data and hosts_of(run) != [socket.gethostname()]:
        return False  # the recording's host may have had other content at this path
    since = min(launch.started for launch in run.launches)
    return _is_untouched(Path(path), since) and _is_untouched(Path(path).resolve(), since)


def _is_untouched(path: Path, since: float) -> bool:
    """Whether neither a path nor a folder above it was changed, moved or removed after `since`.

    This goes by the change time, which `mv`, `cp -p` and `rsync` cannot set back.
    """
    while not os.path.lexists(path):
        path = path.parent  # whose time would show that the file has been removed
    if path.lstat().st_ctime >= since:
        return False
    for folder in path.parents:
        status = folder.lstat()
        # A new entry sets both times of a folder, and moving the folder itself sets only one.
        was_replaced = folder.is_symlink() or status.st_ctime_ns != status.st_mtime_ns
        if was_replaced and status.st_ctime >= since:
            return False
    return True
