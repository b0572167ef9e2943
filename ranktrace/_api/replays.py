"""`ranktrace.replay()`, and the records that it returns.

A record's fields are keys of `trace replay --format json`, and its `str()` is the command's text.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from ranktrace._analyzer.report.text.terminal import plain_text
from ranktrace._api.answers import Location, from_json
from ranktrace._api.run import PathLike, Run, open_run, path_of
from ranktrace._replay.api import ReplayRequest, run_replay
from ranktrace._replay.attempt.progress import NoProgress
from ranktrace._replay.planning import consent
from ranktrace._replay.planning.plan import ReplayOptions, ReplayPlan
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.settings import parse_keep


@dataclass(frozen=True)
class Fault:
    """The op that a replay blames."""

    kind: str  # non-finite, exception, divergence, nondeterminism or touch
    op: str
    module: str
    rank: int
    message: str
    locations: list[Location]


@dataclass(frozen=True)
class Replay:
    """What `replay` returns. It has no truth value, since an exact replay may show a fault."""

    step: int
    exact: bool
    match: str  # exact, close or different
    method: str
    alone: bool  # one rank ran without its peers
    fault: Fault | None
    cause: str | None  # why it is not exact
    fixed: bool | None  # with `edited`: whether the finding is gone
    run: Run | None  # the replay's own trace, with `output` or `keep`
    notes: list[str]
    _text: str = field(repr=False, compare=False)
    recurred: bool | None = None  # whether the step's first finding came again; None if unknown

    def __bool__(self) -> bool:
        raise TypeError("a replay is neither true nor false; use its `exact`")

    def __str__(self) -> str:
        return self._text


def replay(
    run: Run | PathLike | None = None,
    *,
    step: int | None = None,
    rank: int | None = None,
    output: PathLike | None = None,
    keep: str | None = None,
    against: Run | PathLike | None = None,
    save: PathLike | None = None,
    device: str | None = None,
    precision: bool = False,
    edited: bool = False,
    pdb: str | None = None,
    full: bool = False,
    network: bool = False,
    unprotected: bool = False,
    yes: bool = False,
    launcher: Sequence[str] = (),
) -> Replay:
    """Do what `trace replay` does, for a run or a capsule. The arguments are its options."""
    if pdb not in (None, "fault", "start"):
        raise TraceError(f"pdb is 'fault' or 'start', and not {pdb!r}")
    if isinstance(launcher, str):
        raise TraceError("launcher is a list of words, such as ['torchrun', 'train.py']")
    request = ReplayRequest(
        path=path_of(run),
        attempt=run.attempt if isinstance(run, Run) else None,
        step=step,
        rank=rank,
        output=path_of(output),
        against=path_of(against),
        save=path_of(save),
        device=device,
        precision=precision,
        edited=edited,
        pdb=pdb,
        options=ReplayOptions(network, not unprotected, full, parse_keep(keep), launcher, yes),
    )

    def approve(plan: ReplayPlan) -> None:
        if not yes:
            require_own_recording(plan)

    result = run_replay(request, approve, NoProgress())
    answer = result.json
    cause = answer.get("cause")
    return Replay(
        step=answer["step"],
        exact=answer["exact"],
        match=answer["match"],
        method=answer["method"],
        alone=answer.get("alone", False),
        fault=from_json(Fault, answer["fault"]) if answer["fault"] else None,
        cause=cause.get("message") if cause else None,
        fixed=answer.get("fixed"),
        run=open_run(answer["output"]) if answer.get("output") else None,
        notes=answer["notes"],
        _text=plain_text(result.lines),
        recurred=answer.get("recurred"),
    )


def require_own_recording(plan: ReplayPlan) -> None:
    """Refuse to run a command that someone else recorded, since there is nobody to ask."""
    if consent.is_own_recording(plan):
        return
    commands = " and ".join(shlex.join(launch.command) for launch in consent.launches_of(plan))
    files = [plan.run.short_path(file) for file in consent.unknown_sources(plan)]
    if files:
        raise TraceError(
            f"{plan.run.path} holds a copy of {', '.join(files)} that you are not known to "
            f"have recorded; if you trust it and the command, pass yes=True: {commands}"
        )
    raise TraceError(
        f"{plan.run.path} was not recorded by you on this machine; if you trust its "
        f"command, pass yes=True: {commands}"
    )
