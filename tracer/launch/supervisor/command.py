"""Turns the words after `trace record` into a command that can be started, and names the run."""

import os
import shutil
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.secrets.redaction import Secrets

_MAX_NAME_LENGTH = 60  # the name becomes part of the run folder's name


def resolve(words: Sequence[str], ranks: int | None) -> list[str]:
    """Return the command to start for `words`: a script with its arguments, or a whole command.

    With `ranks`, the script is started on that many local ranks through torchrun.
    """
    program = words[0]
    shown = _redacted(words)[0]
    if not program.endswith(".py"):
        if ranks is not None:
            raise TraceError(f"-n starts a Python script, and '{shown}' does not end in .py")
        if shutil.which(program) is None:
            problem = "is not executable" if os.path.isfile(program) else "was not found"
            raise TraceError(f"the command '{shown}' {problem}")
        return list(words)
    if not os.path.isfile(program):
        raise TraceError(f"the script '{shown}' does not exist")
    if ranks is None:
        return [sys.executable, *words]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    # Port 0 lets the system choose, so that two jobs never meet and a replay needs no edit.
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [*torchrun, *loopback, "--", *words]


def short_name(words: Sequence[str]) -> str:
    """Return the name of the command's script, module or program, fit for a folder's name."""
    words = _redacted(words)  # a whole line for a shell may end in .py too, and hold a secret
    scripts = [word for word in words if word.endswith((".py", ".sh"))]
    modules = [following for word, following in pairwise(words) if word == "-m"]
    if scripts:
        name = Path(scripts[0]).stem
    elif modules:
        name = Path(modules[-1]).name
    else:
        name = Path(words[0]).name
    safe = [letter if letter.isalnum() or letter in "._-" else "_" for letter in name]
    return "".join(safe[:_MAX_NAME_LENGTH])


def _redacted(words: Sequence[str]) -> list[str]:
    secrets = Secrets()
    secrets.learn(words, os.environ)
    return secrets.hide_command(words)
