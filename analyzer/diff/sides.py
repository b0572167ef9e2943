"""Works out which runs and ranks the arguments of `trace diff` name, and opens them."""

import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ranktrace._analyzer.trace.opening import attempt_of, open_run
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format import run_folder

_RANK = re.compile(r"(?:rank)?([0-9]{1,9})")


class DiffSide(NamedTuple):
    """One of the two things that a diff compares."""

    run: Run
    rank: int | None  # None for the whole run


DiffTarget = DiffSide | Run | Path | str | int


def open_sides(
    targets: Iterable[DiffTarget], default_run: Path | None, attempt: int | None
) -> list[DiffSide]:
    """Open what each target names. A word is `rank0`, `0`, `RUN/rank0`, a rank's file, or a run."""
    open_once = functools.cache(open_run)  # two ranks of one run share it
    return [_open_side(target, default_run, attempt, open_once) for target in targets]


def _open_side(
    target: DiffTarget, default_run: Path | None, attempt: int | None, open_once: Callable[..., Run]
) -> DiffSide:
    if isinstance(target, DiffSide):
        return target
    if isinstance(target, Run):
        return DiffSide(target, None)
    if isinstance(target, int):
        return DiffSide(open_once(default_run, attempt), target)

    path = Path(target)
    if run_folder.is_run(path):
        return DiffSide(open_once(path, attempt), None)
    if path.is_symlink() and path.is_file():  # the user's own name for a rank's file
        path = path.resolve()
    is_bare_name = len(path.parts) == 1

    place = run_folder.finished_place(path)
    if place and place.rank is not None:  # it is named like a rank's file
        run = default_run if is_bare_name and not path.exists() else path.parent
        recorded_attempt = attempt_of(path) if path.is_file() else None
        file_attempt = place.attempt if recorded_attempt is None else recorded_attempt
        return DiffSide(open_once(run, file_attempt), place.rank)
    if match := _RANK.fullmatch(path.name):
        run = default_run if is_bare_name else path.parent
        return DiffSide(open_once(run, attempt), int(match[1]))
    return DiffSide(open_once(path, attempt), None)


def is_same_run(a: Run, b: Run) -> bool:
    """Whether two opened runs are the same attempt in the same folder."""
    return a.path.samefile(b.path) and a.attempt == b.attempt
