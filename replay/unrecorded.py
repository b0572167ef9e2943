"""Finds what a replayed step may depend on that the recording does not hold."""

import ast
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ranktrace._location import PACKAGE_FOLDER
from ranktrace._replay.agent import inputs
from ranktrace._replay.attempt.nodes import hosts_of
from ranktrace._replay.attempt.runner import Attempt
from ranktrace._replay.planning.redacted import with_secrets
from ranktrace._tracer.format.secrets.redaction import placeholders_in
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.launch.secret_store import state_folder

_CHANGING_FILES = ("/proc/", "/sys/", "/dev/")
# In a checkout, the subpackages are symbolic links, and a file may be opened by either path.
_PACKAGE = Path(PACKAGE_FOLDER)
_OWN_PACKAGES = (f"{_PACKAGE}/", *(f"{path.resolve()}/" for path in _PACKAGE.glob("_*/")))


def unrecorded_inputs(attempt: Attempt) -> list[str]:
    """In words, those of the user's own lines first. The attempt must have watched its inputs."""
    run, found = attempt.plan.run, []
    if _lacks_secrets(attempt):
        found.append("a secret that the trace does not hold")
    found += [f"the answer to {attempted}" for attempted in attempt.ending.blocked]
    if _differs(attempt, "argv"):
        found.append("arguments that were others in the recording")
    if _has_unread_parts(attempt):
        found.append("a part of a batch or of a model's inputs that the recorder did not read")
    listed = sorted(_listed(attempt), key=lambda entry: "-packages/" in entry[2])
    seen = {name for _, name, _ in listed}
    listed += [(inputs.FILE, path, "") for path in attempt.files_read() if path not in seen]
    for kind, name, place in listed:
        if what := _describe(attempt, kind, name):
            where = run.short_path(place).rpartition("-packages/")[2]
            found.append(f"{what} ({where})" if where else what)
    return list(dict.fromkeys(found))


def _lacks_secrets(attempt: Attempt) -> bool:
    for launch in attempt.plan.run.launches:
        started = with_secrets(attempt.plan, launch)
        if placeholders_in([*started.command, *started.environment.values()]):
            return True
    return False


def _has_unread_parts(attempt: Attempt) -> bool:
    """An early version read only a batch's plain tensors, and did not say what else it held."""
    for rank in attempt.plan.run.ranks.values():
        for call in (*rank.of_kind(Kind.BATCH), *rank.of_kind(Kind.FORWARD)):
            if call.step > attempt.plan.step or not call.succeeded:
                continue
            is_unsaid = call.kind == Kind.BATCH and "unread" not in call.outcome
            if is_unsaid or call.outcome.get("unread"):
                return True
    return False


def _listed(attempt: Attempt) -> Iterator[tuple[str, str, str]]:
    listing = attempt.mailbox.folder / inputs.LISTING
    if not listing.exists():  # it lists the script's own file at least
        yield "what it reads, which could not be watched", "", ""
        return
    for line in listing.read_text().splitlines():
        yield ast.literal_eval(line)


def _describe(attempt: Attempt, kind: str, name: str) -> str | None:
    """None if it is known to be as it was."""
    if kind == inputs.RECORDED_VARIABLE and not _differs(attempt, "environment", name):
        return None
    if kind in (inputs.VARIABLE, inputs.RECORDED_VARIABLE):
        return f"the environment variable {name}"
    if kind in (inputs.FILE, inputs.MODULE):
        if _is_as_it_was(attempt, name, is_data=kind == inputs.FILE):
            return None
        return f"the file {attempt.plan.run.short_path(name)}"
    return f"{kind}: {name}" if name else kind


def _differs(attempt: Attempt, fact: str, key: str | None = None) -> bool:
    """Whether some rank's process was started with another value than in the recording."""
    for number, rank in attempt.require_trace().ranks.items():
        if recorded := attempt.plan.run.ranks.get(number):
            then, now = recorded.process.get(fact), rank.process.get(fact)
            if key is not None:
                then, now = (then or {}).get(key), (now or {}).get(key)
            if then != now:
                return True
    return False


def _is_as_it_was(attempt: Attempt, path: str, *, is_data: bool) -> bool:
    plan = attempt.plan
    ours = (
        f"{os.path.abspath(plan.run.path)}/",
        f"{attempt.mailbox.folder.parents[1]}/",
        f"{os.path.realpath(tempfile.gettempdir())}/ranktrace-",
        f"{state_folder()}/",
        *_OWN_PACKAGES,
    )
    if path == os.devnull or path.startswith(ours):
        return True
    source = plan.run.source(path)
    if source and not source.get("config"):
        return True  # compared by its hash; a configuration file may have been read more than once
    if path.startswith(_CHANGING_FILES):
        return False
    if is_data and hosts_of(plan.run) != [socket.gethostname()]:
        return False  # that host may have had other content at this path
    since = min(launch.started for launch in plan.run.launches)
    return _is_untouched(Path(path), since) and _is_untouched(Path(path).resolve(), since)


def _is_untouched(path: Path, since: float) -> bool:
    """Goes by the change time, which `mv`, `cp -p` and `rsync` cannot set back."""
    while not os.path.lexists(path):
        path = path.parent  # whose time would show that the file has been removed
    if path.lstat().st_ctime >= since:
        return False
    for folder in path.parents:
        status = folder.lstat()
        # A new entry sets both times of a folder, and moving the folder itself only one.
        was_replaced = folder.is_symlink() or status.st_ctime_ns != status.st_mtime_ns
        if was_replaced and status.st_ctime >= since:
            return False
    return True
