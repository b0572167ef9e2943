"""Works out what the arguments of `trace diff` name."""

import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ranktrace._analyzer.trace.opening import attempt_of, open_run
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format import run_folder as layout

_RANK = re.compile(r"(?:rank)?([0-9]{1,9})")


class DiffSide(NamedTuple):
    run: Run
    rank: int | None  # None for the whole run


DiffTarget = DiffSide | Run | Path | str | int


def open_sides(
    targets: Iterable[DiffTarget], default_run: Path | None, attempt: int | None
) -> list[DiffSide]:
    """A word is `rank0`, `0`, `RUN/rank0`, a rank's file, or a run."""
    opened = functools.cache(open_run)
    return [_open_side(target, default_run, attempt, opened) for target in targets]


def _open_side(
    target: DiffTarget, default_run: Path | None, attempt: int | None, open_run: Callable[..., Run]
) -> DiffSide:
    if isinstance(target, DiffSide):
        return target
    if isinstance(target, Run):
        return DiffSide(target, None)
    if isinstance(target, int):
        return DiffSide(open_run(default_run, attempt), target)
    path = Path(target)
    if layout.is_run(path):
        return DiffSide(open_run(path, attempt), None)
    if path.is_symlink() and path.is_file():  # the user's own name for a rank's file
        path = path.resolve()
    if (place := layout.finished_place(path)) and place.rank is not None:
        run = default_run if len(path.parts) == 1 and not path.exists() else path.parent
        number = attempt_of(path) if path.is_file() else None
        return DiffSide(open_run(run, place.attempt if number is None else number), place.rank)
    if match := _RANK.fullmatch(path.name):
        run = path.parent if len(path.parts) > 1 else default_run
        return DiffSide(open_run(run, attempt), int(match[1]))
    return DiffSide(open_run(path, attempt), None)


def is_same_run(a: Run, b: Run) -> bool:
    return a.path.samefile(b.path) and a.attempt == b.attempt
