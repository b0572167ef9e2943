"""Builds the command line and environment that run a command in an overlay or under Landlock.

Each method is tried once without the command, and raises SandboxUnavailable if it does not work.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ranktrace._location import IMPORT_THIS_COPY
from ranktrace._replay.sandbox import environment
from ranktrace._replay.sandbox.foreign_paths import find_foreign_paths
from ranktrace._replay.sandbox.launcher.plan import SandboxPlan

_PROBE_SECONDS = 60

_LAUNCH = f"""{IMPORT_THIS_COPY}
from ranktrace._replay.sandbox.launcher.main import main
main()
"""
_PRELOAD = """\
from ranktrace._replay.sandbox.preload.{module} import install
install(*{arguments!r})
"""


class SandboxUnavailable(Exception):
    """Files cannot be protected here. The message says why, in one line."""


@dataclass(frozen=True)
class ConfinedCommand:
    """What to pass to `subprocess.Popen`, and what to tell the user about it."""

    command: list[str]
    env: dict[str, str]
    method: str
    caveats: tuple[str, ...]
    exposure: str | None = None  # the caveat that says what outside the sandbox is within reach
    blocked_file: str | None = None

    def blocked(self) -> list[str]:
        """Return the signals and connections that the sandbox has blocked so far."""
        if self.blocked_file is None or not os.path.exists(self.blocked_file):
            return []
        return Path(self.blocked_file).read_text(errors="replace").splitlines()


def under_overlay(
    plan: SandboxPlan, command: Sequence[str], env: dict[str, str]
) -> ConfinedCommand:
    """Wrap the command in private namespaces with a copy-on-write view of all files."""
    foreign, foreign_caveats = find_foreign_paths(plan.cwd, command, env)
    launcher = _launcher(replace(plan, foreign=foreign))
    caveats, exposure = _probe(launcher, "no overlay in a private namespace")
    env |= _preload(plan, "renames")
    if not plan.network:
        env |= environment.on_loopback(env)
    caveats = (*caveats, *foreign_caveats)
    return ConfinedCommand(
        [*launcher, *command], env, "overlay", caveats, exposure, plan.blocked_file
    )


def under_landlock(
    plan: SandboxPlan, command: Sequence[str], env: dict[str, str], shadow: Path
) -> ConfinedCommand:
    """Wrap the command in Landlock. Python's writes are redirected to the folder `shadow`."""
    plan = replace(plan, writable=[*plan.writable, str(shadow)])
    launcher = _launcher(replace(plan, method="landlock", proxy_ports=environment.proxy_ports(env)))
    caveats, exposure = _probe(launcher, "no Landlock")
    env |= environment.temporary_files_in(Path(plan.scratch))
    sources = [path for path in plan.replaced if path.endswith(".py")]
    env |= _preload(plan, "redirect", str(shadow), [plan.scratch, *plan.writable], sources)
    return ConfinedCommand(
        [*launcher, *command], env, "landlock", caveats, exposure, plan.blocked_file
    )


def _launcher(plan: SandboxPlan) -> list[str]:
    """Return the command line of the launcher, to which the command is appended."""
    plan_file = os.path.join(plan.scratch, f"{plan.method}.json")
    plan.save(plan_file)
    return [sys.executable, "-I", "-S", "-B", "-c", _LAUNCH, plan_file]


def _probe(launcher: list[str], failure: str) -> tuple[tuple[str, ...], str | None]:
    """Run the launcher without a command, and return the caveats and exposure that it prints."""
    try:
        probe = subprocess.run(
            launcher, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise SandboxUnavailable(f"{failure} (setting it up timed out)") from None
    if probe.returncode != 0:
        lines = probe.stderr.decode(errors="replace").splitlines()
        reason = lines[-1] if lines else f"exit status {probe.returncode}"
        raise SandboxUnavailable(f"{failure} ({reason})")
    report = json.loads(probe.stdout)
    caveats, exposure = report["caveats"], report["exposure"]
    if exposure:
        caveats.append(exposure)
    return tuple(caveats), exposure


def _preload(plan: SandboxPlan, module: str, *arguments: object) -> dict[str, str]:
    """Have every Python process of the command call `preload.<module>.install(*arguments)`."""
    script = Path(plan.scratch, "shared", "ranktrace-preload.py")
    script.write_text(_PRELOAD.format(module=module, arguments=arguments), "utf-8")
    return {"RANKTRACE_PRELOAD": str(script)}
