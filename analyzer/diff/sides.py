"""Works out what the two arguments of `trace diff` name, and compares those."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tracer.format import folder as layout

from ..opening import open_run
from ..run import Run
from .comparison import Comparison
from .ranks import diff_ranks
from .runs import diff_runs

_RANK = re.compile(r"(?:rank)?([0-9]{1,9})")


class Side(NamedTuple):
    run: Run
    rank: int | None  # None for the whole run


def open_sides(a: str, b: str, default_run: Path | None, attempt: int | None) -> tuple[Side, Side]:
    """Each is `rank0`, `0`, `RUN/rank0`, a rank's file, or a run."""
    opened = functools.cache(open_run)
    return _open_side(a, default_run, attempt, opened), _open_side(b, default_run, attempt, opened)


def _open_side(
    word: str, default_run: Path | None, attempt: int | None, open_run: Callable[..., Run]
) -> Side:
    path = Path(word)
    if layout.is_run(path):
        return Side(open_run(path, attempt), None)
    if (place := layout.finished_place(path)) and place.rank is not None:
        run = default_run if len(path.parts) == 1 and not path.exists() else path.parent
        return Side(open_run(run, place.attempt), place.rank)
    if match := _RANK.fullmatch(path.name):
        run = path.parent if len(path.parts) > 1 else default_run
        return Side(open_run(run, attempt), int(match[1]))
    return Side(open_run(path, attempt), None)


def diff(a: Side, b: Side) -> Comparison:
    named = [side.rank for side in (a, b) if side.rank is not None]
    if not named:
        return diff_runs(a.run, b.run)
    first, second = named[0], named[-1]  # a run against one rank means that rank of the run
    if a.run.path.samefile(b.run.path) and a.run.attempt == b.run.attempt:
        return diff_ranks(a.run, first, second)
    return diff_runs(a.run, b.run, (first, second))
