"""No signal and no connection leaves the sandbox, and those within it work."""

import json
import os
import select
import socket
import subprocess
from contextlib import ExitStack

import pytest


def on(*kinds):
    return pytest.mark.parametrize("machine", kinds, indirect=True)


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as process:
        yield process
        process.kill()


@pytest.fixture
def servers(machine):
    """One of each kind. Those with a path lie in a folder that is real under either method."""
    folder = machine.make_folder("real")
    with ExitStack() as stack:
        made = []
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            path = f"{folder}/{int(kind)}"
            for family, address in [
                (socket.AF_INET, ("127.0.0.1", 0)),
                (socket.AF_UNIX, path),
                (socket.AF_UNIX, f"\0{path}"),
            ]:
                server = stack.enter_context(socket.socket(family, kind))
                server.bind(address)
                if kind == socket.SOCK_STREAM:
                    server.listen()
                made.append((server, server.getsockname() if family == socket.AF_INET else address))
            os.chmod(path, 0o777)
        yield folder, made


@on("overlay", "nobody", "read-only", "landlock")
@pytest.mark.parametrize("network", [False, True])
def test_servers_outside_are_reached_only_with_the_network_kept(machine, servers, network):
    folder, made = servers
    outside = json.dumps([(server.family, server.type, address) for server, address in made])
    program = [machine.python, machine.programs / "reach.py", "sockets", outside]

    result = machine.run(*program, writable=[folder], network=network)

    assert (result.status, result.exposure) == (0, None), result.stderr
    reached, _, _ = select.select([server for server, _ in made], [], [], 0)
    assert len(reached) == (len(made) if network else 0)
    assert (f"a connection to {folder}/1" in result.blocked) != network


@on("landlock")
def test_another_host_is_out_of_reach_on_a_port_that_the_command_listens_on(machine):
    # A made-up node in a network of its own, whose only cable leads back to itself.
    node = """
        ip link add eth0 type veth peer name eth1 || exit 0
        ip address add 192.0.2.7/24 dev eth0; for l in lo eth0 eth1; do ip link set $l up; done
        exec "$@" """
    wrapper = ["unshare", "--net", "sh", "-ec", node, "sh"]
    if subprocess.run([*wrapper, "sh", "-c", "exit 9"], capture_output=True).returncode != 9:
        pytest.skip("needs root, ip and veth devices")
    script = """if True:
        import errno, socket
        server = socket.create_server(("", 5000))
        for host in "192.0.2.7", "192.0.2.8":
            print(errno.errorcode.get(socket.socket().connect_ex((host, 5000)), "connected"))"""

    result = machine.run(machine.python, "-c", script, wrapper=wrapper)

    assert result.stdout.split() == ["connected", "ENETUNREACH"]
    assert result.blocked == ["a connection to 192.0.2.8 port 5000"]


@pytest.mark.parametrize(
    ("machine", "refused", "network"),
    [
        ("overlay", [], False),
        ("overlay", [], True),
        ("overlay", ["landlock"], False),
        ("landlock", [], False),
    ],
    indirect=["machine"],
)
def test_no_signal_reaches_a_process_outside(machine, refused, network, bystander):
    machine.refused += refused
    program = [machine.python, machine.programs / "reach.py", "signals", str(bystander.pid)]

    result = machine.run(*program, network=network)

    assert (result.status, bystander.poll()) == (0, None), result.stderr
    assert result.blocked == [
        f"a signal to process {bystander.pid}",
        f"a signal to process group {bystander.pid}",
    ]


@on("overlay")
def test_a_script_that_waits_for_what_it_signalled_goes_on(machine, bystander):
    script = "kill -0 $0; kill $0; while kill -0 $0 2> /dev/null; do sleep 1; done; echo on"
    assert machine.output("sh", "-ec", script, str(bystander.pid)) == "on\n"
    assert bystander.poll() is None


@on("overlay", "landlock")
def test_without_seccomp_landlock_stops_signals_and_the_rest_is_said(machine, bystander):
    if machine.landlock_abi < 6:
        pytest.skip("needs the Landlock of Linux 6.12")
    machine.refused.append("seccomp")
    program = [machine.python, machine.programs / "reach.py", "signals", str(bystander.pid)]

    result = machine.run(*program)

    assert (result.status, bystander.poll()) == (0, None), result.stderr
    assert result.exposure.startswith("On this machine the script can reach")
    assert result.exposure in result.caveats


@on("overlay")
def test_without_seccomp_and_landlock_signals_are_said_to_get_out(machine):
    machine.refused += ["seccomp", "landlock"]
    assert machine.run("true", network=True).exposure == (
        "On this machine the script can signal processes outside the replay "
        "(seccomp: Operation not permitted)."
    )
