"""Gives each Python process a key that is unique in its launch and the same in a replay.

The process's seeds are derived from this key. A key follows from the parent's key, the rank
variables and the order among otherwise equal siblings. It cannot be the rank in the process group,
since the hash seed is needed before any of the program's code runs.

A process *claims* its key by creating a file of that name in the launch's folder. It later writes
into that file whether the recorder attached, so that `trace record` can say why nothing was
recorded.
"""

import _thread
import functools
import hashlib
import itertools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.startup import process_origin
from ranktrace._tracer.launch.startup.import_hooks import when_imported

CLAIMS_FOLDER = "processes"
IMPORTED_TORCH = "imported torch"  # the content of a claim file once the recorder has attached

# The variables in which the children of one launcher differ.
_IDENTITY_VARIABLES = (*variables.RANKS, *variables.RESTARTS, "LOCAL_RANK", "NODE_RANK")


def claim_new_key(folder: str, entropy: str) -> str:
    """Claim and return the first key that no sibling process has claimed.

    The claims are deleted when the command ends, so a process that starts later gets a random key.
    """
    if not _launch_is_unfinished(folder):
        return _random_key()
    identity = [os.environ.get(name, "") for name in (variables.PARENT_KEY, *_IDENTITY_VARIABLES)]
    ordinal = 0
    while not try_claim(folder, entropy, _hash(*identity, ordinal)):
        ordinal += 1
    if not _launch_is_unfinished(folder):  # the command has ended meanwhile
        return _random_key()
    return _hash(*identity, ordinal)


def try_claim(folder: str, entropy: str, key: str) -> bool:
    """Claim `key` for this process. Return False if another process has it."""
    os.makedirs(os.path.join(folder, CLAIMS_FOLDER), exist_ok=True)
    try:
        open(claim_file(folder, entropy, key), "x").close()
    except FileExistsError:
        return False
    return True


def claim_file(folder: str, entropy: str, key: str) -> str:
    """Return the path of a key's claim file.

    The name depends on the entropy too, since in a replay several launches may share a folder.
    """
    return os.path.join(folder, CLAIMS_FOLDER, _hash(entropy, key))


def _launch_is_unfinished(folder: str) -> bool:
    """Return whether the launch has no exit status yet, which is written before claims go."""
    import json  # and not the format's `Launch`, whose imports would slow every process's start

    try:
        with open(os.path.join(folder, "launch.json"), encoding="utf-8") as file:
            return json.load(file)["exit_status"] is None
    except (OSError, ValueError, KeyError):
        return False


class ProcessKey:
    """Holds this process's key, gives each fork a new one, and passes it to child processes."""

    def __init__(self, key: str) -> None:
        self._forking = _thread._local()  # several threads may fork at the same time
        self._set_key(key)
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork_in_child)
        when_imported("multiprocessing.util", self._patch_spawn)

    @property
    def key(self) -> str:
        """The key of the current process."""
        if os.getpid() != self._pid:  # native code has forked, which runs none of Python's hooks
            self._set_key(_random_key())
        return self._key

    def _set_key(self, key: str) -> None:
        self._key = key
        os.environ[variables.PARENT_KEY] = key
        self._pid = os.getpid()
        self._fork_numbers = itertools.count(1)
        self._spawn_numbers = itertools.count()

    def _before_fork(self) -> None:
        self._forking.child_key = _hash(self.key, "fork", next(self._fork_numbers))

    def _after_fork_in_child(self) -> None:
        self._set_key(getattr(self._forking, "child_key", None) or _random_key())
        self._forking.child_key = None

    def _patch_spawn(self, util: ModuleType) -> None:
        """Number the children of mp.spawn in the parent, as they start at once and look alike."""
        spawn: Callable[..., int] = util.spawnv_passfds

        @functools.wraps(spawn)
        def numbered_spawn(*args: Any, **kwargs: Any) -> int:
            os.environ[variables.PARENT_KEY] = _hash(self.key, "spawn", next(self._spawn_numbers))
            os.environ[variables.ORIGIN] = process_origin.serialize_for_child()
            try:
                return spawn(*args, **kwargs)
            finally:
                os.environ.pop(variables.ORIGIN, None)
                os.environ[variables.PARENT_KEY] = self.key

        vars(util)["spawnv_passfds"] = numbered_spawn


def _random_key() -> str:
    return _hash(os.urandom(16))


def _hash(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()
