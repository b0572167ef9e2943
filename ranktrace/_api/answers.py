"""`ranktrace.check()` and `ranktrace.diff()`, and the records that they return.

A record's fields are keys of the command's `--format json`, and its `str()` is the command's text.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ranktrace._analyzer.check.attempts import check_attempts
from ranktrace._analyzer.check.config_file import load_config
from ranktrace._analyzer.diff import entry
from ranktrace._analyzer.diff.sides import DiffSide, DiffTarget
from ranktrace._analyzer.report.json import Json, check_json, comparison_json
from ranktrace._analyzer.report.text.comparison import comparison_lines
from ranktrace._analyzer.report.text.findings import check_lines
from ranktrace._analyzer.report.text.terminal import plain_text
from ranktrace._analyzer.trace.opening import with_other_attempts
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._api.run import PathLike, Run, TraceError, opened, path_of

_Record = TypeVar("_Record")


class Location(NamedTuple):
    """A line of source."""

    file: str  # relative to where the job was started, if it lies below
    line: int


@dataclass(frozen=True)
class Finding:
    """One fault that a rule has found."""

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
    """What `check` and `verify` return. It is true if it is `ok`."""

    ok: bool  # no warning and no error, and no damage or gap that hides one
    findings: list[Finding]  # the gravest first
    applied: list[str] = field(repr=False)
    skipped: dict[str, str] = field(repr=False)  # why, by rule
    warnings: list[str]  # what is missing from the trace
    _text: str = field(repr=False, compare=False)
    withheld: list[Finding] = field(default_factory=list)  # a gap in the trace puts them in doubt
    notes: list[str] = field(default_factory=list)  # of `verify`: what it could not examine

    def __bool__(self) -> bool:
        """Return `ok`, so that `assert check(run)` fails on a finding."""
        return self.ok

    def __str__(self) -> str:
        return self._text


@dataclass(frozen=True)
class Divergence:
    """The first value in which the sides of a diff differ."""

    step: int
    rank: int
    kind: str  # such as gradient, weight, input or call
    name: str
    distance: float  # relative; NaN if unknown
    message: str
    locations: list[Location]


@dataclass(frozen=True)
class Comparison:
    """What `diff` returns. It has no truth value, which could mean equal or different."""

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
    """Return what `trace check` finds. The arguments are its options.

    It covers all attempts, unless `run` was opened with `attempt=`.
    """
    rule_files = [Path(file) for file in as_list(rules)]
    settings = load_config(None if config is None else Path(config), rule_files)
    runs = with_other_attempts(opened(run))
    good_runs = [opened(good) for good in as_list(against)]
    with Executor(jobs, scheduler) as executor:
        attempts = check_attempts(runs, settings, good_runs, executor)
    has_alarms = any(result.alarms or result.withheld_alarms for _, result in attempts)
    is_damaged = any(each.damage for each in (*runs, *good_runs))
    answer = check_json(attempts)
    return Verdict(
        ok=not has_alarms and not is_damaged,
        findings=[finding_from_json(each) for each in answer["findings"]],
        applied=answer["applied"],
        skipped=dict(attempts[0].verdict.skipped),
        warnings=answer["warnings"],
        _text=plain_text(check_lines(attempts)),
        withheld=[finding_from_json(each) for each in answer["withheld"]],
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
    """Return what `trace diff` finds. The keywords are its options.

    A side is a run, `RUN/rank0`, or the number of a rank of `run`. One run alone means its ranks.
    """
    given = (run,) if a is None and b is None else (a, b)
    sides = [_diff_target(side, run) for side in given]
    with Executor(jobs, scheduler) as executor:
        result = entry.diff(
            *sides,
            run=path_of(run),
            exact=exact,
            rtol=rtol,
            noise=None if noise is None else opened(noise),
            executor=executor,
        )
    if result.equal:
        for side in result.runs:
            if side.damage:
                raise TraceError(f"what could be read is equal, but {side.damage[0]}")
    answer = comparison_json(result.runs[0], result)
    return Comparison(
        equal=answer["equal"],
        first=from_json(Divergence, answer["first"]) if answer["first"] else None,
        notes=answer["notes"],
        warnings=answer["warnings"],
        _text=plain_text(comparison_lines(result.runs[0], result)),
    )


def from_json(record_type: type[_Record], answer: Json) -> _Record:
    """Build a dataclass that has `locations` from the JSON keys that are named like its fields."""
    values = {each.name: answer[each.name] for each in fields(record_type)}  # type: ignore[arg-type]
    values["locations"] = [Location(each["file"], each["line"]) for each in answer["locations"]]
    return record_type(**values)


def finding_from_json(answer: Json) -> Finding:
    """Return the record of a finding, with those of its effects."""
    effects = [finding_from_json(effect) for effect in answer["effects"]]
    return from_json(Finding, answer | {"effects": effects})


def _diff_target(
    side: Run | PathLike | int | None, run: Run | PathLike | None
) -> DiffTarget | None:
    """Translate a side of `diff` for the analyzer. A `Run` is passed as it was opened."""
    if side is None:
        return None
    if isinstance(side, Run):
        return opened(side)
    if isinstance(side, int):
        return DiffSide(opened(run), side) if isinstance(run, Run) else side
    return Path(side)


def as_list(one_or_several: Any) -> list[Any]:
    """Return the runs or paths of an argument that takes one or several."""
    if isinstance(one_or_several, Run | str | os.PathLike):
        return [one_or_several]
    return list(one_or_several)
