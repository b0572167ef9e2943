"""Arguments and options that several commands share."""

from pathlib import Path

import click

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
