"""What `trace doctor` tries on this machine."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import psutil

from ranktrace._analyzer.check.config_file import load_config
from ranktrace._replay.sandbox.confine import confine
from ranktrace._replay.sandbox.wrapping import SandboxUnavailable
from ranktrace._tracer.fingerprint import native
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.settings import format_size, parse_settings

_LIBRARIES = ("numpy", "h5py", "pandas", "pyarrow", "triton")
_FRAMEWORKS = ("accelerate", "deepspeed", "lightning", "transformers", "peft")
_OLDEST_TORCH = (2, 11)
_TORCH_SECONDS = 300
_LITTLE_SPACE = 10**9
_SHARED = re.compile(r"nfs|lustre|gpfs|ceph|beegfs|cifs|smb|weka|fuse\.")

# In a process of its own: this one never imports torch, and a broken torch may crash.
_ASK_TORCH = """
import json, torch, torch.distributed as dist
backends = [n for n in ("gloo", "nccl") if dist.is_available() and dist.is_backend_available(n)]
devices = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(json.dumps([torch.__version__, backends, devices]))
"""


class DoctorResult(NamedTuple):
    name: str
    status: str  # ok, warning or error
    text: str
    advice: Sequence[str] = ()


def examine(folder: Path) -> list[DoctorResult]:
    return [*_versions(), _torch(), _kernel(), _sandbox(), _disk(folder), _settings()]


def _versions() -> list[DoctorResult]:
    system = f"Python {platform.python_version()} on {platform.platform()}"
    return [
        DoctorResult("ranktrace", "ok", f"{_installed(['ranktrace'])}, {system}"),
        DoctorResult("libraries", "ok", _installed(_LIBRARIES)),
        DoctorResult("frameworks", "ok", _installed(_FRAMEWORKS)),
    ]


def _installed(names: Sequence[str]) -> str:
    found = ((name, next(iter(metadata.distributions(name=name)), None)) for name in names)
    return ", ".join(f"{name} {each.version}" for name, each in found if each) or "none installed"


def _torch() -> DoctorResult:
    command = [sys.executable, "-P", "-c", _ASK_TORCH]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TORCH_SECONDS
        )
    except subprocess.TimeoutExpired:
        return DoctorResult("torch", "error", f"importing it took over {_TORCH_SECONDS} s")
    if done.returncode:
        cause = (done.stderr.splitlines() or [f"exit status {done.returncode}"])[-1]
        advice = ["Only `trace record` and `trace replay` need it."]
        return DoctorResult("torch", "warning", f"cannot be imported: {cause}", advice)
    version, backends, devices = json.loads(done.stdout.splitlines()[-1])
    gpus = ", ".join(f"{devices.count(name)} x {name}" for name in dict.fromkeys(devices))
    text = f"{version}; backends: {', '.join(backends) or 'none'}; GPUs: {gpus or 'none'}"
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        return DoctorResult("torch", "error", text, [f"Recording needs torch {oldest} or later."])
    return DoctorResult("torch", "ok", text)


def _kernel() -> DoctorResult:
    if variants := native.variants():
        return DoctorResult(
            "kernel", "ok", f"C ({variants[-1].name.lower()}) fingerprints CPU tensors"
        )
    advice = ["Install gcc and reinstall ranktrace to get the C kernel, which is far faster."]
    return DoctorResult("kernel", "warning", "NumPy fingerprints CPU tensors", advice)


def _sandbox() -> DoctorResult:
    try:
        with confine([sys.executable], cwd=Path.cwd(), env=os.environ, writable=[]) as confined:
            text = f"{confined.method} protects your files from `trace replay`"
            return DoctorResult(
                "sandbox", "warning" if confined.caveats else "ok", text, confined.caveats
            )
    except (SandboxUnavailable, OSError) as reason:
        advice = ["`trace replay` needs --unprotected here, and the script's writes are then real."]
        return DoctorResult("sandbox", "warning", f"none: {reason}", advice)


def _disk(folder: Path) -> DoctorResult:
    whole = Path(os.path.realpath(folder))
    existing = next(path for path in (whole, *whole.parents) if os.path.exists(path))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        advice = ["Record elsewhere, with `trace record -o RUN`."]
        return DoctorResult("disk", "error", f"cannot write to {folder}: {error.strerror}", advice)
    free = shutil.disk_usage(existing).free
    mounts = [m for m in psutil.disk_partitions(all=True) if existing.is_relative_to(m.mountpoint)]
    kind = max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype if mounts else "unknown"
    limit = format_size(parse_settings(free_bytes=free).max_size)
    text = f"{folder} ({kind}) has {format_size(free)} free; a run may take {limit} of it"
    advice = ["That is little, so old detail will be dropped early."] * (free < _LITTLE_SPACE)
    if _SHARED.match(kind):
        advice.append("Ranks write as they go. If this file system stalls, prefer a local disk.")
    return DoctorResult("disk", "warning" if advice else "ok", text, advice)


def _settings() -> DoctorResult:
    try:
        load_config()
    except TraceError as error:
        return DoctorResult("settings", "error", str(error))
    return DoctorResult(
        "settings", "ok", "no mistake in trace.toml or [tool.trace], if you have one"
    )
