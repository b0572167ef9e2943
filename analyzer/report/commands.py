"""Commands for the user to type next."""

import shlex
from pathlib import Path

from ranktrace._analyzer.trace.run import Run


def trace_command(name: str, run: Run, *options: object, names_attempt: bool = True) -> str:
    """`trace NAME RUN OPTIONS`, safe to paste into a shell."""
    attempt = ["--attempt", run.attempt] if names_attempt and len(run.attempts) > 1 else []
    return shlex.join(map(str, ["trace", name, _as_argument(run.path), *attempt, *options]))


def _as_argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)
