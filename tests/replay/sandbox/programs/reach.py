"""Tries each way to reach the sockets or the process that a test names, and then its own."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile


def greet(family, kind, address):
    """Yield once for each call that can name a peer, with whether it succeeded."""
    family, address = int(family), address if isinstance(address, str) else tuple(address)
    ways = [lambda link: (link.connect(address), link.send(b"hello"))]
    if kind == socket.SOCK_DGRAM:
        ways.append(lambda link: link.sendto(b"hello", address))
        ways.append(lambda link: link.sendmsg([b"hello"], [], 0, address))
    for way in ways:
        with socket.socket(family, kind) as link:
            try:
                way(link)
            except OSError:
                yield False
            else:
                yield True


def sockets(outside):
    for family, kind, address in json.loads(outside):
        list(greet(family, kind, address))
    for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
        for family, address in [
            (socket.AF_INET, ("127.0.0.1", 0)),
            (
                socket.AF_UNIX,
                f"{tempfile.mkdtemp(dir=os.environ['RANKTRACE_SANDBOX'] + '/shared')}/s",
            ),
            (socket.AF_UNIX, f"\0own-{os.getpid()}-{kind}"),
        ]:
            with socket.socket(family, kind) as own:
                own.bind(address)
                if kind == socket.SOCK_STREAM:
                    own.listen()
                name = address if family == socket.AF_UNIX else own.getsockname()
                assert all(greet(family, kind, name)), name


def signals(outside):
    ways = [
        lambda pid: os.kill(pid, signal.SIGTERM),
        lambda pid: os.killpg(pid, signal.SIGTERM),
        lambda pid: signal.pidfd_send_signal(os.pidfd_open(pid), signal.SIGTERM),
        lambda pid: subprocess.run(["sh", "-c", f"kill {pid}"]),
    ]
    for way in ways:
        with contextlib.suppress(PermissionError):
            way(int(outside))
        child = subprocess.Popen(["sleep", "60"], start_new_session=True)
        way(child.pid)
        assert child.wait() == -signal.SIGTERM


{"sockets": sockets, "signals": signals}[sys.argv[1]](sys.argv[2])
