"""Stands in for `srun` inside the sandbox, so that what Slurm starts is confined as a whole.

Slurm's daemons start a task outside any sandbox. The guard of `remote_ranks.py` would confine its
Pythons, but not a shell script around them, nor the daemon's own writes to `--output`.
"""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from ranktrace._location import IMPORT_THIS_COPY
from ranktrace._replay.sandbox.remote_ranks import REFUSED_STATUS
from ranktrace._replay.sandbox.wrapping import SandboxUnavailable

_STAND_IN = f"""{IMPORT_THIS_COPY}
from ranktrace._replay.sandbox.srun import main
main(sys.argv[1], sys.argv[2], sys.argv[3:])
"""
_TASK = f"""{IMPORT_THIS_COPY}
from ranktrace._replay.sandbox.remote_ranks import run_confined
run_confined(sys.argv[1], sys.argv[2:])
"""
_PYTHON = [sys.executable, "-I", "-S", "-B"]
_TASK_SCRIPT = "srun-task.py"

# The options that never take the next word as their value. That of any other is joined to it, so
# if one is missing here, srun reports an error and starts nothing.
_SHORT_FLAG = re.compile(r"-[EHhlOQsuVvXZ]*([IKk].*)?")  # the last three take an attached value
_LONG_FLAGS = {
    *("--bcast", "--compress", "--contiguous", "--disable-status", "--exact", "--exclusive"),
    *("--help", "--hold", "--immediate", "--kill-on-bad-exit", "--label", "--multi-prog", "--nice"),
    *("--no-allocate", "--no-kill", "--overcommit", "--overlap", "--oversubscribe"),
    *("--preserve-env", "--propagate", "--pty", "--quiet", "--quit-on-interrupt", "--reboot"),
    *("--resv-ports", "--send-libs", "--spread-job", "--test-only", "--unbuffered", "--usage"),
    *("--use-min-nodes", "--verbose", "--version", "--x11"),
}
_SHORT_WITH_VALUE = re.compile(r"-([EHhlOQsuVvXZ]*)(.)(.*)", re.DOTALL)  # as in -ln4

# The daemon would truncate these files. Without them the output goes to the replay's own log.
_OUTPUT_OPTIONS = ("-o", "--output", "-e", "--error")
_OUTPUT_VARIABLES = ("SLURM_STDOUTMODE", "SLURM_STDERRMODE", "SRUN_OUTPUT", "SRUN_ERROR")
# With these, the daemon runs or writes something of the user's that cannot be confined.
_UNCONFINED_OPTIONS = ("--task-prolog", "--task-epilog", "--multi-prog", "--bcast")
_UNCONFINED_VARIABLES = ("SLURM_TASK_PROLOG", "SLURM_TASK_EPILOG", "SLURM_BCAST")
_NEXT_COMPONENT = ":"  # of a heterogeneous step


def intercept(
    command: Sequence[str], env: Mapping[str, str], shared: Path
) -> tuple[Sequence[str], Mapping[str, str]]:
    """Return the command and environment with which every call of `srun` goes through `main`."""
    is_srun = os.path.basename(command[0]) == "srun"
    real = shutil.which(command[0] if is_srun else "srun", path=env.get("PATH"))
    if real is None:
        return command, env
    (shared / _TASK_SCRIPT).write_text(_TASK)
    stand_in = shared / "bin" / "srun"
    stand_in.parent.mkdir()
    words = shlex.join([*_PYTHON, "-c", _STAND_IN, str(shared), os.path.abspath(real)])
    stand_in.write_text(f'#!/bin/sh\nexec {words} "$@"\n')
    stand_in.chmod(0o700)
    if not os.access(stand_in, os.X_OK):
        raise SandboxUnavailable(f"srun cannot be confined, as nothing may be executed in {shared}")
    if is_srun:
        command = [str(stand_in), *command[1:]]
    return command, {**env, "PATH": f"{stand_in.parent}:{env.get('PATH', os.defpath)}"}


def main(shared: str, real: str, arguments: list[str]) -> NoReturn:
    """Execute the `real` srun, with each task in a sandbox."""
    env = {name: value for name, value in os.environ.items() if name not in _OUTPUT_VARIABLES}
    try:
        _require_confinable(env)
        confined = confined_arguments(arguments, [*_PYTHON, f"{shared}/{_TASK_SCRIPT}", shared])
    except SandboxUnavailable as reason:
        print(f"trace: {reason}", file=sys.stderr)
        sys.exit(REFUSED_STATUS)
    os.execve(real, [real, *confined], env)


def confined_arguments(arguments: Sequence[str], task_prefix: Sequence[str]) -> list[str]:
    """Return srun's arguments without its output files, and with the prefix before each command."""
    result = []
    remaining = list(arguments)
    while remaining:
        word = remaining.pop(0)
        if word == _NEXT_COMPONENT:
            result.append(word)
        elif word.startswith("-") and word != "--":
            result += _confined_option(word, remaining)
        else:
            result += task_prefix if word == "--" else [*task_prefix, word]
            while remaining and remaining[0] != _NEXT_COMPONENT:
                result.append(remaining.pop(0))
    return result


def _confined_option(word: str, remaining: list[str]) -> list[str]:
    """Return what is passed on for one option. Its value is taken out of `remaining`."""
    if word.startswith("--"):
        name, equals, _ = word.partition("=")
        if _abbreviates(name, _UNCONFINED_OPTIONS):
            raise SandboxUnavailable(_unconfined(f"srun's {name}"))
        if not equals and name not in _LONG_FLAGS and remaining:
            word += f"={remaining.pop(0)}"
        return [] if _abbreviates(name, _OUTPUT_OPTIONS) else [word]
    match = _SHORT_WITH_VALUE.fullmatch(word)
    if match is None or _SHORT_FLAG.fullmatch(word):
        return [word]
    flags, letter, value = match.groups()
    if not value and remaining:
        word += remaining.pop(0)
    if f"-{letter}" in _OUTPUT_OPTIONS:
        return [f"-{flags}"] if flags else []
    return [word]


def _abbreviates(name: str, options: Sequence[str]) -> bool:
    return any(option.startswith(name) for option in options)


def _require_confinable(env: Mapping[str, str]) -> None:
    # An srun that made its own allocation would leave it behind when the replay kills it.
    if "SLURM_JOB_ID" not in env:
        raise SandboxUnavailable("srun needs an allocation: start the replay from salloc or sbatch")
    for name in _UNCONFINED_VARIABLES:
        if env.get(name):
            raise SandboxUnavailable(_unconfined(name))


def _unconfined(what: str) -> str:
    return f"{what} acts outside the sandbox; give a command without it after --"
