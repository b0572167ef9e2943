"""A cluster on one machine: each node has network, host name and mount namespaces of its own.

The nodes are joined by a bridge inside the login node's namespace, which has no way out. Daemons
get their configuration, key, state and sockets in a temporary folder.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.commands import TIMEOUT_SECONDS, environment, run

LOGIN = "login"
NODES = ["node1", "node2", "node3", "node4"]
ADDRESSES = {name: f"192.0.2.{number}" for number, name in enumerate([LOGIN, *NODES], 10)}
GPUS_PER_NODE = 4

SLURM_CONF = """
ClusterName=test
SlurmctldHost=login
AuthType=auth/munge
AuthInfo=socket={folder}/local/munge.socket
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
MessageTimeout=60
GresTypes=gpu
NodeName=node[1-4] CPUs=4 Gres=gpu:{gpus}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def wait_until(condition, what):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.2)


class Cluster:
    """All nodes share the files, but for the folder `local`, which is their TMPDIR."""

    def __init__(self, folder):
        self.folder = folder
        self.variables = {"TMPDIR": str(folder / "local"), "GLOO_SOCKET_IFNAME": "eth0"}
        self._holders = {}  # for each node, the process that keeps its namespaces alive
        self._daemons = []

    def start(self):
        (self.folder / "local").mkdir()
        lines = [f"{address} {name}\n" for name, address in ADDRESSES.items()]
        (self.folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        for name in ADDRESSES:
            self._add_node(name)
        self._shell(LOGIN, "ip link add eth0 type bridge")
        for name in NODES:
            peer = f"peer name eth0 netns {self._holders[name].pid}"
            self._shell(LOGIN, f"ip link add {name} type veth {peer}")
            self._shell(LOGIN, f"ip link set {name} master eth0 up")
        for name, address in ADDRESSES.items():
            self._shell(name, f"ip address add {address}/24 dev eth0; ip link set eth0 up")

    def _add_node(self, name):
        setup = f"""
            hostname {name}; ip link set lo up
            mount --bind {self.folder}/hosts /etc/hosts; mount -t tmpfs none {self.folder}/local
            echo ready; exec cat"""
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-ec", setup]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holders[name] = holder
        assert holder.stdout.readline() == b"ready\n"

    def on(self, node, cwd):
        """Return the words that run the next ones on a node."""
        enter = ["nsenter", f"--target={self._holders[node].pid}", "--net", "--uts", "--mount"]
        return [*enter, "env", f"--chdir={cwd}"]

    def run(self, node, *words, cwd, **variables):
        return run(*self.on(node, cwd), *words, cwd=cwd, **self.variables | variables)

    def output(self, node, *words, cwd, **variables):
        done = self.run(node, *words, cwd=cwd, **variables)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def _shell(self, node, script):
        self.output(node, "sh", "-ec", script, cwd="/")

    def start_slurm(self):
        folder = self.folder
        (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder, gpus=GPUS_PER_NODE))
        for number in range(GPUS_PER_NODE):
            os.mknod(folder / f"gpu{number}", 0o20666, os.stat("/dev/null").st_rdev)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS_PER_NODE - 1}]\n")
        (folder / "munge.key").touch(mode=0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        self.variables["SLURM_CONF"] = str(folder / "slurm.conf")

        for name in ADDRESSES:
            self._start_munged(name)
        self._start_daemon(LOGIN, "slurmctld", "-D")
        for name in NODES:
            self._start_daemon(name, "slurmd", "-D")
        self.wait_until_idle()

    def _start_munged(self, node):
        own = self.folder / "local" / "munge"
        files = [f"--{kind}-file={own}.{kind}" for kind in ("log", "pid", "seed")]
        files += [f"--key-file={self.folder}/munge.key", f"--socket={own}.socket"]
        self._start_daemon(node, "munged", "--foreground", *files)
        listens = ["test", "-S", f"{own}.socket"]
        wait_until(lambda: self.run(node, *listens, cwd="/").returncode == 0, "munged listens")

    def wait_until_idle(self):
        def are_idle():
            states = self.run(LOGIN, "sinfo", "-hN", "-o", "%t", cwd="/").stdout
            return states.split() == ["idle"] * len(NODES)

        wait_until(are_idle, "Slurm's nodes are idle")

    def _start_daemon(self, node, *words):
        with open(self.folder / "daemons.log", "a") as log:
            command = [*self.on(node, self.folder), *words]
            env = environment(**self.variables)
            self._daemons.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))

    def processes_on(self, node):
        """Return all that runs on a node. Only this test's commands get into its namespace."""
        namespace = os.readlink(f"/proc/{self._holders[node].pid}/ns/uts")
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/uts") == namespace:
                    found.append(process)
        return found

    def stop(self):
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()
        for name, holder in self._holders.items():
            if holder.poll() is None:
                for process in self.processes_on(name):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
            holder.communicate()


@contextlib.contextmanager
def running_cluster(*programs):
    """Yield a `Cluster`. Skip the test where it cannot be made, or one of `programs` is missing."""
    for program in ("ip", "unshare", "nsenter", *programs):
        if not shutil.which(program):
            pytest.skip(f"needs {program}, which is not installed")
    probe = "ip link add eth0 type bridge; ip link add eth1 type veth peer name eth2"
    if os.geteuid() != 0 or run("unshare", "-num", "sh", "-ec", probe, cwd="/").returncode:
        pytest.skip("needs root, network namespaces, and bridge and veth devices")
    # Not tmp_path: munged wants a socket that everybody can reach, and its path must be short.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        cluster = Cluster(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()
