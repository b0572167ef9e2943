"""The package builds with and without a compiler, and finds its kernel wherever it is loaded."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]

PROBE = """
import sys
import numpy as np
sys.path.insert(0, sys.argv[1])
from ranktrace._tracer.fingerprint import native, reference
assert native.__file__.startswith(sys.argv[1])
values = np.array([3, 4, np.nan], dtype=np.float32)
if native.available():
    jobs = native.KernelJobs([(3, 0, *native.PLAIN_LAYOUT)], tiny=1)
    row = np.frombuffer(jobs.run([values.ctypes.data])[0], native.FINGERPRINT)[0]
else:
    row = reference.fingerprint(values)
assert (row["norm"], row["nonfinite"]) == (5, 1)
assert np.float32(1e-38) / np.float32(4) > 0, "flush-to-zero was turned on"
assert "torch" not in sys.modules
print(native.available())
"""


def build(kind, source, **environment):
    script = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=source,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    [product] = (source / "dist").iterdir()
    return product


def has_kernel(folder):
    command = [sys.executable, "-I", "-c", PROBE, folder]
    return {"True": True, "False": False}[subprocess.check_output(command, text=True).strip()]


def install(wheel, folder):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    built = shutil.ignore_patterns("*.so", "__pycache__")
    for name in ("ranktrace", "tracer", "analyzer", "replay"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=built)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def test_a_wheel_from_the_sdist_has_a_sound_kernel_even_under_fast_math(source, tmp_path):
    with tarfile.open(build("sdist", source)) as archive:
        archive.extractall(tmp_path / "sdist", filter="data")
    [unpacked] = (tmp_path / "sdist").iterdir()
    wheel = build("wheel", unpacked, CFLAGS="-Ofast -ffast-math")
    assert "-cp311-abi3-" in wheel.name
    installed = install(wheel, tmp_path / "installed")
    assert has_kernel(installed)
    assert [path.name for path in installed.iterdir() if path.suffix != ".dist-info"] == [
        "ranktrace"
    ]


def test_without_a_compiler_the_wheel_works_on_the_reference(source, tmp_path):
    wheel = build("wheel", source, CC=str(tmp_path / "no-compiler"))
    assert not has_kernel(install(wheel, tmp_path / "installed"))


def test_without_a_compiler_an_editable_install_works_on_the_reference(source, tmp_path):
    build("editable", source, CC=str(tmp_path / "no-compiler"))
    assert not has_kernel(source)


def test_a_library_that_does_not_load_is_passed_over(source):
    folder = source / "tracer" / "fingerprint"
    (folder / "_kernel.a.so").write_bytes(b"built for another machine")
    assert not has_kernel(source)
    built = next((ROOT / "tracer" / "fingerprint").glob("_kernel*.so"))
    shutil.copy(built, folder / "_kernel.cpython-399-x86_64-linux-gnu.so")
    assert has_kernel(source)
