"""Entry point. Arguments: PLAN_FILE [COMMAND...]; without a command it is a probe."""

import json
import os
import signal
import sys
from typing import NoReturn

from . import landlock, namespaces
from .plan import Plan

# The statuses that env(1) and shells use.
_SETUP_FAILED, _CANNOT_EXECUTE, _NOT_FOUND = 125, 126, 127


def main() -> None:
    plan_file, *command = sys.argv[1:]
    try:
        plan = Plan.load(plan_file)
        env = _original_environment()
        caveats = namespaces.enter(plan) if plan.method == "overlay" else landlock.enter(plan)
        os.chdir(plan.cwd)
    except OSError as error:
        reason = ": ".join(str(part) for part in (error.filename, error.strerror or error) if part)
        _fail(f"cannot set up the sandbox: {reason}" if command else reason, _SETUP_FAILED)
    if command:
        _become(command, env)
    print(json.dumps(caveats))


def _original_environment() -> dict[bytes, bytes]:
    """Not os.environ, to which Python adds LC_CTYPE under the C locale."""
    with open("/proc/self/environ", "rb") as file:
        entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    return {name: value for name, _, value in entries if name}


def _become(command: list[str], env: dict[bytes, bytes]) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE
        _fail(f"{command[0]}: {error.strerror}", status)


def _fail(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)
