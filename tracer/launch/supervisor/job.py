"""Describes a `trace record` command, and the job that it shares with those of other nodes."""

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
_MEETING_OPTIONS = (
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
    """Without its secrets. `keep_secrets` puts those where this user's replays will find them."""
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
    """What the nodes of this command's job have in common, or None if it runs alone.

    A scheduler's id also covers every command of an interactive allocation, and an address is
    used again by the next job. So a guess only joins commands that run at the same time.
    """
    options = _options(command)
    parts = [f"{name}={os.environ[name]}" for name in _SCHEDULER_IDS if name in os.environ]
    if any(options.get(name, "1") not in ("1", "1:1") for name in _NODE_COUNT_OPTIONS):
        parts += [f"{name}={options[name]}" for name in _MEETING_OPTIONS if name in options]
    if not parts and "MASTER_ADDR" in os.environ:
        parts = [f"{os.environ['MASTER_ADDR']}:{os.environ.get('MASTER_PORT', '')}"]
    return " ".join(parts) or None


def was_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def _options(command: Sequence[str]) -> dict[str, str]:
    options: dict[str, str] = {}
    for word, following in zip(command, [*command[1:], ""], strict=True):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            options.setdefault(name.replace("_", "-"), value if equals else following)
    return options
