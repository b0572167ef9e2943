import shlex
import signal
import subprocess
import sys
from pathlib import Path

import click

_SCRIPT = Path(__file__).with_name("demo_script") / "train.py"
_FOLDER = Path("traces/demo")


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

    script, run, page = _place_script(), str(_FOLDER), str(_FOLDER / "report.html")
    tour = [
        (
            "Record two ranks. The loss falls, and nothing looks wrong.",
            0,
            ["record", "-o", run, "--force", "-n", "2", str(script)],
        ),
        ("See what was recorded.", 0, ["show", run]),
        (
            "Compare the replicas, which should be equal.",
            1,
            ["diff", "rank0", "rank1", "--run", run],
        ),
        ("Ask for the cause.", 1, ["check", run]),
        ("Run that step again. Its backward has no all_reduce.", 0, ["replay", run, "--step", "0"]),
        ("Make a page to send to your team.", 0, ["report", run, "-o", page]),
    ]
    for purpose, expected, words in tour:
        typed = shlex.join(["trace", *words])
        terminal.write([Text(), Text(f"# {purpose}", "dim"), Text(f"$ {typed}", "bold")])
        status = subprocess.run([sys.executable, "-P", "-m", "ranktrace", *words]).returncode
        if status == 128 + signal.SIGPIPE:
            raise BrokenPipeError
        if status != expected:
            raise TraceError(f"the demo stops here: trace {words[0]} exited with status {status}")
    click.echo(f"\nTo see it healthy, change ddp.module(x) to ddp(x) in {script} and record again.")


def _place_script() -> Path:
    """A copy, so that the user can try the fix. An edited one is theirs, and is left alone."""
    from ranktrace._tracer.format.errors import TraceError

    text = _SCRIPT.read_bytes()
    try:
        _FOLDER.parent.mkdir(exist_ok=True)
        names = (f"demo_train{number if number > 1 else ''}.py" for number in range(1, 1000))
        copies = (_FOLDER.with_name(name) for name in names)
        script = next(path for path in copies if not path.exists() or path.read_bytes() == text)
        script.write_bytes(text)
    except OSError as error:
        raise TraceError(f"cannot write to {_FOLDER.parent}: {error.strerror}") from error
    return script
