"""The outside is out of reach unless asked for, and ranks still find each other."""

import os
import socket

import pytest

CONNECT = "import socket, sys; print(socket.socket().connect_ex(('127.0.0.1', int(sys.argv[1]))))"

MEET = """
import os, socket
server = socket.create_server(("", 0))
for host in socket.gethostname(), socket.getfqdn(), "192.0.2.7":
    print(socket.create_connection((host, server.getsockname()[1])).getpeername()[0])
print(os.environ["GLOO_SOCKET_IFNAME"])
"""


@pytest.mark.parametrize("machine", ["nobody", "overlay", "landlock"], indirect=True)
@pytest.mark.parametrize("network", [False, True])
def test_a_proxy_outside_is_reached_only_with_the_network_kept(machine, network):
    if machine.method == "landlock" and machine.landlock_abi < 4:
        pytest.skip("needs the Landlock of Linux 6.7")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        env = {"https_proxy": f"http://127.0.0.1:{port}"}
        result = machine.run(machine.python, "-c", CONNECT, str(port), env=env, network=network)

    assert (int(result.stdout) == 0) == network
    assert ("HF_HUB_OFFLINE" in result.env) != network


@pytest.mark.parametrize("machine", ["nobody"], indirect=True)
def test_the_machines_own_name_and_address_stay_reachable(machine):
    # A made-up node in a network of its own, with an address and a name that no file lists.
    node = """
        ip link add eth0 type veth peer name eth1 || exit 0
        ip address add 192.0.2.7/24 dev eth0; hostname node7.invalid; exec "$@" """
    wrapper = ["unshare", "--net", "--uts", "sh", "-ec", node, "sh"]
    if os.spawnvp(os.P_WAIT, "unshare", [*wrapper, "false"]) != 1:
        pytest.skip("needs ip and veth devices")
    env = {"GLOO_SOCKET_IFNAME": "eth0"}

    output = machine.output(machine.python, "-c", MEET, env=env, wrapper=wrapper)

    assert output.split() == ["127.0.0.1", "127.0.0.1", "192.0.2.7", "lo"]
