"""Records how a process was started, so that a replay can recognise it and reuse its seeds.

A process's *origin* is its command, working folder, environment, key and entropy. A child of
`multiprocessing` has the origin of its parent. Traces store the origin under the key `founder`.

A replay may start the process through another launcher, or with none. The process then finds its
recorded origin by its rank and its script, and takes over the recorded key. That gives it the
unseeded randomness that it had in the recording.
"""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ranktrace._tracer.launch import variables

ProcessOrigin = dict[str, Any]  # with the keys entropy, key, command, environment and cwd

# In characters. An environment variable may not be much longer.
_MAX_SERIALIZED_LENGTH = 32_000

_origin: ProcessOrigin = {}


def capture(entropy: str, key: str) -> None:
    """Note this process's origin, or take over the one that a `multiprocessing` parent passed."""
    inherited = os.environ.pop(variables.ORIGIN, None)
    if inherited:
        import json

        _origin.update(json.loads(inherited))
        return
    _origin.update(entropy=entropy, key=key, command=[sys.executable, *sys.orig_argv[1:]])
    _origin["environment"] = variables.allowed(variables.without_bootstrap(os.environ))
    with contextlib.suppress(OSError):  # the folder may have been removed
        _origin["cwd"] = os.getcwd()


def current() -> ProcessOrigin | None:
    """Return this process's origin, or None if `trace record` did not start it."""
    return _origin or None


def serialize_for_child() -> str:
    """Return this process's origin as the value of an environment variable."""
    import json

    text = json.dumps(_origin)
    return text if len(text) < _MAX_SERIALIZED_LENGTH else "{}"


def recorded_candidates() -> Iterator[ProcessOrigin]:
    """In a replay, yield the recorded origins that may be this process's, the likeliest first."""
    listing_file = os.environ.get(variables.RECORDED_ORIGINS)
    if not listing_file or variables.ORIGIN in os.environ:
        return
    import json

    from ranktrace._tracer.format.secrets.redaction import matches_redacted

    with open(listing_file, encoding="utf-8") as file:
        listing = json.load(file)
    own_rank = _rank_label(os.environ)
    origins = [each for each in listing["founders"] if _rank_label(each["environment"]) == own_rank]
    own_words = script_words(sys.orig_argv)
    for origin in origins:
        if matches_redacted(script_words(origin["command"]), own_words):
            yield origin
    if listing["by_name"]:  # the script's arguments may differ from the recorded ones
        for origin in origins:
            if _script_name(origin["command"]) == _script_name(sys.orig_argv):
                yield origin


def variables_of(origin: ProcessOrigin) -> dict[str, str]:
    """Return the environment variables that a replayed process takes over from its origin.

    These include the restart count, since a restarted job may act on it.
    """
    recorded = origin["environment"]
    restarts = {name: recorded[name] for name in variables.RESTARTS if name in recorded}
    return restarts | {variables.ENTROPY: origin["entropy"]}


def script_words(command: list[str]) -> list[str]:
    """Return a Python command without the interpreter and its flags, which launchers choose."""
    for index in range(1, len(command)):
        if not command[index].startswith("-"):
            return command[index:]
    return command[:]


def _script_name(command: list[str]) -> str:
    return os.path.basename(script_words(command)[0])


def _rank_label(environment: Mapping[str, str]) -> str:
    """Return the global rank that a launcher has set, or else `NODE_RANK/LOCAL_RANK`."""
    ranks = [environment[name] for name in variables.RANKS if name in environment]
    if ranks and ranks[0]:
        return ranks[0]
    return f"{environment.get('NODE_RANK', '')}/{environment.get('LOCAL_RANK', '')}"
