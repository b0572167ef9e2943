"""The arguments, options and parameter types that several commands share."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])

# Suffixes that ask for a format, whether or not a command can write it.
_FORMAT_SUFFIXES = re.compile(
    r"\.(csv|tsv|xlsx?|jsonl?|ndjson|xml|ya?ml|html?|md|markdown|txt|rst|pdf|docx?|png|svg|ipynb"
    r"|arrow|feather|db|sqlite3?|duckdb|h5|hdf5|pkl|npz|pftrace|zip|tar|t?gz)"
)


class _PathType(click.Path):
    """A path. Expands `~` where the shell does not, as in --output=~/run, and refuses typos."""

    def __init__(self, *, is_file: bool = False) -> None:
        super().__init__(path_type=Path, readable=False)
        self._is_file = is_file

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if isinstance(value, str):
            value = os.path.expanduser(value)
            problem = None if os.path.lexists(value) else self._problem_with(value)
            if problem:
                self.fail(f"{value!r} {problem}.", param, ctx)
        return super().convert(value, param, ctx)

    def _problem_with(self, path: str) -> str | None:
        """Return why a path that does not exist yet is probably a mistake, if it is."""
        if not path.strip():
            return "is empty"
        if re.match(r"\w+://", path):
            return "is a URL, and a local path is needed"
        if path.endswith("\r"):
            return "ends in a carriage return; the script that names it has Windows line endings"
        if re.match(r"[-=~$]", path):  # as from -o=run, -o --force, or a quoted '$HOME/run'
            return f"begins with '{path[0]}'; if that is its name, write ./{path}"
        if self._is_file and path.endswith(os.sep):
            return "names a folder, and a file is needed"
        return None


PATH = _PathType()
FILE = _PathType(is_file=True)


def format_for(output: Path | None, formats: Mapping[str, str], default: str) -> str:
    """Return the format that the name of `output` asks for. `formats` has them by suffix."""
    suffix = "" if output is None else output.suffix.lower()
    if suffix not in formats and _FORMAT_SUFFIXES.fullmatch(suffix):
        choices = " or ".join(sorted({default, *formats.values()}))
        raise click.UsageError(
            f"Cannot write {suffix}, only {choices}. Choose another -o, or add --format."
        )
    return formats.get(suffix, default)


def joined(_ctx: click.Context, _param: click.Parameter, values: tuple[str, ...]) -> str | None:
    """Join the values of a repeated option with commas. Use this as the option's callback."""
    return ",".join(values) if values else None


run_argument = click.argument("path", metavar="[RUN]", type=PATH, required=False)
attempt_option = click.option(
    "--attempt",
    type=int,
    metavar="N",
    help="Which attempt of a restarted job. Default: the last one that trained.",
)
against_option = click.option(
    "--against",
    "good_paths",
    type=PATH,
    metavar="GOOD_RUN",
    multiple=True,
    help="Also report what held in this good run and holds no longer. Can be repeated.",
)
format_option = click.option(
    "--format",
    "output_format",
    type=click.Choice(["text", "json"]),
    default="text",
    help="With json, stdout holds one JSON object and nothing else.",
)


def config_options(command: _Command) -> _Command:
    """Add --config and --rules, whose values `load_config` takes."""
    rules = click.option(
        "--rules",
        "rule_files",
        type=PATH,
        metavar="FILE.py",
        multiple=True,
        help="Also apply the rules in this file.",
    )
    config = click.option(
        "--config",
        "config_file",
        type=PATH,
        metavar="FILE",
        help="Default: the nearest trace.toml, or [tool.trace] of pyproject.toml.",
    )
    return config(rules(command))


def sandbox_options(command: _Command) -> _Command:
    """Add the options of the commands that run the user's job in the sandbox."""
    full = click.option("--full", is_flag=True, help="Allow replays that take over 10 minutes.")
    network = click.option("--network", is_flag=True, help="Let the script use the network.")
    unprotected = click.option(
        "--unprotected", is_flag=True, help="Run without the sandbox: the script's writes are real."
    )
    yes = click.option(
        "--yes",
        is_flag=True,
        help="Do not ask before running someone else's trace, or in an incomplete sandbox.",
    )
    return full(network(unprotected(yes(command))))


def executor_options(command: _Command) -> _Command:
    """Add --jobs and --scheduler, whose values `Executor` takes."""
    jobs = click.option(
        "-j",
        "--jobs",
        type=click.IntRange(min=1),
        metavar="N",
        help="Read the ranks on N local processes. Default: as the cores and the run's size allow.",
    )
    scheduler = click.option(
        "--scheduler",
        metavar="ADDRESS",
        help="Read the ranks on this Dask cluster instead, such as tcp://head-node:8786.",
    )
    return jobs(scheduler(command))


class _RankType(click.ParamType):  # type: ignore[type-arg]
    """A rank's number, written as `3` or `rank3`."""

    name = "rank"

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> int:
        digits = str(value).removeprefix("rank")
        if not digits.isdecimal():
            self.fail(f"{value!r} is not a rank, such as 0 or rank0.", param, ctx)
        return int(digits)


RANK = _RankType()
