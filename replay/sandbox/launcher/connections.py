"""Decides whether a sandboxed process may connect or send a datagram to an address.

It may reach only the replay's own sockets, name servers, and the plan's services. Ranks meet on
ports that they choose as they start, so a fixed list of ports could not express that.
"""

import errno
import functools
import ipaddress
import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ranktrace._replay.sandbox.launcher import processes
from ranktrace._replay.sandbox.launcher.plan import is_within
from ranktrace._replay.sandbox.launcher.seccomp import InterceptedCall

_MESSAGE = struct.Struct("PI")  # the start of struct msghdr: the address and its length
_MMSGHDR_BYTES = 64  # the size of struct mmsghdr
_MOST_MESSAGES = 1024  # the kernel's limit for one sendmmsg
_MOST_ADDRESS_BYTES = 128  # the size of struct sockaddr_storage
_TCP_LISTEN = "0A"  # a state in /proc/net/tcp
_UNIX_LISTENING = 0x10000  # a flag in /proc/net/unix
_DNS_PORT = 53


class ConnectionPolicy:
    """Decides on intercepted socket calls. `report` gets a description of each blocked one."""

    def __init__(self, report: Callable[[str], None], services: list[str]) -> None:
        self._services = services
        self._report = report
        self._is_ours = functools.cache(processes.is_held_inside)

    def decide(self, call: InterceptedCall) -> int | None:
        """Return None to let the call go ahead, or the errno with which it fails."""
        for address in _addresses(call):
            (family,) = struct.unpack_from("H", address)
            if family in (socket.AF_UNSPEC, socket.AF_NETLINK):  # a disconnection, or the kernel
                error = None
            elif family == socket.AF_UNIX:
                error = self._decide_unix(call.pid, address[2:])
            elif family in (socket.AF_INET, socket.AF_INET6):
                error = self._decide_ip(call, family, address)
            else:
                error = errno.ENETUNREACH
            if error is not None:
                return error
        return None

    def _decide_ip(self, call: InterceptedCall, family: int, address: bytes) -> int | None:
        (port,) = struct.unpack_from("!H", address, 2)
        packed = address[4:8] if family == socket.AF_INET else address[8:24]
        host = ipaddress.ip_address(packed)
        host = getattr(host, "ipv4_mapped", None) or host
        if port == _DNS_PORT and str(host) in _name_servers():
            return None  # ranks look up this machine's own name
        descriptor = f"/proc/{call.pid}/fd/{call.integer(0)}"
        protocol = os.getxattr(descriptor, "system.sockprotoname")[:3].decode().lower()
        if protocol not in ("tcp", "udp") or not _is_this_machine(host):
            # Connecting a UDP socket sends nothing: programs do it to learn their own address.
            if protocol == "tcp" or call.name != "connect":
                self._report(f"a connection to {host} port {port}")
            return errno.ENETUNREACH
        if protocol == "udp" and port == 0:  # getaddrinfo does this to sort its results
            return None
        receivers = _bound_to_port(call.pid, protocol, port)
        if not receivers:
            # Nothing listens yet while a rank waits for the store. A datagram is simply lost.
            return None if protocol == "udp" else errno.ECONNREFUSED
        if all(map(self._is_ours, receivers)):
            return None
        self._report(f"a connection to {host} port {port}")
        return errno.ECONNREFUSED

    def _decide_unix(self, pid: int, name: bytes) -> int | None:
        if name.startswith(b"\0"):
            path = os.fsdecode(name.replace(b"\0", b"@"))  # abstract, as /proc writes it
        else:
            path = _resolved(pid, os.fsdecode(name.partition(b"\0")[0]))
            if is_within(path, self._services):
                return None
        receivers = _bound_to_path(pid, path)
        if receivers and all(map(self._is_ours, receivers)):
            return None
        if receivers or os.path.exists(path):
            self._report(f"a connection to {path}")
        elif not path.startswith("@"):
            return errno.ENOENT
        return errno.ECONNREFUSED


def _addresses(call: InterceptedCall) -> list[bytes]:
    """Return the socket addresses that a call names. A message on a connected socket has none."""
    arguments = call.arguments
    if call.name == "connect":
        places = [(arguments[1], call.integer(2))]
    elif call.name == "sendto":
        places = [(arguments[4], call.integer(5))]
    else:
        count = 1 if call.name == "sendmsg" else min(call.integer(2), _MOST_MESSAGES)
        headers = [arguments[1] + index * _MMSGHDR_BYTES for index in range(count)]
        places = [_MESSAGE.unpack(call.memory(at, _MESSAGE.size)) for at in headers]
    addresses = []
    for pointer, size in places:
        if pointer and size:
            addresses.append(call.memory(pointer, min(size, _MOST_ADDRESS_BYTES)))
    return addresses


def _is_this_machine(host: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    if host.is_loopback or host.is_unspecified:
        return True
    if host.version == 6:
        interfaces = Path("/proc/net/if_inet6").read_text().splitlines()
        return any(line.startswith(host.packed.hex()) for line in interfaces)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        # Connecting a UDP socket sends nothing. It picks the address that packets would come from.
        return probe.connect_ex((str(host), 1)) == 0 and probe.getsockname()[0] == str(host)


def _bound_to_port(pid: int, protocol: str, port: int) -> list[int]:
    """Return the inodes of the sockets that receive on a port, at any address."""
    inodes = []
    for table in (protocol, f"{protocol}6"):
        with suppress(FileNotFoundError), open(f"/proc/{pid}/net/{table}") as lines:
            next(lines)
            for fields in map(str.split, lines):
                if protocol == "tcp" and fields[3] != _TCP_LISTEN:
                    break  # listening sockets come first, and the others may be very many
                if fields[1].endswith(f":{port:04X}"):
                    inodes.append(int(fields[9]))
    return inodes


def _bound_to_path(pid: int, path: str) -> list[int]:
    """Return the inodes of the Unix sockets that receive at a path or abstract name."""
    inodes = []
    for line in Path(f"/proc/{pid}/net/unix").read_bytes().split(b"\n")[1:]:
        fields = os.fsdecode(line).split(maxsplit=7)
        if len(fields) < 8 or os.path.basename(fields[7]) != os.path.basename(path):
            continue
        _, _, _, flags, kind, _, inode, name = fields
        receives = int(flags, 16) & _UNIX_LISTENING or int(kind, 16) == socket.SOCK_DGRAM
        if receives and (name == path or _resolved(pid, name) == path):
            inodes.append(int(inode))
    return inodes


def _resolved(pid: int, path: str) -> str:
    return os.path.realpath(os.path.join(f"/proc/{pid}/cwd", path))


@functools.cache
def _name_servers() -> list[str]:
    servers = []
    with suppress(OSError):
        for words in map(str.split, Path("/etc/resolv.conf").read_text().splitlines()):
            if words[:1] == ["nameserver"]:
                servers += words[1:2]
    return servers
