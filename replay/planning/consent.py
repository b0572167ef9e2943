"""Tells the user's own recordings from other people's, whose commands must not run unasked.

A trace can name any command and hold any source. So `trace record` leaves a marker file in the
user's state folder, named by a hash of the command, and listing hashes of the recorded source
files. A replay runs without a question only if all that it would run has such a marker.
"""

import contextlib
import hashlib
import json
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.text import Text

from ranktrace._analyzer.report.text.terminal import Lines
from ranktrace._analyzer.trace.opening import with_other_attempts
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.single_rank import single_rank_launch, single_rank_starts
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.secrets.redaction import Secrets
from ranktrace._tracer.format.settings import COLLECTIVES
from ranktrace._tracer.format.vocabulary import Note
from ranktrace._tracer.launch.secret_store import state_folder

# What looking for the state folder raises if the user has no home, or cannot write there.
_NO_STATE_FOLDER = (OSError, RuntimeError)


def remember_launch(launch: Launch) -> None:
    """Mark a command as the user's own. If the marker cannot be written, replay will ask."""
    with contextlib.suppress(*_NO_STATE_FOLDER):
        marker = _marker_path(launch)
        marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        marker.touch()


def remember_ranks(run: Run, launch: Launch) -> None:
    """Mark what a finished launch's ranks stored: their source files and their own commands."""
    for attempt in with_other_attempts(run):
        remember_sources(attempt, launch)
    remember_commands(run, launch)


def remember_sources(run: Run, launch: Launch) -> None:
    """Mark a run's stored source as the user's own. This process must have seen it recorded."""
    hashes = set()
    for rank in _ranks_of(run, launch):
        for file in rank.file.named_notes(Note.SOURCE):
            hashes.add(_source_hash(file, rank.file.note(Note.SOURCE + file)))
    with contextlib.suppress(*_NO_STATE_FOLDER), open(_marker_path(launch), "a") as marker:
        marker.writelines(f"{each}\n" for each in sorted(hashes))


def remember_commands(run: Run, launch: Launch) -> None:
    """Mark the command of each rank that could be replayed alone."""
    if COLLECTIVES not in launch.settings.keep:
        return
    for rank in _ranks_of(run, launch):
        if own_launch := single_rank_launch(rank):
            remember_launch(own_launch)


def is_own_recording(plan: ReplayPlan) -> bool:
    """Whether the user recorded all that this plan runs, on this machine."""
    return _are_commands_own(plan) and not unknown_sources(plan)


def launches_of(plan: ReplayPlan) -> list[Launch]:
    """Return every recorded command that a plan may run."""
    launches = list(plan.run.launches)
    own_launch = single_rank_launch(plan.first_rank)
    if own_launch and single_rank_starts(plan):
        launches.append(own_launch)
    return launches


def unknown_sources(plan: ReplayPlan) -> list[str]:
    """Return the files whose stored text the plan runs, and which have no marker for that text."""
    if not plan.is_as_recorded:
        return []
    known = set()
    with contextlib.suppress(*_NO_STATE_FOLDER):
        for marker in _marker_paths(plan):
            known.update(marker.read_text().split())
    run = plan.run
    return [f for f in plan.changed_sources if _source_hash(f, run.source(f)) not in known]


def consent_lines(plan: ReplayPlan) -> Lines:
    """Show everything that decides what a foreign trace would run, before the user is asked."""
    run = plan.run
    if _are_commands_own(plan):
        yield Text(f"{run.path} holds source that you are not known to have recorded. It runs:")
    else:
        yield Text(f"{run.path} was not recorded by you on this machine. Replaying it runs:")
    launcher = Secrets().hide_command(plan.options.launcher)
    for launch in launches_of(plan):
        yield from _command_lines(launch, launcher or launch.command)
    for file in unknown_sources(plan):
        name = run.short_path(file)
        yield Text(f"With --edited, it also runs the trace's own copy of {name}, with these lines:")
        yield from _lines_only_in_trace(run, file)


def _command_lines(launch: Launch, command: Sequence[str]) -> Lines:
    yield Text(f"  cd {shlex.quote(launch.cwd)}")
    for name, value in launch.environment.items():
        if os.environ.get(name) != value:
            yield Text(f"  export {shlex.quote(f'{name}={value}')}")
    yield Text(f"  {shlex.join(command)}", "bold")


def _lines_only_in_trace(run: Run, file: str) -> Lines:
    today = set(run.current_lines(file))
    for number, line in enumerate(run.source_lines(file), 1):
        if line.strip() and line not in today:
            yield Text(f"  {number:>4} | {line}")


def _ranks_of(run: Run, launch: Launch) -> list[Rank]:
    return [rank for rank in run.ranks.values() if rank.launch and rank.launch.id == launch.id]


def _are_commands_own(plan: ReplayPlan) -> bool:
    try:
        return all(marker.exists() for marker in _marker_paths(plan))
    except _NO_STATE_FOLDER:
        return False


def _marker_paths(plan: ReplayPlan) -> list[Path]:
    return [_marker_path(launch) for launch in launches_of(plan)]


def _marker_path(launch: Launch) -> Path:
    """The name hashes all that decides what runs, so an edited trace is no longer one's own."""
    text = json.dumps([launch.id, launch.command, launch.cwd, launch.environment], sort_keys=True)
    return state_folder() / "recorded" / hashlib.sha256(text.encode()).hexdigest()


def _source_hash(file: str, source: Mapping[str, Any] | None) -> str:
    """Hash the stored text. Whoever changes that can change the stored `sha256` as well."""
    text = (source or {}).get("text", "")
    return hashlib.sha256(json.dumps([file, text]).encode()).hexdigest()
