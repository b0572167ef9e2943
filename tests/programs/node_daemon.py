"""A launcher whose ranks are not its own descendants, as with srun or ssh.

`serve` prints a loopback port, and starts the ranks that `launch PORT SCRIPT...` asks for there.
Like DeepSpeed's launcher, it passes on only the variables that begin with PYTHON.
"""

import json
import os
import socket
import subprocess
import sys


def serve():
    with socket.create_server(("127.0.0.1", 0)) as server:
        print(server.getsockname()[1], flush=True)
        while True:
            with server.accept()[0] as connection:
                command, cwd, variables = json.loads(connection.makefile().readline())
                with socket.create_server(("127.0.0.1", 0)) as probe:
                    port = str(probe.getsockname()[1])
                world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
                output = {"stdout": connection, "stderr": connection}
                for rank in "01":
                    env = os.environ | variables | world | {"RANK": rank}
                    subprocess.Popen([sys.executable, *command], cwd=cwd, env=env, **output)


def launch(port, *command):
    variables = {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}
    with socket.create_connection(("127.0.0.1", int(port))) as connection:
        connection.sendall(json.dumps([command, os.getcwd(), variables]).encode() + b"\n")
        for line in connection.makefile():
            print(line, end="", flush=True)


{"serve": serve, "launch": launch}[sys.argv[1]](*sys.argv[2:])
