"""Arguments and options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Function = TypeVar("Function", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)

run_argument = click.argument("path", metavar="[RUN]", type=PATH, required=False)
attempt_option = click.option(
    "--attempt",
    type=int,
    metavar="N",
    help="Which attempt of a restarted job. Default: the last one that trained.",
)
format_option = click.option(
    "--format",
    "output_format",
    type=click.Choice(["text", "json"]),
    default="text",
    help="With json, stdout holds one JSON object and nothing else.",
)


def config_options(command: Function) -> Function:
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


def executor_options(command: Function) -> Function:
    """Gives `jobs` and `scheduler`, which `analyzer.executor.Executor` takes."""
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
    name = "rank"

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> int:
        digits = str(value).removeprefix("rank")
        if not digits.isdecimal():
            self.fail(f"{value!r} is not a rank, such as 0 or rank0.", param, ctx)
        return int(digits)


RANK = _RankType()
