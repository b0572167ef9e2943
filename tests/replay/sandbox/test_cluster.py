"""What a cluster's node has and a workstation lacks: parallel file systems, daemons and caches."""

import os
import socket
import subprocess

import pytest

from ranktrace._replay.sandbox.confine import confine
from ranktrace._replay.sandbox.srun import confined_arguments
from ranktrace._replay.sandbox.wrapping import SandboxUnavailable
from tests.cluster import LOGIN, running_cluster

CONNECT = """
import socket, sys
for path in sys.argv[1:]:
    print("refused" if socket.socket(socket.AF_UNIX).connect_ex(path) else "connected")
"""


def on(*kinds):
    return pytest.mark.parametrize("machine", kinds, indirect=True)


def on_parallel_file_system(machine, kind):
    """Return a wrapper that moves the project there, and afterwards fails if it has changed.

    The kernel refuses a third overlay on two, as it does one on Lustre. GPFS is known by its type
    alone, and ramfs plays that.
    """
    if os.geteuid() != 0:
        pytest.skip("needs root")
    mount = "mount -t ramfs none parallel"
    machine.not_overlaid = ["ramfs"]
    if kind == "lustre":
        machine.not_overlaid = []
        mount = """mkdir l u1 w1 m1 u2 w2
            mount -t overlay -o lowerdir=l,upperdir=u1,workdir=w1 none m1
            mount -t overlay -o lowerdir=m1,upperdir=u2,workdir=w2 none parallel"""
    script = f"""
        cd {machine.folder}; mkdir parallel; {mount}
        chmod 755 parallel; cp -a "$0" parallel/project
        "$@"; diff -r "$0" parallel/project >&2"""
    return ["unshare", "--mount", "sh", "-ec", script, machine.project]


@on("overlay", "nobody")
@pytest.mark.parametrize("kind", ["lustre", "gpfs"])
def test_a_project_on_a_parallel_file_system_behaves_as_without_the_sandbox(machine, kind):
    wrapper = on_parallel_file_system(machine, kind)
    project = machine.folder / "parallel" / "project"
    idioms = [machine.python, machine.programs / "idioms.py"]
    expected = subprocess.check_output(
        [*machine.prefix, *idioms, machine.make_project("unconfined")], env=machine.env, text=True
    )

    result = machine.run(*idioms, project, cwd=project, wrapper=wrapper)

    assert (result.status, result.stdout) == (0, expected), result.stderr
    assert f"An overlay cannot cover '{project.parent}'" in " ".join(result.caveats)


@on("overlay")
def test_a_parallel_file_system_has_its_past_files_and_the_rest_keeps_its_overlay(machine):
    wrapper = on_parallel_file_system(machine, "gpfs")
    project = machine.folder / "parallel" / "project"
    script = f"""
        import os
        print(os.path.exists("last.pt"), open("config.json").read())
        os.system("echo native > {machine.folder}/elsewhere")
        os.replace("{machine.folder}/elsewhere", "moved")
        print(open("moved").read(), end="")"""

    result = machine.run(
        *(machine.python, "-c", f"if True:{script}"),
        cwd=project,
        wrapper=wrapper,
        hidden=[project / "last.pt"],
        replaced={str(project / "config.json"): "as recorded"},
    )

    assert result.stdout == "False as recorded\nnative\n", result.stderr
    assert len(result.caveats) == 1


@on("read-only")
def test_read_only_mounts_cover_those_with_locked_options_and_protect_metadata(machine):
    volume = machine.make_project("volume")
    before = machine.state(volume)
    mounts = 'mount -B -o nosuid,nodev,noexec,noatime "$0" "$1/data"; shift; exec "$@"'
    wrapper = ["unshare", "--mount", "sh", "-ec", mounts, volume, machine.project]

    result = machine.run("sh", "-c", "rm data/last.pt; chmod 0 data/train.log", wrapper=wrapper)

    assert result.stderr.count("Read-only file system") == 2
    assert machine.state(volume) == before


@pytest.fixture
def listen():
    servers = []

    def start(path):
        servers.append(socket.socket(socket.AF_UNIX))
        servers[-1].bind(str(path))
        servers[-1].listen()
        path.chmod(0o777)
        return path

    yield start
    for server in servers:
        server.close()


@on("overlay", "nobody")
@pytest.mark.parametrize("network", [False, True])
def test_launchers_get_their_credentials_only_with_the_network_kept(machine, listen, network):
    munge, agent, other = (listen(machine.folder / name) for name in ("munge", "agent", "other"))
    config = machine.folder / "slurm.conf"
    config.write_text(f"ClusterName=test\nAuthInfo=cred_expire=60,socket={munge}\n")
    env = {"SLURM_CONF": str(config), "SSH_AUTH_SOCK": str(agent)}

    output = machine.output(
        machine.python, "-c", CONNECT, munge, agent, other, env=env, network=network
    )

    credentials = "connected" if network else "refused"
    assert output.split() == [credentials, credentials, "refused"]


@on("nobody", "landlock")
def test_the_daemon_of_mps_is_reached_and_its_folder_is_protected(machine, listen):
    folder = machine.make_project("mps")
    (folder / "control_lock").touch(mode=0o666)
    machine.give_to_user(folder)
    sockets = [listen(folder / "control"), listen(folder / "other")]
    if machine.method == "overlay":
        machine.method = "read-only"  # which leaves /dev/shm shared with the server
    script = 'echo 1 > $0/control_lock; rm $0/last.pt || exec "$@"'
    command = ["sh", "-ec", script, folder, machine.python, "-c", CONNECT, *sockets]

    output = machine.output(*command, env={"CUDA_MPS_PIPE_DIRECTORY": str(folder)})

    assert output.split() == ["connected", "refused"]


@on("overlay", "landlock")
@pytest.mark.parametrize(("network", "seen"), [(False, "Socket none"), (True, "IB ofi")])
def test_nccl_does_without_its_fabric_in_a_closed_network(machine, network, seen):
    env = {"NCCL_NET": "IB", "NCCL_NET_PLUGIN": "ofi"}
    command = ["sh", "-c", "echo $NCCL_NET $NCCL_NET_PLUGIN"]
    assert machine.output(*command, env=env, network=network).strip() == seen


@on("overlay", "read-only", "landlock")
def test_compilers_find_their_caches_and_can_add_to_them(machine):
    home = machine.make_folder("home")
    entries = {
        "inductor/ab/kernel.best_config": "tuned",
        ".triton/cache/KEY/kernel.cubin": "compiled",
        ".cache/torch_extensions/py312_cu130/fused/.ninja_log": "built",
    }
    for name, text in entries.items():
        (home / name).parent.mkdir(parents=True)
        (home / name).write_text(text + "\n")
    before = machine.state(machine.give_to_user(home))
    script = """
        cd "$TORCHINDUCTOR_CACHE_DIR/ab"; echo new > kernel.so; cat *
        cd "$TRITON_HOME/.triton/cache"; mkdir OTHER; cat KEY/*
        cd "$TORCH_EXTENSIONS_DIR/fused"; echo again >> .ninja_log; cat .ninja_log"""
    env = {"HOME": str(home), "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor")}

    output = machine.output("sh", "-ec", script, env=env)

    assert output.split() == ["tuned", "new", "compiled", "built", "again"]
    assert machine.state(home) == before


@on("overlay")
def test_a_cache_that_is_the_temporary_folder_is_not_mirrored_into_itself(machine):
    (machine.temp / "kernel").touch()
    env = {"TRITON_CACHE_DIR": str(machine.temp)}
    assert machine.output("sh", "-c", 'ls "$TRITON_CACHE_DIR"', env=env) == "kernel\n"


@on("overlay")
def test_what_one_attempt_has_compiled_is_there_for_the_next(machine):
    env = machine.env | {"TRITON_CACHE_DIR": str(machine.folder / "triton")}
    command = ["sh", "-c", 'cd "$TRITON_CACHE_DIR"; echo compiled >> kernel; cat kernel']
    caches = machine.folder / "caches"
    for count in (1, 2):
        with confine(command, cwd=machine.project, env=env, writable=[], caches=caches) as confined:
            output = subprocess.check_output(confined.command, env=confined.env, text=True)
        assert output == "compiled\n" * count
    assert not (machine.folder / "triton").exists()


@on("overlay")
def test_the_user_can_choose_the_method(machine):
    machine.method = "read-only"
    machine.output("true", env={"PYTHON_RANKTRACE_SANDBOX": "read-only"})
    machine.method = None
    assert machine.run("true", env={"PYTHON_RANKTRACE_SANDBOX": "chroot"}).reason == (
        "PYTHON_RANKTRACE_SANDBOX is 'chroot', and must be one of overlay, read-only, landlock"
    )


@pytest.mark.parametrize(
    ("given", "passed_on"),
    [
        ("python train.py -o out", "CONFINE python train.py -o out"),
        ("-N 2 -ln4 --gpus 8 --label job.sh", "-N2 -ln4 --gpus=8 --label CONFINE job.sh"),
        ("-K -K1 --exclusive --mem=0 -- -job", "-K -K1 --exclusive --mem=0 CONFINE -job"),
        ("-o a -eb --output c --err=d -lo e job.sh", "-l CONFINE job.sh"),
        ("-n1 a.sh x : -n 2 b.sh", "-n1 CONFINE a.sh x : -n2 CONFINE b.sh"),
        # srun rejects this, and so job.sh does not run unconfined.
        ("--a-plugins-flag job.sh x", "--a-plugins-flag=job.sh CONFINE x"),
    ],
)
def test_srun_confines_its_tasks_and_writes_no_output_file(given, passed_on):
    assert confined_arguments(given.split(), ["CONFINE"]) == passed_on.split()


def test_an_option_of_srun_that_cannot_be_confined_is_refused():
    with pytest.raises(SandboxUnavailable, match="srun's --task-prolog acts outside the sandbox"):
        confined_arguments(["--task-prolog", "clean.sh", "job.sh"], ["CONFINE"])


@pytest.fixture(scope="module")
def slurm():
    with running_cluster("munged", "slurmctld", "slurmd", "srun") as cluster:
        cluster.start_slurm()
        yield cluster


@pytest.mark.matrix
@on("nobody")
def test_an_ordinary_users_srun_authenticates_and_its_shells_write_in_vain(machine, slurm):
    allocate = [*machine.prefix, "sbatch", "--parsable", "-N2", "-o/dev/null", "--wrap=sleep 600"]
    job = slurm.output(LOGIN, *allocate, cwd="/").strip()
    shared = machine.make_folder("shared")
    before = machine.state(machine.project)
    task = "rm -r data; hostname > train.log; cat train.log"
    script = f"srun -N2 --output last.pt sh -ec '{task}' | sort"
    env = {"SLURM_JOB_ID": job, "SLURM_CONF": slurm.variables["SLURM_CONF"]}

    output = machine.output(
        "sh", "-c", script, env=env, network=True, shared=shared, wrapper=slurm.on(LOGIN, "/")
    )

    assert output.split() == ["node1", "node2"]
    assert machine.state(machine.project) == before
