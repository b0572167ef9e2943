"""Enters the private namespaces of the overlay method and the read-only method."""

import errno
import os
import shutil
import tempfile

from ranktrace._replay.sandbox.launcher import network, read_only, syscalls
from ranktrace._replay.sandbox.launcher.plan import SandboxPlan, is_within
from ranktrace._replay.sandbox.launcher.view import build_view


def enter(plan: SandboxPlan) -> tuple[list[str], list[str]]:
    """Confine this process. Return the caveats, and the folders that an overlay does not cover."""
    if plan.has_private_network:
        addresses = network.own_addresses()
        _unshare(syscalls.CLONE_NEWNS | syscalls.CLONE_NEWNET)
    else:
        addresses = []
        _unshare(syscalls.CLONE_NEWNS)
    # First of all, or our mounts would spread to the rest of the machine.
    syscalls.set_propagation("/", syscalls.MS_REC | syscalls.MS_PRIVATE)

    if plan.method == "overlay":
        caveats, redirected = _enter_overlay(plan)
    else:
        caveats, redirected = read_only.protect_files(plan), []
    if plan.has_private_network:
        network.start_loopback(addresses)
        network.resolve_host_name_to_loopback(os.path.join(plan.scratch, "shared"), plan.aliases)
    return caveats, redirected


def _enter_overlay(plan: SandboxPlan) -> tuple[list[str], list[str]]:
    """Make a copy-on-write view of the file tree this process's root."""
    view = build_view(plan, tempfile.mkdtemp(dir=plan.scratch))
    os.chdir(view.root)
    syscalls.call("pivot_root", ".", ".")
    syscalls.detach(".")  # the old root, which pivot_root stacked on the new one
    os.chdir("/")
    return view.caveats + _write_replaced_files(plan, view.redirected), view.redirected


def _write_replaced_files(plan: SandboxPlan, redirected: list[str]) -> list[str]:
    """Inside the finished view, give the replaced files their content.

    Return a caveat if that fails, or if a path that should be hidden is still there. No
    real file changes: `confine` has left out of the plan every path that is really writable.
    In the `redirected` folders, the shadow tree hides and replaces.
    """
    failed = [p for p in plan.hidden if os.path.lexists(p) and not is_within(p, redirected)]
    for path, content_file in plan.replaced.items():
        if is_within(path, redirected):
            continue
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.copyfile(content_file, path)
        except OSError:
            failed.append(path)
    if not failed:
        return []
    names = ", ".join(map(repr, failed[:5]))
    return [f"These could not be put back as they were: {names}."]


def _unshare(flags: int) -> None:
    """Enter new namespaces, inside a user namespace if this process lacks the privilege."""
    try:
        syscalls.call("unshare", flags)  # with CAP_SYS_ADMIN, no user namespace is needed
    except PermissionError:
        if os.geteuid() == 0:
            _unshare_mapping_everybody(flags | syscalls.CLONE_NEWUSER)
        else:
            _unshare_mapping_self(flags | syscalls.CLONE_NEWUSER)


def _unshare_mapping_self(flags: int) -> None:
    """Enter a user namespace in which only the user's own uid and gid exist."""
    uid, gid = os.geteuid(), os.getegid()
    syscalls.call("unshare", flags)
    _write("/proc/self/setgroups", "deny")
    _write("/proc/self/uid_map", f"{uid} {uid} 1")
    _write("/proc/self/gid_map", f"{gid} {gid} 1")


def _unshare_mapping_everybody(flags: int) -> None:
    """Enter a user namespace in which every uid and gid maps to itself.

    Root keeps its access only to files of mapped owners. Only a process outside the namespace can
    map more than one, so a child does that.
    """
    launcher = os.getpid()
    wait_end, signal_end = os.pipe()
    mapper = os.fork()
    if mapper == 0:
        try:
            os.close(signal_end)
            if os.read(wait_end, 1):
                for name in ("uid_map", "gid_map"):
                    _write(f"/proc/{launcher}/{name}", _identity_map(name))
            os._exit(0)
        finally:
            os._exit(1)
    try:
        syscalls.call("unshare", flags)
        os.write(signal_end, b"!")
    finally:
        os.close(signal_end)
        os.close(wait_end)
        _, status = os.waitpid(mapper, 0)
    if status != 0:
        raise OSError(errno.EPERM, "user ids cannot be mapped")


def _identity_map(name: str) -> str:
    with open(f"/proc/self/{name}") as file:
        return "".join(f"{first} {first} {count}\n" for first, _, count in map(str.split, file))


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)
