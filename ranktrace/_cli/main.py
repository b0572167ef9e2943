"""The entry point of the `trace` command.

It turns every error into one line on stderr and exit status 2, since status 1 means a finding.
"""

import errno
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from ranktrace._cli.commands.check import check
from ranktrace._cli.commands.completion import COMPLETION_VARIABLE, completion, prepare_to_complete
from ranktrace._cli.commands.demo import demo
from ranktrace._cli.commands.diff import diff
from ranktrace._cli.commands.doctor import doctor
from ranktrace._cli.commands.export import export
from ranktrace._cli.commands.list import list_
from ranktrace._cli.commands.pack import pack
from ranktrace._cli.commands.record import record
from ranktrace._cli.commands.replay import replay
from ranktrace._cli.commands.report import report
from ranktrace._cli.commands.rules import rules
from ranktrace._cli.commands.show import show
from ranktrace._cli.commands.verify import verify

_ERROR_STATUS = 2
_SIGNAL_STATUS_BASE = 128  # a shell reports death by a signal as this plus its number
_MAX_ERROR_LENGTH = 200

# In the order in which the help lists them.
_COMMANDS = [
    record,
    check,
    verify,
    show,
    diff,
    replay,
    report,
    export,
    pack,
    list_,
    rules,
    doctor,
    completion,
    demo,
]


class _TraceGroup(click.Group):
    """Lists the commands in our order, and handles a closed or full stdout before click does."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def make_context(self, *arguments: Any, **options: Any) -> click.Context:
        with _handling_stdout_errors():
            return super().make_context(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with _handling_stdout_errors():
            return super().invoke(ctx)


@contextmanager
def _handling_stdout_errors() -> Iterator[None]:
    """Exit quietly on a closed pipe, as `cat` does, and with a message on a full disk.

    click would exit with status 1, which means a finding.
    """
    try:
        yield
    except OSError as error:
        is_closed = isinstance(error, BrokenPipeError)
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT) and not error.filename
        if not is_closed and not is_full:
            raise
        from ranktrace._analyzer.report.text.terminal import silence

        silence(sys.stdout)
        if is_closed:
            status = _SIGNAL_STATUS_BASE + signal.SIGPIPE
        else:
            status = _fail(f"cannot write: {error.strerror}")
        raise click.exceptions.Exit(status) from None


@click.group(
    cls=_TraceGroup, commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="ranktrace", message="ranktrace %(version)s")
def trace() -> None:
    """Find silent faults in distributed PyTorch training.

    \b
    trace verify train.py          test the first steps, before a long run
    trace record -n 2 train.py     record an unmodified script on two ranks
    trace check                    name the fault, at your line
    trace demo                     see all commands at work on a small example
    """


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if COMPLETION_VARIABLE in os.environ:
        prepare_to_complete()
    from ranktrace._tracer.format.errors import TraceError

    try:
        status = trace.main(prog_name="trace", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = _ERROR_STATUS
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "trace"
        status = _fail(f"{error.format_message()} See '{command} --help'.")
    except TraceError as error:
        status = _fail(str(error))
    except click.Abort:
        status = _SIGNAL_STATUS_BASE + signal.SIGINT
    except MemoryError:
        status = _fail("there is not enough memory")
    except Exception as error:  # Python would exit with status 1, which means a finding
        if sys.flags.dev_mode:
            raise
        status = _fail(_describe_unexpected(error))
    sys.exit(status)


def _describe_unexpected(error: Exception) -> str:
    import traceback

    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return (
        f"{type(error).__name__}: {str(error)[:_MAX_ERROR_LENGTH]} (in {where}). "
        "Either the trace holds what no recorder writes, or this is a bug in "
        "ranktrace; PYTHONDEVMODE=1 shows the traceback"
    )


def _fail(message: str) -> int:
    """Print an error as one line without control characters, and return the exit status."""
    printable = "".join(letter if letter.isprintable() else "?" for letter in message)
    click.echo(f"trace: {printable}", err=True)
    return _ERROR_STATUS
