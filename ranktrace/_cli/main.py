"""The `trace` command. Subcommands import what they need when they run, so that help is quick."""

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
from ranktrace._cli.commands.completion import VARIABLE, completion, prepare_to_complete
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
from ranktrace._cli.demo import demo

_COMMANDS = [
    record,
    check,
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


class _InOrderOfUse(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def make_context(self, *arguments: Any, **options: Any) -> click.Context:
        with _minding_stdout():
            return super().make_context(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with _minding_stdout():
            return super().invoke(ctx)


@contextmanager
def _minding_stdout() -> Iterator[None]:
    """End as `cat` does when `head` has seen enough. click would exit with 1, as for a finding."""
    try:
        yield
    except OSError as error:
        is_closed = isinstance(error, BrokenPipeError)
        if not is_closed and (error.errno not in (errno.ENOSPC, errno.EDQUOT) or error.filename):
            raise
        from ranktrace._analyzer.report.text.terminal import silence

        silence(sys.stdout)
        status = 128 + signal.SIGPIPE if is_closed else _fail(f"cannot write: {error.strerror}")
        raise click.exceptions.Exit(status) from None


@click.group(
    cls=_InOrderOfUse, commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="ranktrace", message="ranktrace %(version)s")
def trace() -> None:
    """Find silent faults in distributed PyTorch training.

    \b
    trace record -n 2 train.py     record an unmodified script on two ranks
    trace check                    name the fault, at your line
    trace demo                     see all commands at work on a small example
    """


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if VARIABLE in os.environ:
        prepare_to_complete()
    from ranktrace._tracer.format.errors import TraceError

    try:
        status = trace.main(prog_name="trace", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = 2
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "trace"
        status = _fail(f"{error.format_message()} See '{command} --help'.")
    except TraceError as error:
        status = _fail(str(error))
    except click.Abort:
        status = 128 + signal.SIGINT
    except MemoryError:
        status = _fail("there is not enough memory")
    except Exception as error:  # its status would be 1, as for a finding
        if sys.flags.dev_mode:
            raise
        status = _fail(_unforeseen(error))
    sys.exit(status)


def _unforeseen(error: Exception) -> str:
    import traceback

    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    where = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"{type(error).__name__}: {str(error)[:200]} (in {os.path.basename(where.filename)}:"
        f"{where.lineno}). Either the trace holds what no recorder writes, or this is a bug in "
        "ranktrace; PYTHONDEVMODE=1 shows the traceback"
    )


def _fail(message: str) -> int:
    printable = "".join(letter if letter.isprintable() else "?" for letter in message)
    click.echo(f"trace: {printable}", err=True)
    return 2
