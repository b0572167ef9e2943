"""Remembers which commands this user recorded here, since a trace from elsewhere can name any."""

import contextlib
import hashlib
import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from analyzer.report.text.terminal import Lines
from analyzer.run import Run
from tracer.format.launch import Launch
from tracer.format.redaction import Secrets
from tracer.format.settings import COLLECTIVES
from tracer.launch.vault import state_folder

from .alone import launch_alone, lone_rank, starts_alone
from .plan import Plan


def remember(launch: Launch) -> None:
    """Without a place to write, replay will merely ask."""
    with contextlib.suppress(OSError, RuntimeError):
        mark = _mark(launch)
        mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        mark.touch()


def remember_ranks(run: Run, launch: Launch) -> None:
    """The commands that it gave its ranks, which a replay of one rank alone runs."""
    for rank in run.ranks.values() if COLLECTIVES in launch.settings.keep else ():
        if (own := launch_alone(rank)) and own.id == launch.id:
            remember(own)


def launches_of(plan: Plan) -> list[Launch]:
    alone = launch_alone(lone_rank(plan)) if starts_alone(plan) else None
    return [*plan.run.launches, *filter(None, [alone])]


def is_own(plan: Plan) -> bool:
    """Goes by the commands as they were written, or a payload could pass for a secret."""
    written = (each.revealed(secrets_in(plan.run, each)) for each in launches_of(plan))
    try:
        return all(_mark(launch).exists() for launch in written)
    except (OSError, RuntimeError):
        return False


def secrets_in(run: Run, launch: Launch) -> dict[str, str]:
    """Those that the trace itself holds, as an early version's does, by their placeholders."""
    ranks = [rank for rank in run.ranks.values() if rank.launch and rank.launch.id == launch.id]
    own = next((rank for rank in ranks if launch in (rank.launch, launch_alone(rank))), None)
    return dict(own.file.secrets.values) if own else {}


def launch_lines(plan: Plan) -> Lines:
    """All that decides what a foreign trace would run."""
    yield Text(f"{plan.run.path} was not recorded by you on this machine. Replaying it runs:")
    for launch in launches_of(plan):
        launcher = Secrets().hide_command(plan.options.launcher)
        yield from _command_lines(launch, launcher or launch.command)
    if changed := [plan.run.short_path(file) for file in plan.changed_sources]:
        yield Text(f"With --edited, it also runs the trace's own copy of {', '.join(changed)}.")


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
