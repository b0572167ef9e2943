"""The launcher's entry point. Its arguments are PLAN_FILE [COMMAND...].

It confines its own process as the plan says, and executes the command. Without a command it only
tries the set-up, and prints the sandbox's limits on this machine as JSON.
"""

import json
import os
import signal
import sys
from typing import NoReturn

from ranktrace._replay.sandbox.launcher import landlock, namespaces, supervisor
from ranktrace._replay.sandbox.launcher.plan import SandboxPlan

# The statuses that env(1) and shells use.
_SETUP_FAILED, _CANNOT_EXECUTE, _NOT_FOUND = 125, 126, 127


def main() -> None:
    plan_file, *command = sys.argv[1:]
    try:
        plan = SandboxPlan.load(plan_file)
        env = _original_environment()
        # The supervisor must share the command's namespaces, and stay free of its Landlock.
        caveats, redirected = ([], []) if plan.method == "landlock" else namespaces.enter(plan)
        obstacle = supervisor.obstacle()
        if command and not obstacle:
            supervisor.start(plan)
        if plan.method == "landlock":
            caveats = landlock.enter(plan, is_supervised=not obstacle)
        exposure = _confine_unsupervised(plan, obstacle) if obstacle else None
        os.chdir(plan.cwd)
    except OSError as error:
        reason = ": ".join(str(part) for part in (error.filename, error.strerror or error) if part)
        _fail(f"cannot set up the sandbox: {reason}" if command else reason, _SETUP_FAILED)
    if command:
        _execute(command, env)
    print(json.dumps({"caveats": caveats, "exposure": exposure, "redirected": redirected}))


def _confine_unsupervised(plan: SandboxPlan, obstacle: str) -> str | None:
    """Do what can be done without a supervisor, and return a sentence on what stays open."""
    possible = []
    if not landlock.scope(plan):
        possible.append("signal processes outside the replay")
    if not plan.network and not plan.has_private_network:
        possible.append("reach servers, such as a tracker or a database")
    elif not plan.network:
        possible.append("reach a server whose Unix socket is mounted or lies in a read-only place")
    if not possible:
        return None
    return f"On this machine the script can {', and '.join(possible)} ({obstacle})."


def _original_environment() -> dict[bytes, bytes]:
    """Return the environment as it was passed. Under the C locale, Python adds LC_CTYPE to
    os.environ.
    """
    with open("/proc/self/environ", "rb") as file:
        entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    return {name: value for name, _, value in entries if name}


def _execute(command: list[str], env: dict[bytes, bytes]) -> NoReturn:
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
