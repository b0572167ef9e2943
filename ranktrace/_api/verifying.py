"""`ranktrace.verify()`, which returns the same record as `ranktrace.check()`."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from ranktrace._analyzer.check.config_file import load_config
from ranktrace._analyzer.report.text.terminal import plain_text
from ranktrace._api.answers import Verdict, as_list, finding_from_json
from ranktrace._api.replays import require_own_recording
from ranktrace._api.run import PathLike, Run, TraceError, opened, path_of
from ranktrace._replay.attempt.progress import NoProgress
from ranktrace._replay.planning.plan import ReplayOptions, ReplayPlan
from ranktrace._replay.verify.api import VerifyRequest, verify_command, verify_run


def verify(
    run: Run | PathLike | None = None,
    *,
    command: Sequence[PathLike] = (),
    step: int | None = None,
    only: str | Iterable[str] = (),
    ranks: int | None = None,
    steps: int | None = None,
    output: PathLike | None = None,
    config: PathLike | None = None,
    rules: PathLike | Iterable[PathLike] = (),
    full: bool = False,
    network: bool = False,
    unprotected: bool = False,
    yes: bool = False,
) -> Verdict:
    """Return what `trace verify` finds. The arguments are its options.

    Give a run, or a script, or as `command` a list such as `["train.py", "--lr", "0.1"]`.
    """
    words = _command_words(run, command)
    if not words and (ranks, steps, output) != (None, None, None):
        raise TraceError("ranks, steps and output go with a script, and not with a run")
    if ranks is not None and ranks < 1:
        raise TraceError("ranks must be 1 or more")
    rule_files = [Path(file) for file in as_list(rules)]
    settings = load_config(None if config is None else Path(config), rule_files)
    options = ReplayOptions(network, not unprotected, full, accepts_exposure=yes)
    request = VerifyRequest(settings, step, [only] if isinstance(only, str) else [*only], options)

    def approve(plan: ReplayPlan) -> None:
        if not yes:
            require_own_recording(plan)

    if words:
        folder = path_of(output)
        answer = verify_command(
            words, request, NoProgress(), ranks=ranks, steps=steps, output=folder
        )
    else:
        answer = verify_run(opened(run), request, approve, NoProgress())
    found = answer.json
    warnings = list(found["warnings"])
    text = plain_text(answer.lines)
    if answer.doubt:
        warnings.append(answer.doubt)
        text += f"\nNot verified: {answer.doubt}."
    return Verdict(
        ok=not answer.has_alarms and not answer.doubt,
        findings=[finding_from_json(each) for each in found["findings"]],
        applied=found["applied"],
        skipped={each["rule"]: each["reason"] for each in found["skipped"]},
        warnings=warnings,
        _text=text,
        withheld=[finding_from_json(each) for each in found["withheld"]],
        notes=found["notes"],
    )


def _command_words(run: Run | PathLike | None, command: Sequence[PathLike]) -> list[str]:
    """Return the words of the job to start, or none if a recorded run is meant."""
    if isinstance(command, str | os.PathLike):
        raise TraceError("command is a list of words, such as ['torchrun', 'train.py']")
    if command and run is not None:
        raise TraceError("give a run or a command, and not both")
    if command:
        return [str(word) for word in command]
    if run is None or isinstance(run, Run):
        return []
    path = os.path.expanduser(run)
    return [path] if path.endswith(".py") and not os.path.isdir(path) else []
