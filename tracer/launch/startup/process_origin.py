"""How a rank's process began, or the one from which multiprocessing made it.

A replay may start that process through another launcher, or by itself. It is then recognised by
its rank and script, and takes over the recorded key, and so the unseeded randomness that it had.
"""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ranktrace._tracer.launch import variables

ProcessOrigin = dict[str, Any]  # entropy, key, command, cwd and environment

_LONGEST_BEQUEST = 32_000  # a variable may not be much longer
_own: ProcessOrigin = {}


def capture(entropy: str, key: str) -> None:
    if inherited := os.environ.pop(variables.ORIGIN, None):
        import json

        _own.update(json.loads(inherited))
        return
    _own.update(entropy=entropy, key=key, command=[sys.executable, *sys.orig_argv[1:]])
    _own["environment"] = variables.allowed(variables.without_bootstrap(os.environ))
    with contextlib.suppress(OSError):  # the folder may have been removed
        _own["cwd"] = os.getcwd()


def current() -> ProcessOrigin | None:
    return _own or None


def serialize_for_child() -> str:
    import json

    return text if len(text := json.dumps(_own)) < _LONGEST_BEQUEST else "{}"


def recorded_candidates() -> Iterator[ProcessOrigin]:
    """In a replay, those whom this process may stand for, the likeliest first."""
    listing = os.environ.get(variables.RECORDED_ORIGINS)
    if not listing or variables.ORIGIN in os.environ:
        return
    import json

    from ranktrace._tracer.format.secrets.redaction import matches_redacted

    with open(listing, encoding="utf-8") as file:
        listed = json.load(file)
    peers = [
        each for each in listed["founders"] if _place(each["environment"]) == _place(os.environ)
    ]
    words = script_words(sys.orig_argv)
    yield from (each for each in peers if matches_redacted(script_words(each["command"]), words))
    if listed["by_name"]:
        yield from (each for each in peers if _name(each["command"]) == _name(sys.orig_argv))


def variables_of(founder: ProcessOrigin) -> dict[str, str]:
    """A restarted job may act on its count of restarts."""
    had = founder["environment"]
    restarts = {name: had[name] for name in variables.RESTARTS if name in had}
    return restarts | {variables.ENTROPY: founder["entropy"]}


def script_words(command: list[str]) -> list[str]:
    """Without the interpreter and its flags, which launchers choose."""
    first = next((at for at, word in enumerate(command) if at and not word.startswith("-")), 0)
    return command[first:]


def _name(command: list[str]) -> str:
    return os.path.basename(script_words(command)[0])


def _place(environment: Mapping[str, str]) -> str:
    rank = next((environment[name] for name in variables.RANKS if name in environment), None)
    return rank or "/".join(environment.get(name, "") for name in ("NODE_RANK", "LOCAL_RANK"))
