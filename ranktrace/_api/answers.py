"""`trace check` and `trace diff`, with their JSON as objects and their text as `str()`."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ranktrace._analyzer.check.attempts import check_attempts
from ranktrace._analyzer.check.config_file import load_config
from ranktrace._analyzer.diff import entry
from ranktrace._analyzer.diff.sides import DiffSide, DiffTarget
from ranktrace._analyzer.report.content.attempts import attempts_json, attempts_lines
from ranktrace._analyzer.report.json import comparison_json
from ranktrace._analyzer.report.text.comparison import comparison_lines
from ranktrace._analyzer.report.text.terminal import plain_text
from ranktrace._analyzer.trace.opening import with_other_attempts
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._api.run import PathLike, Run, TraceError, opened, path_of

Made = TypeVar("Made")


class Location(NamedTuple):
    file: str  # relative to where the job was started, if it lies below
    line: int


@dataclass(frozen=True)
class Finding:
    rule: str
    category: str
    severity: str  # error, warning or info
    step: int
    ranks: list[int]  # affected
    blame: list[int]  # at fault; empty when all are, or when the trace cannot tell
    tensors: list[str]
    message: str
    consequence: str
    remedy: str
    locations: list[Location]  # the most telling first
    effects: list["Finding"]  # what other rules found, and this explains
    attempt: int = 0


@dataclass(frozen=True)
class Verdict:
    ok: bool  # no warning and no error, and no damage or gap that hides one
    findings: list[Finding]  # the gravest first
    applied: list[str] = field(repr=False)
    skipped: dict[str, str] = field(repr=False)  # why, by rule
    warnings: list[str]  # what is missing from the trace
    _text: str = field(repr=False, compare=False)
    withheld: list[Finding] = field(default_factory=list)  # a gap in the trace puts them in doubt

    def __bool__(self) -> bool:
        """So that `assert check(run)` can fail."""
        return self.ok

    def __str__(self) -> str:
        return self._text


@dataclass(frozen=True)
class Divergence:
    step: int
    rank: int
    kind: str  # such as gradient, weight, input or call
    name: str
    distance: float  # relative; NaN if unknown
    message: str
    locations: list[Location]


@dataclass(frozen=True)
class Comparison:
    equal: bool
    first: Divergence | None
    notes: list[str]
    warnings: list[str]  # what is missing from the traces
    _text: str = field(repr=False, compare=False)

    def __bool__(self) -> bool:
        raise TypeError("a comparison is neither true nor false; use its `equal`")

    def __str__(self) -> str:
        return self._text


def check(
    run: Run | PathLike | None = None,
    *,
    against: Run | PathLike | Iterable[Run | PathLike] = (),
    config: PathLike | None = None,
    rules: PathLike | Iterable[PathLike] = (),
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Verdict:
    """What `trace check` finds. The arguments are its options.

    It covers all attempts, unless `run` was opened with `attempt=`.
    """
    settings = load_config(None if config is None else Path(config), [*map(Path, _listed(rules))])
    runs, good = with_other_attempts(opened(run)), [*map(opened, _listed(against))]
    with Executor(jobs, scheduler) as executor:
        checked = check_attempts(runs, settings, good, executor)
    answer = attempts_json(checked)
    return Verdict(
        not any(verdict.alarms or verdict.withheld_alarms for _, verdict in checked)
        and not any(each.damage for each in (*runs, *good)),
        [*map(_finding, answer["findings"])],
        answer["applied"],
        dict(checked[0].verdict.skipped),
        answer["warnings"],
        plain_text(attempts_lines(checked)),
        [*map(_finding, answer["withheld"])],
    )


def diff(
    a: Run | PathLike | int | None = None,
    b: Run | PathLike | int | None = None,
    *,
    run: Run | PathLike | None = None,
    exact: bool = False,
    rtol: float | None = None,
    noise: Run | PathLike | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Comparison:
    """What `trace diff` finds. The keywords are its options.

    A side is a run, `RUN/rank0`, or the number of a rank of `run`. One run alone means its ranks.
    """
    sides = [_side(each, run) for each in ((a, b) if a is not None or b is not None else (run,))]
    with Executor(jobs, scheduler) as executor:
        comparison = entry.diff(
            *sides,
            run=path_of(run),
            exact=exact,
            rtol=rtol,
            noise=None if noise is None else opened(noise),
            executor=executor,
        )
    if comparison.equal and (
        damage := [cause for each in comparison.runs for cause in each.damage]
    ):
        raise TraceError(f"what could be read is equal, but {damage[0]}")
    answer = comparison_json(comparison.runs[0], comparison)
    return Comparison(
        answer["equal"],
        answer["first"] and from_json(Divergence, answer["first"]),
        answer["notes"],
        answer["warnings"],
        plain_text(comparison_lines(comparison.runs[0], comparison)),
    )


def _side(side: Run | PathLike | int | None, run: Run | PathLike | None) -> DiffTarget | None:
    if isinstance(side, Run):
        return opened(side)
    if isinstance(side, int):
        return DiffSide(opened(run), side) if isinstance(run, Run) else side
    return None if side is None else Path(side)


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, Run | str | os.PathLike) else list(value)


def _finding(answer: dict[str, Any]) -> Finding:
    return from_json(Finding, answer | {"effects": [*map(_finding, answer["effects"])]})


def from_json(kind: type[Made], answer: dict[str, Any]) -> Made:
    answer = answer | {
        "locations": [Location(at["file"], at["line"]) for at in answer["locations"]]
    }
    return kind(**{each.name: answer[each.name] for each in fields(kind)})  # type: ignore[arg-type]
