"""Makes up for what a trace lacks on purpose: its secrets, and what `trace pack` left out.

A trace holds a placeholder such as REDACTED_HF_TOKEN for each secret. The real values are put back
just before the command runs, and the result's notes name whatever is still missing.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ranktrace._analyzer.words import some_of
from ranktrace._replay.planning import consent
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.sources import (
    describe_config_changes,
    is_config_file,
    recorded_config_bytes,
    recorded_source_bytes,
)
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
    """Return the secrets that a launch may be given, by placeholder.

    Someone else's command gets only those that the user has set under the placeholder's own name.
    """
    environment = os.environ.items()
    given = {name: value for name, value in environment if name.startswith(PLACEHOLDER_PREFIX)}
    if not consent.is_own_recording(plan):
        return given
    needed = placeholders_in([*launch.command, *launch.environment.values()])
    current = {placeholder_for(name): value for name, value in environment}
    current = {placeholder: v for placeholder, v in current.items() if placeholder in needed}
    return current | secret_store.load(launch.entropy) | given


def launch_with_secrets(plan: ReplayPlan, launch: Launch) -> Launch:
    """Return the launch with its secrets put back. It is to be started, and never written."""
    return launch.revealed(secrets_for(plan, launch))


def missing_secrets(plan: ReplayPlan, launches: Sequence[Launch]) -> list[str]:
    """Return the placeholders that stay in these launches' commands and variables."""
    words = []
    for launch in launches:
        revealed = launch_with_secrets(plan, launch)
        words += [*revealed.command, *revealed.environment.values()]
    return placeholders_in(words)


def sources_to_run(plan: ReplayPlan) -> dict[str, bytes]:
    """Return the recorded content, with its secrets, of each changed file that the plan needs."""
    if not plan.is_as_recorded:
        return {}
    run = plan.run
    secrets = secrets_for(plan, plan.launch)
    contents = {}
    for file in plan.changed_sources:
        if is_config_file(run, file):
            contents[file] = recorded_config_bytes(run, file, secrets)
        elif (recorded := recorded_source_bytes(run, file)) is not None:
            text = reveal(recorded.decode(errors="surrogateescape"), secrets)
            today = run.current_lines(file)
            lines = [_line_with_secrets(line, today) for line in text.split("\n")]
            contents[file] = "\n".join(lines).encode(errors="surrogateescape")
    return contents


def notes_on_missing_parts(plan: ReplayPlan) -> Iterator[str]:
    """Yield a sentence for each way in which the replay's inputs are not the recording's."""
    run = plan.run
    launches = run.launches
    if plan.options.launcher:
        launches = [replace(plan.launch, command=list(plan.options.launcher))]
    if lacking := missing_secrets(plan, launches):
        yield (
            f"The trace holds no secrets, so the command got {some_of(lacking, 5)} in their place. "
            "If it needs one, set the environment variable of that name."
        )
    for file, content in sources_to_run(plan).items():
        lacking = placeholders_in([content.decode(errors="replace")])
        # In a configuration file, a placeholder can only have stayed in a comment.
        if lacking and not is_config_file(run, file):
            yield (
                f"The recorded text of {run.short_path(file)} ran with {some_of(lacking, 5)} "
                "for a secret. If it needs that, set the environment variable of that name."
            )
    for file in plan.changed_sources:
        if changes := describe_config_changes(run, file):
            yield f"In {run.short_path(file)}, {changes}."
    if "tensors" in run.left_out:
        yield "The run was packed without --tensors, so there is no snapshot to start from."
    if "seeds" in run.left_out:
        yield "The pack lacks the seeds of unseeded draws, so those come out differently."


def require_source(plan: ReplayPlan, *, is_edited: bool) -> None:
    """Raise TraceError if the run was packed without source files that this replay needs."""
    if "source" not in plan.run.left_out:
        return
    problem = f"{plan.run.path} was packed without its source"
    if absent := [file for file in plan.changed_sources if not os.path.exists(file)]:
        raise TraceError(f"{problem}, and this machine lacks {some_of(absent, 3)}")
    if is_edited and plan.changed_sources and plan.step:
        raise TraceError(f"{problem}, which --edited needs to reach step {plan.step}")


def _line_with_secrets(line: str, today: list[str]) -> str:
    """Return the one line of today's file that a redacted line can stand for, or else the line.

    A secret that stood in the source is stored nowhere, but its line is mostly still in the file.
    """
    if PLACEHOLDER_PREFIX not in line:
        return line
    candidates = {each for each in today if matches_redacted([line], [each])}
    return candidates.pop() if len(candidates) == 1 else line
