"""Make a private network in which ranks find each other by any name of this machine."""

import fcntl
import os
import socket
import struct
import tempfile
from contextlib import suppress

from ranktrace._replay.sandbox.launcher import syscalls

# The ioctl requests of netdevice(7).
_SIOCSIFFLAGS, _SIOCGIFADDR, _SIOCSIFADDR, _SIOCSIFNETMASK = 0x8914, 0x8915, 0x8916, 0x891C
_IFF_UP = 1
_HOSTS = "/etc/hosts"


def own_addresses() -> list[bytes]:
    """Return the main IPv4 address of each interface. Call it before leaving the real network."""
    addresses = []
    for _, interface in socket.if_nameindex():
        if interface != "lo":
            with suppress(OSError):  # it has none
                addresses.append(_configure(interface, _SIOCGIFADDR, b"")[4:8])
    return addresses


def start_loopback(addresses: list[bytes]) -> None:
    """Bring up loopback and give it `addresses`, since a job may use one as its MASTER_ADDR."""
    _configure("lo", _SIOCSIFFLAGS, struct.pack("H", _IFF_UP))
    for number, address in enumerate(dict.fromkeys(addresses)):
        for request, value in ((_SIOCSIFADDR, address), (_SIOCSIFNETMASK, b"\xff" * 4)):
            _configure(f"lo:{number}", request, struct.pack("HH4s", socket.AF_INET, 0, value))


def resolve_host_name_to_loopback(folder: str, aliases: list[str]) -> None:
    """Add the host's names to a private /etc/hosts.

    Gloo and torchrun look the host name up, and DNS is out of reach in a private network.
    """
    if not os.path.exists(_HOSTS):
        return
    full_names = [name for name in (socket.gethostname(), *aliases) if name.split() == [name]]
    names = []
    for name in full_names:
        short_name = name.partition(".")[0]
        names += [name, short_name]
    names = list(dict.fromkeys(names))
    with open(_HOSTS, "rb") as original, tempfile.NamedTemporaryFile(dir=folder) as hosts:
        hosts.write(f"127.0.0.1 localhost {' '.join(names)}\n".encode())
        hosts.write(original.read())
        hosts.flush()
        os.chmod(hosts.name, 0o644)
        syscalls.bind(hosts.name, _HOSTS)


def _configure(interface: str, request: int, value: bytes) -> bytes:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        return fcntl.ioctl(handle, request, struct.pack("16s24s", interface.encode(), value))[16:]
