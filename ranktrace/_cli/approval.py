"""Asks before `trace replay` or `trace verify` runs something that the user may not expect."""

import sys
from collections.abc import Callable
from typing import TypeVar

import click

from ranktrace._analyzer.report.text import terminal
from ranktrace._analyzer.words import some_of
from ranktrace._cli.output import warn
from ranktrace._replay.attempt.sandboxed_job import ExposureError
from ranktrace._replay.planning import consent
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._tracer.format.errors import TraceError

_MAX_CHANGED_FILES = 5  # named in the warning about edited source

_Answer = TypeVar("_Answer")
_Approve = Callable[[ReplayPlan], None]


def approve_plan(plan: ReplayPlan, *, is_trusted: bool, advice: str | None) -> None:
    """Ask before running a command that someone else recorded.

    Source that has changed since the recording gets a warning with the `advice`, if there is one.
    """
    if advice and plan.changed_sources:
        changed = [plan.run.short_path(file) for file in plan.changed_sources]
        warn([f"changed since the recording: {some_of(changed, _MAX_CHANGED_FILES)}. {advice}"])
    if is_trusted or consent.is_own_recording(plan):
        return
    terminal.write(consent.consent_lines(plan), to_stderr=True)
    if not _confirms("Run it?"):
        raise TraceError("not replayed; if you trust that, add --yes")


def asking_about_exposure(
    work: Callable[[_Approve, bool], _Answer], approve: _Approve, *, is_trusted: bool
) -> _Answer:
    """Call `work(approve, accepts_exposure)`. If the sandbox is incomplete here, ask first."""
    try:
        return work(approve, False)
    except ExposureError as error:
        warn([error.exposure])
        if not (is_trusted or _confirms("Run it anyway?")):
            raise TraceError("not replayed; to accept that, add --yes") from None
        return work(lambda _approved: None, True)


def _confirms(question: str) -> bool:
    """Ask the user a question. Without a terminal the answer is no."""
    return bool(sys.stdin and sys.stdin.isatty() and click.confirm(question, err=True))
