"""Builds the command line and environment that run a command by one of the methods.

Each method is tried once without the command, to learn whether it works on this machine.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ranktrace._location import IMPORT_THIS_COPY
from ranktrace._replay.sandbox import environment
from ranktrace._replay.sandbox.foreign_paths import find_foreign_paths, named_paths
from ranktrace._replay.sandbox.launcher.mounts import mount_table
from ranktrace._replay.sandbox.launcher.plan import Method, SandboxPlan, is_within

METHOD_VARIABLE = "PYTHON_RANKTRACE_SANDBOX"  # set by the user: the only method to try
# These cannot be an overlay's lower layer. Trying does not show it: with GPFS the mount succeeds,
# and reads then fail with "stale file handle".
NOT_OVERLAID_FILE_SYSTEMS = ["lustre", "gpfs", "panfs", "ecryptfs"]

_FAILURES: dict[Method, str] = {
    "overlay": "no overlay in a private namespace",
    "read-only": "no read-only mounts",
    "landlock": "no Landlock",
}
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


class _ProbeReport(NamedTuple):
    """What the launcher prints when it runs without a command."""

    caveats: list[str]
    exposure: str | None
    redirected: list[str]  # the folders that an overlay does not cover


def wrap(
    methods: Sequence[Method],
    plan: SandboxPlan,
    command: Sequence[str],
    env: Mapping[str, str],
    shadow: Path,
) -> ConfinedCommand:
    """Wrap the command by the first method that works, or by the one that the user has chosen.

    Where no overlay takes Python's writes, they are redirected to the folder `shadow`.
    """
    plan = replace(plan, writable=[*plan.writable, str(shadow)])
    reasons = []
    for method in _chosen_of(methods, env):
        try:
            return _wrap_by(replace(plan, method=method), command, dict(env), shadow)
        except SandboxUnavailable as reason:
            reasons.append(str(reason))
    raise SandboxUnavailable("; ".join(reasons))


def _chosen_of(methods: Sequence[Method], env: Mapping[str, str]) -> Sequence[Method]:
    choice = env.get(METHOD_VARIABLE)
    if choice and choice not in _FAILURES:
        known = ", ".join(_FAILURES)
        raise SandboxUnavailable(f"{METHOD_VARIABLE} is '{choice}', and must be one of {known}")
    # A rank on another node may not be offered that method, and takes what works there.
    return [method for method in methods if method == choice] or methods


def _wrap_by(
    plan: SandboxPlan, command: Sequence[str], env: dict[str, str], shadow: Path
) -> ConfinedCommand:
    caveats: list[str] = []
    if plan.method == "overlay":
        foreign, caveats = find_foreign_paths(plan.cwd, command, env)
        plan = replace(plan, foreign=foreign, not_overlaid=_mounts_without_overlay_support())
    elif plan.method == "read-only":
        named_paths(plan.cwd, [*command, *env.values()])  # for its automounts
    else:
        plan = replace(plan, proxy_ports=environment.proxy_ports(env))
    launcher = _launcher(plan)
    report = _probe(launcher, _FAILURES[plan.method])
    caveats = [*report.caveats, *caveats]
    if report.exposure:
        caveats.append(report.exposure)

    # Peers see the shadow tree, but not this overlay.
    is_overlay_enough = plan.method == "overlay" and not plan.has_peers_outside
    redirected = report.redirected if is_overlay_enough else ["/"]
    env["RANKTRACE_PRELOAD"] = _write_preload(plan, shadow, redirected)
    if is_within(os.path.realpath(env.get("TMPDIR", "/tmp")), redirected):
        env["TMPDIR"] = f"{plan.scratch}/shared"  # for native writers, which are not redirected
    if plan.has_private_network:
        env |= environment.on_loopback(env)
    if not plan.network:
        env |= environment.without_fabric(env)
    return ConfinedCommand(
        [*launcher, *command], env, plan.method, tuple(caveats), report.exposure, plan.blocked_file
    )


def _mounts_without_overlay_support() -> list[str]:
    mounts = mount_table().items()
    return [path for path, mount in mounts if mount.file_system in NOT_OVERLAID_FILE_SYSTEMS]


def _launcher(plan: SandboxPlan) -> list[str]:
    """Return the command line of the launcher, to which the command is appended."""
    plan_file = os.path.join(plan.scratch, f"{plan.method}.json")
    plan.save(plan_file)
    return [sys.executable, "-I", "-S", "-B", "-c", _LAUNCH, plan_file]


def _probe(launcher: list[str], failure: str) -> _ProbeReport:
    """Run the launcher without a command. `failure` begins the message if that fails."""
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
    return _ProbeReport(**json.loads(probe.stdout))


def _write_preload(plan: SandboxPlan, shadow: Path, redirected: list[str]) -> str:
    """Write the script that every Python process of the command runs first. Return its path."""
    text = ""
    if redirected:
        sources = [p for p in plan.replaced if p.endswith(".py") and is_within(p, redirected)]
        arguments = (str(shadow), [plan.scratch, *plan.writable], redirected, sources)
        text += _PRELOAD.format(module="redirect", arguments=arguments)
    text += _PRELOAD.format(module="renames", arguments=())
    script = Path(plan.scratch, "shared", "ranktrace-preload.py")
    script.write_text(text, "utf-8")
    return str(script)
