"""Choose the best method that works on this machine, and wrap the command in it."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ranktrace._replay.sandbox import environment, remote_ranks
from ranktrace._replay.sandbox.launcher.plan import SandboxPlan, is_below
from ranktrace._replay.sandbox.preload.shadow import Shadow
from ranktrace._replay.sandbox.scratch import scratch_folder
from ranktrace._replay.sandbox.wrapping import (
    ConfinedCommand,
    SandboxUnavailable,
    under_landlock,
    under_overlay,
)

_ALWAYS_REAL = ("/proc", "/sys")


@contextmanager
def confine(
    command: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    writable: Sequence[Path],
    network: bool = False,
    hidden: Sequence[str] = (),
    replaced: Mapping[str, bytes] | None = None,
    aliases: Sequence[str] = (),
    shared: Path | None = None,
) -> Iterator[ConfinedCommand]:
    """Wrap `command` so that only its writes inside the `writable` folders are real.

    The command does not see the `hidden` paths, and reads the given content in `replaced` files.
    In a private network, the host names in `aliases` mean this machine. `shared` is an empty
    folder through which Pythons that start outside the sandbox confine themselves.
    Leaving the context kills what is left of the command and discards its other writes.
    Each Python must run the file named by RANKTRACE_PRELOAD at start-up, as the recorder does.
    """
    if not command:
        raise ValueError("the command is empty")
    for folder in (cwd, *writable):
        if not os.path.isdir(folder):
            raise ValueError(f"{folder} is not a folder")
    if sys.platform != "linux":
        raise SandboxUnavailable(f"protecting files needs Linux, and this is {sys.platform}")

    with scratch_folder() as scratch, ExitStack() as stack:
        real = [os.path.realpath(folder) for folder in writable]
        plan = SandboxPlan(
            "overlay", os.path.realpath(cwd), str(scratch), real, network, list(aliases)
        )
        shared = shared and shared.resolve()
        witness = {str(shared / remote_ranks.WITNESS): remote_ranks.INSIDE} if shared else {}
        plan = _with_past(plan, hidden, {**(replaced or {}), **witness})
        shadow = (shared or scratch) / remote_ranks.SHADOW
        env = {**env, **environment.for_any_method(scratch, network)}
        if shared:
            env |= stack.enter_context(remote_ranks.guarding(shared, plan))
            _prepare(shadow, plan)
        try:
            confined = under_overlay(plan, command, dict(env))
        except SandboxUnavailable as first:
            if not shared:
                _prepare(shadow, plan)
            try:
                confined = under_landlock(plan, command, dict(env), shadow)
            except SandboxUnavailable as second:
                raise SandboxUnavailable(f"{first}; {second}") from None
        yield confined


def _with_past(
    plan: SandboxPlan, hidden: Sequence[str], replaced: Mapping[str, bytes]
) -> SandboxPlan:
    def is_private(path: str) -> bool:
        """Whether changing it inside the sandbox leaves the real files alone."""
        real = (*plan.writable, plan.scratch, *_ALWAYS_REAL)
        return not any(path == f or is_below(path, f) or is_below(f, path) for f in real)

    parts = (os.path.split(os.path.abspath(path)) for path in hidden)
    entries = [os.path.join(os.path.realpath(folder), name) for folder, name in parts]
    contents = {}
    for number, (path, content) in enumerate(replaced.items()):
        # Writing to a device or a pipe would be real under either method.
        is_plain = os.path.isfile(path) or not os.path.exists(path)
        if is_plain and is_private(path := os.path.realpath(path)):
            contents[path] = f"{plan.scratch}/shared/replaced{number}"
            Path(contents[path]).write_bytes(content)
    return replace(plan, hidden=list(filter(is_private, entries)), replaced=contents)


def _prepare(folder: Path, plan: SandboxPlan) -> None:
    """Under Landlock, what `launcher.past` does in an overlay."""
    shadow = Shadow(str(folder), [])
    for path in plan.hidden:
        with suppress(OSError):
            shadow.hide(shadow.find(path, follow=False))
    for path, content in plan.replaced.items():
        with suppress(OSError):
            shutil.copyfile(content, shadow.for_writing(shadow.find(path), keep_content=False))
