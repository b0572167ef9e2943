"""`trace demo`: records a small faulty script, and runs the other commands on it."""

import shlex
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import click

_SCRIPT = Path(__file__).parents[1] / "demo_script" / "train.py"
_FOLDER = Path("traces/demo")


class _DemoStep(NamedTuple):
    explanation: str
    words: list[str]  # what follows `trace`
    expected_status: int = 0


@click.command()
def demo() -> None:
    """Take a small faulty run through every command.

    It writes a script, its trace and a report under traces/.

    \b
    trace demo
    trace check traces/demo
    """
    from rich.text import Text

    from ranktrace._analyzer.report.text import terminal
    from ranktrace._tracer.format.errors import TraceError

    script = _copy_script()
    for step in _steps(script):
        typed = shlex.join(["trace", *step.words])
        terminal.write([Text(), Text(f"# {step.explanation}", "dim"), Text(f"$ {typed}", "bold")])
        status = subprocess.run([sys.executable, "-P", "-m", "ranktrace", *step.words]).returncode
        if status == 128 + signal.SIGPIPE:
            raise BrokenPipeError
        if status != step.expected_status:
            raise TraceError(
                f"the demo stops here: trace {step.words[0]} exited with status {status}"
            )
    click.echo(f"\nTo see it healthy, change ddp.module(x) to ddp(x) in {script} and record again.")


def _steps(script: Path) -> list[_DemoStep]:
    run = str(_FOLDER)
    page = str(_FOLDER / "report.html")
    return [
        _DemoStep(
            "Record two ranks. The loss falls, and nothing looks wrong.",
            ["record", "-o", run, "--force", "-n", "2", str(script)],
        ),
        _DemoStep("See what was recorded.", ["show", run]),
        _DemoStep(
            "Compare the replicas, which should be equal.",
            ["diff", "rank0", "rank1", "--run", run],
            expected_status=1,
        ),
        _DemoStep("Ask for the cause.", ["check", run], expected_status=1),
        _DemoStep(
            "Run that step again. Its backward has no all_reduce.", ["replay", run, "--step", "0"]
        ),
        _DemoStep("Make a page to send to your team.", ["report", run, "-o", page]),
    ]


def _copy_script() -> Path:
    """Copy the script into traces/, so that the user can try the fix. An edited copy is kept."""
    from ranktrace._tracer.format.errors import TraceError

    text = _SCRIPT.read_bytes()
    try:
        _FOLDER.parent.mkdir(exist_ok=True)
        copy = _FOLDER.with_name("demo_train.py")
        number = 1
        while copy.exists() and copy.read_bytes() != text:
            number += 1
            copy = _FOLDER.with_name(f"demo_train{number}.py")
        copy.write_bytes(text)
    except OSError as error:
        raise TraceError(f"cannot write to {_FOLDER.parent}: {error.strerror}") from error
    return copy
