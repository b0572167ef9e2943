"""Builds the `Launch` record of a `trace record` command, and works out which job it belongs to.

On several nodes, each node runs its own `trace record` with the same output folder. Launches with
the same job id may share that folder, and any other launch is refused.
"""

import os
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
    options = _long_options(command)
    parts = [f"{name}={os.environ[name]}" for name in _SCHEDULER_IDS if name in os.environ]
    is_multi_node = any(options.get(name, "1") not in ("1", "1:1") for name in _NODE_COUNT_OPTIONS)
    if is_multi_node:
        parts += [f"{name}={options[name]}" for name in _RENDEZVOUS_OPTIONS if name in options]
    if not parts and "MASTER_ADDR" in os.environ:
        parts = [f"{os.environ['MASTER_ADDR']}:{os.environ.get('MASTER_PORT', '')}"]
    return " ".join(parts) or None


def was_requeued() -> bool:
    """Return whether Slurm has restarted this job, which then continues its earlier run."""
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def _long_options(command: Sequence[str]) -> dict[str, str]:
    """Return the first value of each `--name value` or `--name=value`, with dashes in its name."""
    options: dict[str, str] = {}
    for word, following in zip(command, [*command[1:], ""], strict=True):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            options.setdefault(name.replace("_", "-"), value if equals else following)
    return options
