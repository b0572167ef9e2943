"""The sandbox's entry point: wraps a command by the best method that the machine has."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ranktrace._replay.sandbox import compiler_caches, environment, remote_ranks, services, srun
from ranktrace._replay.sandbox.launcher.plan import Method, SandboxPlan, is_below
from ranktrace._replay.sandbox.preload.shadow import ShadowTree
from ranktrace._replay.sandbox.scratch import scratch_folder
from ranktrace._replay.sandbox.wrapping import ConfinedCommand, SandboxUnavailable, wrap

_ALWAYS_REAL = ("/proc", "/sys")
_METHODS: tuple[Method, ...] = ("overlay", "read-only", "landlock")
# A client of CUDA's MPS shares memory with its server in /dev/shm, which an overlay makes private.
_METHODS_UNDER_MPS: tuple[Method, ...] = ("read-only", "landlock", "overlay")


@contextmanager
def confine(
    command: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    writable: Sequence[Path],
    network: bool = False,
    hidden: Sequence[str] = (),
    originals: Mapping[str, str] | None = None,
    replaced: Mapping[str, bytes] | None = None,
    aliases: Sequence[str] = (),
    shared: Path | None = None,
    caches: Path | None = None,
) -> Iterator[ConfinedCommand]:
    """Wrap `command` so that only its writes inside the `writable` folders are real.

    The command does not see the `hidden` paths, and reads the given content in `replaced` files.
    `originals` maps empty files in a writable folder to real ones, which an overlay shows there,
    read-only and even if hidden. Under the other methods, `posix.open` reaches the real files.
    In a private network, the host names in `aliases` mean this machine. `shared` is an empty
    folder through which processes that start outside the sandbox confine themselves. What
    compilers add to their caches goes to `caches`, where the next command can find it.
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
        cache_folder = (caches or scratch / "shared" / "caches").resolve()
        cache_folder.mkdir(exist_ok=True)
        real = [os.path.realpath(folder) for folder in (*writable, cache_folder)]
        plan = SandboxPlan(
            "overlay", os.path.realpath(cwd), str(scratch), real, network, list(aliases)
        )
        plan = services.added_to(plan, env)
        for alias, path in (originals or {}).items():
            plan.originals[os.path.realpath(alias)] = os.path.realpath(path)
        replaced = dict(replaced or {})
        if shared:
            shared = shared.resolve()
            replaced[str(shared / remote_ranks.MARKER_FILE)] = remote_ranks.MARKER_INSIDE
        common = shared or scratch / "shared"  # for what every rank's sandbox must reach
        plan = _add_hidden_and_replaced(plan, hidden, replaced, common)
        if shared:
            env = {**env, **stack.enter_context(remote_ranks.guarding(shared, plan))}
            if network:
                command, env = srun.intercept(command, env, shared)
        shadow = common / remote_ranks.SHADOW
        _prepare_shadow_tree(shadow, plan)

        inside = {**env, **environment.for_any_method(scratch, network)}
        inside |= compiler_caches.mirror(env, plan.cwd, cache_folder)
        methods = _METHODS_UNDER_MPS if services.mps_folder(env) else _METHODS
        confined = wrap(methods, plan, command, inside, shadow)
        if shared:
            remote_ranks.note_local_changes(shared, cache_folder, env, confined.env)
        yield confined


def _add_hidden_and_replaced(
    plan: SandboxPlan, hidden: Sequence[str], replaced: Mapping[str, bytes], contents: Path
) -> SandboxPlan:
    """Return the plan with the paths to hide and to replace, where doing that is harmless.

    The new content of the replaced files is stored in the folder `contents`.
    """
    hidden_paths = []
    for path in hidden:
        # If the path is a link, the link is hidden and its target is not.
        folder, name = os.path.split(os.path.abspath(path))
        resolved = os.path.join(os.path.realpath(folder), name)
        if _is_sandboxed(resolved, plan):
            hidden_paths.append(resolved)

    content_files = {}
    for number, (path, content) in enumerate(replaced.items()):
        # Writing to a device or a pipe would be real under any method.
        is_special = os.path.exists(path) and not os.path.isfile(path)
        resolved = os.path.realpath(path)
        if not is_special and _is_sandboxed(resolved, plan):
            content_files[resolved] = f"{contents}/replaced{number}"
            Path(content_files[resolved]).write_bytes(content)
    return replace(plan, hidden=hidden_paths, replaced=content_files)


def _is_sandboxed(path: str, plan: SandboxPlan) -> bool:
    """Return whether changing `path` inside the sandbox leaves the real files alone."""
    for folder in (*plan.writable, plan.scratch, *_ALWAYS_REAL):
        if path == folder or is_below(path, folder) or is_below(folder, path):
            return False
    return True


def _prepare_shadow_tree(folder: Path, plan: SandboxPlan) -> None:
    """Hide and replace the plan's paths in the copy-on-write tree of Python's writes."""
    shadow = ShadowTree(str(folder), [])
    for path in plan.hidden:
        with suppress(OSError):
            shadow.hide(shadow.find(path, follow=False))
    for path, content in plan.replaced.items():
        with suppress(OSError):
            shutil.copyfile(content, shadow.for_writing(shadow.find(path), keep_content=False))
