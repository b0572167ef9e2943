"""The environment variables that keep a sandboxed command's libraries offline and working."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from ranktrace._replay.sandbox.scratch import OWNER_VARIABLE

# Otherwise Hugging Face clients retry the hub before they turn to their cache.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1"}


def for_any_method(scratch: Path, network: bool) -> dict[str, str]:
    """Return the variables that a sandboxed command gets under all methods."""
    variables = without_trackers(scratch) | {OWNER_VARIABLE: str(scratch)}
    if not network:
        variables |= OFFLINE
    return variables


def without_trackers(scratch: Path) -> dict[str, str]:
    """Keep experiment trackers local, in modes where the script's calls to them still work."""
    return {
        # Not WANDB_DISABLED: with it, transformers rejects report_to="wandb".
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        "COMET_START_ONLINE": "0",
        "MLFLOW_TRACKING_URI": (scratch / "shared" / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "NEPTUNE_MODE": "offline",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "disabled",
    }


def on_loopback(env: Mapping[str, str]) -> dict[str, str]:
    """Point the backends at loopback: a private network lacks the interface that the job names."""
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
    return {name: "lo" for name in names if name in env}


def without_fabric(env: Mapping[str, str]) -> dict[str, str]:
    """Turn off NCCL's network plugins, which refuse to start without the cluster's network."""
    settings = {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}
    return {name: value for name, value in settings.items() if name in env}


def proxy_ports(env: Mapping[str, str]) -> list[int]:
    """Return the ports of the HTTP proxies that the environment names."""
    ports = []
    for name, url in env.items():
        if name.lower() in ("http_proxy", "https_proxy", "all_proxy"):
            address = url if "//" in url else f"//{url}"
            with suppress(ValueError):
                port = urlsplit(address).port
                if port:
                    ports.append(port)
    return ports
