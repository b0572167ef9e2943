"""What a trace was made to lack: its secrets, and what `trace pack` left out."""

import os
from collections.abc import Iterator
from dataclasses import replace

from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.words import some_of
from ranktrace._replay.planning import consent
from ranktrace._replay.planning.leftovers import recorded_sources
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.sources import config_to_run, describe_changes, is_config
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.secrets.credentials import PLACEHOLDER_PREFIX
from ranktrace._tracer.format.secrets.redaction import (
    matches_redacted,
    placeholder_for,
    placeholders_in,
    reveal,
)
from ranktrace._tracer.launch import secret_store


def secrets_for(plan: ReplayPlan, launch: Launch) -> dict[str, str]:
    """By placeholder. Someone else's command gets only those that the user sets for it."""
    given = {
        name: value for name, value in os.environ.items() if name.startswith(PLACEHOLDER_PREFIX)
    }
    if not consent.is_own_recording(plan):
        return given
    hidden = placeholders_in([*launch.command, *launch.environment.values()])
    current = {at: v for name, v in os.environ.items() if (at := placeholder_for(name)) in hidden}
    return (
        current | secret_store.load(launch.entropy) | consent.secrets_in(plan.run, launch) | given
    )


def with_secrets(plan: ReplayPlan, launch: Launch) -> Launch:
    """To be started, and never to be written."""
    return launch.revealed(secrets_for(plan, launch))


def sources_to_run(plan: ReplayPlan) -> dict[str, bytes]:
    """The recorded text of each file that has changed since, with its secrets put back."""
    files = plan.changed_sources if plan.is_as_recorded else []
    sources = recorded_sources(plan.run, [file for file in files if not is_config(plan.run, file)])
    for file, data in sources.items():
        text = reveal(data.decode(errors="surrogateescape"), secrets_for(plan, plan.launch))
        today = plan.run.current_lines(file)
        lines = (_with_its_secrets(line, today) for line in text.split("\n"))
        sources[file] = "\n".join(lines).encode(errors="surrogateescape")
    for file in files:
        if is_config(plan.run, file):
            sources[file] = config_to_run(plan.run, file, secrets_for(plan, plan.launch))
    return sources


def _with_its_secrets(line: str, today: list[str]) -> str:
    """One that stood in the source is kept nowhere, but its line is mostly still in the file."""
    alike = (
        {each for each in today if matches_redacted([line], [each])}
        if PLACEHOLDER_PREFIX in line
        else set()
    )
    return alike.pop() if len(alike) == 1 else line


def notes_on_missing_parts(plan: ReplayPlan) -> Iterator[str]:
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
    for file, data in sources_to_run(plan).items():
        lacking = placeholders_in([data.decode(errors="replace")])
        if lacking and not is_config(plan.run, file):  # there they can only be in comments
            yield (
                f"The recorded text of {plan.run.short_path(file)} ran with {some_of(lacking, 5)} "
                "for a secret. If it needs that, set the environment variable of that name."
            )
    for file in plan.changed_sources:
        if changes := describe_changes(plan.run, file):
            yield f"In {plan.run.short_path(file)}, {changes}."
    if "tensors" in plan.run.left_out:
        yield "The run was packed without --tensors, so there is no snapshot to start from."
    if "seeds" in plan.run.left_out:
        yield "The pack lacks the seeds of unseeded draws, so those come out differently."


def require_source(plan: ReplayPlan, *, is_edited: bool) -> None:
    run = plan.run
    if "source" not in run.left_out:
        return
    if absent := [file for file in plan.changed_sources if not os.path.exists(file)]:
        raise TraceError(f"{_lacks_source(run)}, and this machine lacks {some_of(absent, 3)}")
    if is_edited and plan.changed_sources and plan.step:
        raise TraceError(f"{_lacks_source(run)}, which --edited needs to reach step {plan.step}")


def _lacks_source(run: Run) -> str:
    return f"{run.path} was packed without its source"
