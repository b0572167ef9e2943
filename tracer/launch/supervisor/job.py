"""Builds the `Launch` record of a `trace record` command, and works out which job it belongs to.

On several nodes, each node runs its own `trace record` with the same output folder. Launches with
the same job id may share that folder, and any other launch is refused. A job that its scheduler
starts again continues the run that it left unfinished.
"""

import os
import re
import secrets
import socket
import time
from collections.abc import Mapping, Sequence

from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.secrets.redaction import Secrets
from ranktrace._tracer.format.settings import RecordingSettings
from ranktrace._tracer.launch import secret_store, variables

_SCHEDULER_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PMIX_NAMESPACE", "TORCHELASTIC_RUN_ID")
# Options of torchrun, DeepSpeed and accelerate.
_RENDEZVOUS_OPTIONS = (
    "rdzv-id",
    "rdzv-endpoint",
    "master-addr",
    "master-port",
    "main-process-ip",
    "main-process-port",
)
_NODE_COUNT_OPTIONS = ("nnodes", "num-nodes", "num-machines")
# torchrun reads each option from a variable with this prefix too. Kubeflow sets only those.
_OPTION_PREFIX = "PET_"
_POD_ID = "pod="
_POD_SUFFIX = re.compile(r"-[a-z0-9]{5}$")  # Kubernetes gives each new pod of a job another


def new_launch(
    command: Sequence[str],
    environment: Mapping[str, str],
    settings: RecordingSettings,
    job: str | None = None,
    *,
    keep_secrets: bool = False,
) -> Launch:
    """Return the record of a launch that begins now, with placeholders for its secrets.

    `job` is the value of --job-id. With `keep_secrets`, the secrets go to the `secret_store`, where
    this user's replays will find them.
    """
    identifier = secrets.token_hex(6)
    launch = Launch(
        id=identifier,
        job=job or guess_job(command) or identifier,
        job_is_named=job is not None or was_requeued(),
        host=socket.gethostname(),
        pid=os.getpid(),
        started=time.time(),
        command=list(command),
        cwd=os.getcwd(),
        environment=variables.allowed(environment),
        entropy=secrets.token_hex(16),
        settings=settings,
        variables_version=variables.LIST_VERSION,
    )
    known = Secrets()
    known.learn(command, {**os.environ, **environment})
    launch = launch.redacted(known)
    if keep_secrets:
        secret_store.save(launch.entropy, known.values)
    return launch


def guess_job(command: Sequence[str]) -> str | None:
    """Return an id that all nodes of this command's job share, or None if it runs alone.

    A scheduler's id also covers every command of an interactive allocation, and an address is
    used again by the next job. So a guessed id only joins commands that run at the same time.
    """
    options = _options_from_variables() | _long_options(command)
    parts = [f"{name}={os.environ[name]}" for name in _SCHEDULER_IDS if name in os.environ]
    is_multi_node = any(options.get(name, "1") not in ("1", "1:1") for name in _NODE_COUNT_OPTIONS)
    if is_multi_node:
        parts += [f"{name}={options[name]}" for name in _RENDEZVOUS_OPTIONS if name in options]
    if not parts and "MASTER_ADDR" in os.environ:
        parts = [f"{os.environ['MASTER_ADDR']}:{os.environ.get('MASTER_PORT', '')}"]
    if not parts and _is_restarted_on_failure():
        parts = [_POD_ID + _POD_SUFFIX.sub("", socket.gethostname())]
    return " ".join(parts) or None


def is_same_job(launch: Launch, other: Launch) -> bool:
    """Return whether a launch that begins now has the job id of another."""
    if was_requeued() and launch.job.startswith("SLURM_JOB_ID="):
        # It has other nodes now, so the rendezvous that follows Slurm's id may be another.
        return launch.job.split(" ")[0] == other.job.split(" ")[0]
    if launch.job.startswith(_POD_ID) and launch.command != other.command:
        return False  # a pod may run many commands
    return launch.job == other.job


def continues(launch: Launch, earlier: Sequence[Launch]) -> set[str]:
    """Return the ids of the `earlier` launches of which `launch` is known to be a restart."""
    same_job = [other for other in earlier if is_same_job(launch, other)]
    if launch.job_is_named or _is_a_restarted_pod(launch, same_job):
        return {other.id for other in same_job}
    return set()


def may_run_beside(launch: Launch, other: Launch) -> bool:
    """Return whether a launch is another node of a job that is running."""
    # A job that is known only by its pod's name has no other node.
    return is_same_job(launch, other) and not launch.job.startswith(_POD_ID)


def was_requeued() -> bool:
    """Return whether Slurm has restarted this job, which then continues its earlier run."""
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def _is_a_restarted_pod(launch: Launch, same_job: Sequence[Launch]) -> bool:
    """Kubernetes does not say so. But it keeps the command, and restarts no job that succeeded."""
    latest_of_node = {}
    for other in sorted(same_job, key=lambda each: each.started):
        latest_of_node[_POD_SUFFIX.sub("", other.host)] = other
    has_failed = any(each.exit_status != 0 or each.interrupted for each in latest_of_node.values())
    has_same_command = any(other.command == launch.command for other in same_job)
    return has_failed and has_same_command and _is_restarted_on_failure()


def _is_restarted_on_failure() -> bool:
    """Return whether Kubernetes has started this command, and not someone at a terminal."""
    is_in_pod = "KUBERNETES_SERVICE_HOST" in os.environ or "nnodes" in _options_from_variables()
    return is_in_pod and not any(map(os.isatty, (0, 1, 2)))


def _options_from_variables() -> dict[str, str]:
    options = {}
    for name, value in os.environ.items():
        if name.startswith(_OPTION_PREFIX):
            options[name.removeprefix(_OPTION_PREFIX).lower().replace("_", "-")] = value
    return options


def _long_options(command: Sequence[str]) -> dict[str, str]:
    """Return the first value of each `--name value` or `--name=value`, with dashes in its name."""
    options: dict[str, str] = {}
    for word, following in zip(command, [*command[1:], ""], strict=True):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            options.setdefault(name.replace("_", "-"), value if equals else following)
    return options
