"""Gives each Python process a key that is unique in its launch and the same in a replay.

A key follows from the parent's key, the rank variables and the order among equal siblings.
It cannot wait for the process group, since the hash seed is needed before any code runs.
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
IMPORTED_TORCH = "imported torch"  # what a claim holds once the recorder has attached
_IDENTITY = (*variables.RANKS, *variables.RESTARTS, "LOCAL_RANK", "NODE_RANK")


def claim_new_key(folder: str, entropy: str) -> str:
    """Take the first key that no sibling has taken.

    The claims are deleted when the command ends, so a process that starts later gets a random key.
    """
    if not _is_unfinished(folder):
        return _random_key()
    parts = [os.environ.get(name, "") for name in (variables.PARENT_KEY, *_IDENTITY)]
    keys = (_key(*parts, ordinal) for ordinal in itertools.count())
    key = next(key for key in keys if try_claim(folder, entropy, key))
    return key if _is_unfinished(folder) else _random_key()  # it may have ended meanwhile


def _is_unfinished(folder: str) -> bool:
    """The exit status is written before any claim is deleted."""
    import json  # not format.launch, whose imports would slow the start of every process

    try:
        with open(os.path.join(folder, "launch.json"), encoding="utf-8") as file:
            return json.load(file)["exit_status"] is None
    except (OSError, ValueError, KeyError):
        return False


def _random_key() -> str:
    return _key(os.urandom(16))


def try_claim(folder: str, entropy: str, key: str) -> bool:
    os.makedirs(os.path.join(folder, CLAIMS_FOLDER), exist_ok=True)
    try:
        open(claim_file(folder, entropy, key), "x").close()
    except FileExistsError:
        return False
    return True


def claim_file(folder: str, entropy: str, key: str) -> str:
    """In a replay, the processes of several launches may share a folder."""
    return os.path.join(folder, CLAIMS_FOLDER, _key(entropy, key))


class ProcessKey:
    """Keeps `key` unique across forks, and passes it on to child processes."""

    def __init__(self, key: str) -> None:
        self._forking = _thread._local()  # threads may fork at the same time
        self._become(key)
        os.register_at_fork(before=self._count_fork, after_in_child=self._become_fork)
        when_imported("multiprocessing.util", self._number_spawns)

    @property
    def key(self) -> str:
        if os.getpid() != self._pid:  # native code has forked, which runs none of Python's hooks
            self._become(_random_key())
        return self._own_key

    def _become(self, key: str) -> None:
        self._own_key = os.environ[variables.PARENT_KEY] = key
        self._pid = os.getpid()
        self._forks = itertools.count(1)
        self._spawns = itertools.count()

    def _count_fork(self) -> None:
        self._forking.child = _key(self.key, "fork", next(self._forks))

    def _become_fork(self) -> None:
        self._become(getattr(self._forking, "child", None) or _random_key())
        self._forking.child = None

    def _number_spawns(self, util: ModuleType) -> None:
        """Children of mp.spawn start at once and look alike, so the parent must order them."""
        spawn: Callable[..., int] = util.spawnv_passfds

        @functools.wraps(spawn)
        def numbered(*args: Any, **kwargs: Any) -> int:
            os.environ[variables.PARENT_KEY] = _key(self.key, "spawn", next(self._spawns))
            os.environ[variables.ORIGIN] = process_origin.serialize_for_child()
            try:
                return spawn(*args, **kwargs)
            finally:
                os.environ.pop(variables.ORIGIN, None)
                os.environ[variables.PARENT_KEY] = self.key

        vars(util)["spawnv_passfds"] = numbered


def _key(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()
