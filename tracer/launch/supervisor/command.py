"""Turns what the user typed into a command that can be started."""

import os
import shutil
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.secrets.redaction import Secrets


def resolve(words: Sequence[str], ranks: int | None) -> list[str]:
    """`words` is a script and its arguments, or a whole command. `ranks` asks for torchrun."""
    program, shown = words[0], _redacted(words)[0]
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
    """The script's name, for naming the run."""
    words = _redacted(words)  # a line for a shell may end in .py too
    scripts = [word for word in words if word.endswith((".py", ".sh"))]
    modules = [after for word, after in pairwise(words) if word == "-m"]
    name = Path(scripts[0]).stem if scripts else Path((modules or words)[-1 if modules else 0]).name
    return "".join(letter if letter.isalnum() or letter in "._-" else "_" for letter in name)[:60]


def _redacted(words: Sequence[str]) -> list[str]:
    secrets = Secrets()
    secrets.learn(words, os.environ)
    return secrets.hide_command(words)
