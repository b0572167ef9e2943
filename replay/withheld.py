"""What a trace was made to lack: its secrets, and what `trace pack` left out."""

import os
from collections.abc import Iterator
from dataclasses import replace

from analyzer.run import Run
from analyzer.words import some_of
from tracer.format.credentials import PREFIX
from tracer.format.errors import TraceError
from tracer.format.launch import Launch
from tracer.format.redaction import placeholder_for, placeholders_in, reveal
from tracer.launch import vault

from . import consent
from .plan import Plan


def secrets_for(plan: Plan, launch: Launch) -> dict[str, str]:
    """By placeholder. Someone else's command gets only those that the user sets for it."""
    given = {name: value for name, value in os.environ.items() if name.startswith(PREFIX)}
    if not consent.is_own(plan):
        return given
    hidden = placeholders_in([*launch.command, *launch.environment.values()])
    current = {at: v for name, v in os.environ.items() if (at := placeholder_for(name)) in hidden}
    return current | vault.kept(launch.entropy) | consent.secrets_in(plan.run, launch) | given


def with_secrets(plan: Plan, launch: Launch) -> Launch:
    """To be started, and never to be written."""
    return launch.revealed(secrets_for(plan, launch))


def recorded_text(plan: Plan, data: bytes) -> bytes:
    """Of a source file."""
    text = data.decode(errors="surrogateescape")
    return reveal(text, secrets_for(plan, plan.launch)).encode(errors="surrogateescape")


def notes_on(plan: Plan) -> Iterator[str]:
    launches = plan.run.launches
    if plan.options.launcher:
        launches = [replace(plan.launch, command=list(plan.options.launcher))]
    started = (with_secrets(plan, launch) for launch in launches)
    words = (word for each in started for word in (*each.command, *each.environment.values()))
    if lacking := placeholders_in(words):
        yield (
            f"The trace holds no secrets, so the command got {some_of(lacking, 5)} in their place. "
            "If it needs one, set the environment variable of that name."
        )
    if "tensors" in plan.run.left_out:
        yield "The run was packed without --tensors, so there is no snapshot to start from."


def require_source(plan: Plan, *, is_edited: bool) -> None:
    run = plan.run
    if "source" not in run.left_out:
        return
    if absent := [file for file in plan.changed_sources if not os.path.exists(file)]:
        raise TraceError(f"{_lacks_source(run)}, and this machine lacks {some_of(absent, 3)}")
    if is_edited and plan.changed_sources and plan.step:
        raise TraceError(f"{_lacks_source(run)}, which --edited needs to reach step {plan.step}")


def _lacks_source(run: Run) -> str:
    return f"{run.path} was packed without its source"
