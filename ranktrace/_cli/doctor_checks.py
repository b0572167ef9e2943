"""The checks of `trace doctor`: versions, torch, the kernels, the sandbox, disk and settings."""

import contextlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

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
_TORCH_TIMEOUT_SECONDS = 300
_LOW_FREE_BYTES = 10**9  # by default a run may take a quarter of the free space
_NETWORK_FILE_SYSTEM = re.compile(r"nfs|lustre|gpfs|ceph|beegfs|cifs|smb|weka|fuse\.")

# This runs in a process of its own: `trace` never imports torch, and a broken torch may crash.
_ASK_TORCH = """
import json, torch, torch.distributed as dist
backends = [n for n in ("gloo", "nccl") if dist.is_available() and dist.is_backend_available(n)]
devices = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(json.dumps([torch.__version__, backends, devices]))
"""
_TRY_GPU_KERNEL = "from ranktrace._tracer.fingerprint.fused import trial; trial.print_trials()"
_GPU_KERNEL_ADVICE = (
    "Recording then reads weights and gradients in few steps, to keep training fast.",
    "The kernel needs an NVIDIA GPU of compute capability 8.0 or later, Triton, a C compiler,",
    "Python's headers, and a writable TRITON_CACHE_DIR (by default in ~/.triton).",
)


class DoctorResult(NamedTuple):
    """The outcome of one check. The fields are also its keys in `--format json`."""

    name: str
    status: str  # ok, warning or error
    text: str
    advice: Sequence[str] = ()


def run_checks(folder: Path) -> list[DoctorResult]:
    """Run all checks. `folder` is where runs will be recorded."""
    system = f"Python {platform.python_version()} on {platform.platform()}"
    torch_result, has_gpus = _check_torch()
    return [
        DoctorResult("ranktrace", "ok", f"{_installed_versions(['ranktrace'])}, {system}"),
        DoctorResult("libraries", "ok", _installed_versions(_LIBRARIES)),
        DoctorResult("frameworks", "ok", _installed_versions(_FRAMEWORKS)),
        torch_result,
        _check_kernel(),
        *([_check_gpu_kernel()] if has_gpus else []),
        _check_sandbox(),
        _check_disk(folder),
        _check_settings(),
    ]


def _installed_versions(names: Sequence[str]) -> str:
    versions = []
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return ", ".join(versions) or "none installed"


class _ProgramFailure(Exception):
    """A program that `_ask_python` ran has failed. The message says why."""


def _ask_python(program: str) -> Any:
    """Run a program in a new interpreter, and return the JSON of the last line that it prints."""
    done = subprocess.run(
        [sys.executable, "-P", "-c", program],
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_TORCH_TIMEOUT_SECONDS,
    )
    if done.returncode:
        errors = done.stderr.splitlines()
        raise _ProgramFailure(errors[-1] if errors else f"exit status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])


def _check_torch() -> tuple[DoctorResult, bool]:
    """Also return whether there is a GPU that can be recorded."""
    try:
        version, backends, devices = _ask_python(_ASK_TORCH)
    except subprocess.TimeoutExpired:
        text = f"importing it took over {_TORCH_TIMEOUT_SECONDS} s"
        return DoctorResult("torch", "error", text), False
    except _ProgramFailure as cause:
        advice = ["Only `trace record` and `trace replay` need it."]
        return DoctorResult("torch", "warning", f"cannot be imported: {cause}", advice), False

    gpus = ", ".join(f"{count} x {name}" for name, count in Counter(devices).items())
    text = f"{version}; backends: {', '.join(backends) or 'none'}; GPUs: {gpus or 'none'}"
    major_and_minor = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if major_and_minor < _OLDEST_TORCH:
        advice = [f"Recording needs torch {'.'.join(map(str, _OLDEST_TORCH))} or later."]
        return DoctorResult("torch", "error", text, advice), False
    return DoctorResult("torch", "ok", text), bool(devices)


def _check_gpu_kernel() -> DoctorResult:
    """Compile the Triton kernel and try it on known tensors, as a recording would."""
    try:
        obstacles = _ask_python(_TRY_GPU_KERNEL)
    except subprocess.TimeoutExpired:
        return DoctorResult(
            "gpu", "error", f"the kernel's trial took over {_TORCH_TIMEOUT_SECONDS} s"
        )
    except _ProgramFailure as cause:
        return DoctorResult("gpu", "error", f"the kernel's trial failed: {cause}")
    failures = [f"{name}: {obstacle}" for name, obstacle in obstacles.items() if obstacle]
    if failures:
        text = f"no fingerprint kernel on {'; '.join(failures)}"
        return DoctorResult("gpu", "warning", text, _GPU_KERNEL_ADVICE)
    return DoctorResult(
        "gpu", "ok", f"the Triton kernel passed its trial on {', '.join(obstacles)}"
    )


def _check_kernel() -> DoctorResult:
    if variants := native.variants():
        fastest = variants[-1].name.lower()
        return DoctorResult("kernel", "ok", f"C ({fastest}) fingerprints CPU tensors")
    advice = ["Install gcc and reinstall ranktrace to get the C kernel, which is far faster."]
    return DoctorResult("kernel", "warning", "NumPy fingerprints CPU tensors", advice)


def _check_sandbox() -> DoctorResult:
    try:
        with confine([sys.executable], cwd=Path.cwd(), env=os.environ, writable=[]) as confined:
            status = "warning" if confined.caveats else "ok"
            text = f"{confined.method} protects your files from `trace replay`"
            return DoctorResult("sandbox", status, text, confined.caveats)
    except (SandboxUnavailable, OSError) as reason:
        advice = ["`trace replay` needs --unprotected here, and the script's writes are then real."]
        return DoctorResult("sandbox", "warning", f"none: {reason}", advice)


def _check_disk(folder: Path) -> DoctorResult:
    existing = Path(os.path.realpath(folder))
    while not os.path.exists(existing):
        existing = existing.parent
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        advice = ["Record elsewhere, with `trace record -o RUN`."]
        return DoctorResult("disk", "error", f"cannot write to {folder}: {error.strerror}", advice)

    free = shutil.disk_usage(existing).free
    file_system = _file_system_type(existing)
    limit = format_size(parse_settings(free_bytes=free).max_size)
    text = f"{folder} ({file_system}) has {format_size(free)} free; a run may take {limit} of it"
    text += ", and its snapshots half of the rest"
    advice = []
    if free < _LOW_FREE_BYTES:
        advice.append("That is little, so old detail will be dropped early.")
    if _NETWORK_FILE_SYSTEM.match(file_system):
        advice.append("Ranks write as they go. If this file system stalls, prefer a local disk.")
    return DoctorResult("disk", "warning" if advice else "ok", text, advice)


def _file_system_type(path: Path) -> str:
    """Return the type of the innermost mount above `path`. At one place, the latest counts."""
    all_mounts = psutil.disk_partitions(all=True)
    mounts = [mount for mount in all_mounts if path.is_relative_to(mount.mountpoint)]
    if not mounts:
        return "unknown"
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype


def _check_settings() -> DoctorResult:
    try:
        load_config()
    except TraceError as error:
        return DoctorResult("settings", "error", str(error))
    return DoctorResult(
        "settings", "ok", "no mistake in trace.toml or [tool.trace], if you have one"
    )
