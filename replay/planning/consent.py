"""Remembers the commands and source that this user recorded here, as a trace can hold any."""

import contextlib
import hashlib
import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.text import Text

from ranktrace._analyzer.report.text.terminal import Lines
from ranktrace._analyzer.trace.opening import with_other_attempts
from ranktrace._analyzer.trace.run import Run
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.single_rank import launch_alone, lone_rank, starts_alone
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.secrets.redaction import Secrets, reveal
from ranktrace._tracer.format.settings import COLLECTIVES
from ranktrace._tracer.format.vocabulary import Note
from ranktrace._tracer.launch.secret_store import state_folder


def remember_launch(launch: Launch) -> None:
    """Without a place to write, replay will merely ask."""
    with contextlib.suppress(OSError, RuntimeError):
        mark = _mark(launch)
        mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        mark.touch()


def remember_ranks(run: Run, launch: Launch) -> None:
    """What its ranks stored: their source, and their commands, for a replay of one rank alone."""
    for attempt in with_other_attempts(run):
        remember_sources(attempt, launch)
    remember_commands(run, launch)


def remember_sources(run: Run, launch: Launch) -> None:
    """Only for a run that this process has just seen recorded."""
    digests = set()
    for rank in run.ranks.values():
        if rank.launch and rank.launch.id == launch.id:
            for file in rank.file.named_notes(Note.SOURCE):
                digests.add(_digest(run, file, rank.file.note(Note.SOURCE + file)))
    with contextlib.suppress(OSError, RuntimeError), open(_mark(launch), "a") as mark:
        mark.writelines(f"{digest}\n" for digest in sorted(digests))


def remember_commands(run: Run, launch: Launch) -> None:
    for rank in run.ranks.values() if COLLECTIVES in launch.settings.keep else ():
        if (own := launch_alone(rank)) and own.id == launch.id:
            remember_launch(own)


def launches_of(plan: ReplayPlan) -> list[Launch]:
    alone = launch_alone(lone_rank(plan)) if starts_alone(plan) else None
    return [*plan.run.launches, *filter(None, [alone])]


def is_own_recording(plan: ReplayPlan) -> bool:
    """Whether the user recorded all that this plan runs, on this machine."""
    return _is_own_command(plan) and not unknown_sources(plan)


def unknown_sources(plan: ReplayPlan) -> list[str]:
    """The files whose stored text the plan runs, and which are not remembered with that text."""
    if not plan.is_as_recorded:
        return []
    known = set()
    with contextlib.suppress(OSError, RuntimeError):
        for mark in _marks(plan):
            known.update(mark.read_text().split())
    run = plan.run
    return [f for f in plan.changed_sources if _digest(run, f, run.source(f)) not in known]


def secrets_in(run: Run, launch: Launch) -> dict[str, str]:
    """Those that the trace itself holds, as an early version's does, by their placeholders."""
    ranks = [rank for rank in run.ranks.values() if rank.launch and rank.launch.id == launch.id]
    own = next((rank for rank in ranks if launch in (rank.launch, launch_alone(rank))), None)
    return dict(own.file.secrets.values) if own else {}


def consent_lines(plan: ReplayPlan) -> Lines:
    """All that decides what a foreign trace would run."""
    if _is_own_command(plan):
        yield Text(
            f"{plan.run.path} holds source that you are not known to have recorded. It runs:"
        )
    else:
        yield Text(f"{plan.run.path} was not recorded by you on this machine. Replaying it runs:")
    for launch in launches_of(plan):
        launcher = Secrets().hide_command(plan.options.launcher)
        yield from _command_lines(launch, launcher or launch.command)
    for file in unknown_sources(plan):
        name = plan.run.short_path(file)
        yield Text(f"With --edited, it also runs the trace's own copy of {name}, with these lines:")
        yield from _stored_lines(plan.run, file)


def _stored_lines(run: Run, file: str) -> Lines:
    """Those that the file on this machine lacks."""
    today = set(run.current_lines(file))
    for number, line in enumerate(run.source_lines(file), 1):
        if line.strip() and line not in today:
            yield Text(f"  {number:>4} | {line}")


def _is_own_command(plan: ReplayPlan) -> bool:
    try:
        return all(mark.exists() for mark in _marks(plan))
    except (OSError, RuntimeError):
        return False


def _marks(plan: ReplayPlan) -> list[Path]:
    """Goes by the commands as they were written, or a payload could pass for a secret."""
    return [_mark(each.revealed(secrets_in(plan.run, each))) for each in launches_of(plan)]


def _digest(run: Run, file: str, source: dict[str, Any] | None) -> str:
    """Not the stored `sha256`, which whoever changes the text can change as well."""
    written = reveal((source or {}).get("text", ""), secrets_in(run, run.launches[0]))
    return hashlib.sha256(json.dumps([file, written]).encode()).hexdigest()


def _command_lines(launch: Launch, command: Sequence[str]) -> Lines:
    yield Text(f"  cd {shlex.quote(launch.cwd)}")
    for name, value in launch.environment.items():
        if os.environ.get(name) != value:
            yield Text(f"  export {shlex.quote(f'{name}={value}')}")
    yield Text(f"  {shlex.join(command)}", "bold")


def _mark(launch: Launch) -> Path:
    """Named by all that decides what runs, so that an edited trace is no longer one's own."""
    facts = json.dumps([launch.id, launch.command, launch.cwd, launch.environment], sort_keys=True)
    return state_folder() / "recorded" / hashlib.sha256(facts.encode()).hexdigest()
