"""Each test gets a folder of user files, and confines commands as one kind of machine would."""

import ctypes
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.commands import ROOT

NOBODY = 65534
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
WITHOUT_SYS_ADMIN = ["setpriv", "--bounding-set=-sys_admin"]
PREFIXES = {"nobody": AS_NOBODY, "read-only": AS_NOBODY, "container-root": WITHOUT_SYS_ADMIN}
REFUSED = {
    "landlock": ["unshare"],
    "read-only": ["mount_setattr", "landlock"],
    "neither": ["unshare", "landlock"],
}
METHODS = {"landlock": "landlock", "read-only": "read-only", "neither": None}


@cache
def succeeds(*command):
    return (
        bool(shutil.which(command[0]))
        and not subprocess.run(command, capture_output=True).returncode
    )


def python_for_nobody():
    for python in (sys.executable, "/usr/bin/python3"):
        check = "import sqlite3, sys; assert sys.version_info >= (3, 11)"
        if succeeds(*AS_NOBODY, "env", python, "-I", "-c", check):
            return python
    return pytest.skip("needs root, and a Python that the user nobody can run")


class Machine:
    """Kinds: overlay (as whoever runs the tests), nobody, container-root, landlock, neither, and
    read-only, which is the user nobody on a kernel with neither overlays nor Landlock.
    """

    def __init__(self, kind, folder):
        self.kind, self.folder = kind, folder
        self.is_nobody = kind in ("nobody", "read-only")
        self.python = python_for_nobody() if self.is_nobody else sys.executable
        self.prefix = PREFIXES.get(kind, [])
        self.refused = list(REFUSED.get(kind, []))
        self.method = METHODS.get(kind, "overlay")
        self.not_overlaid = []
        has_namespaces = self.method in ("overlay", "read-only")
        if has_namespaces and not succeeds(*self.prefix, "unshare", "-Urmn", "true"):
            pytest.skip("user namespaces are not allowed here")
        if kind == "container-root" and os.geteuid() != 0:
            pytest.skip("needs root")
        self.landlock_abi = ctypes.CDLL(None).syscall(444, None, ctypes.c_long(0), 1)
        if kind == "landlock" and self.landlock_abi < 3:
            pytest.skip("needs the Landlock of Linux 6.2")

        # Copies, because the checkout may be closed to nobody.
        self.programs = shutil.copytree(Path(__file__).parent / "programs", folder / "programs")
        package = self.programs / "site" / "ranktrace"
        shutil.copytree(ROOT / "replay" / "sandbox", package / "_replay" / "sandbox")
        for name in ("__init__.py", "_location.py"):
            shutil.copy(ROOT / "ranktrace" / name, package)
        self.temp = self.make_folder("temp, a:b")
        self.project = self.make_project("my project, v2:final")

    def make_folder(self, name):
        (self.folder / name).mkdir(parents=True)
        return self.give_to_user(self.folder / name)

    def make_project(self, name):
        project = self.make_folder(name)
        shards = ["checkpoint-1/shards/0.bin", "checkpoint-2/shards/0.bin"]
        for file in ("train.log", "last.pt", "config.json", "data/a.txt", *shards):
            (project / file).parent.mkdir(parents=True, exist_ok=True)
            (project / file).write_text(f"old {file}")
        (project / "latest").symlink_to("checkpoint-2")
        with closing(sqlite3.connect(project / "metrics.db")) as database:
            database.executescript("pragma synchronous = off; create table loss as select 1")
        return self.give_to_user(project)

    def give_to_user(self, folder):
        if self.is_nobody:
            for path in (folder, *folder.rglob("*")):
                os.lchown(path, NOBODY, NOBODY)
        return folder

    @property
    def env(self):
        site = str(self.programs / "site")
        return {"PATH": os.environ["PATH"], "PYTHONPATH": site, "TMPDIR": str(self.temp)}

    def run(
        self,
        *command,
        cwd=None,
        env=None,
        writable=(),
        network=False,
        wrapper=(),
        hidden=(),
        replaced=(),
        shared=None,
    ):
        request = {
            "command": command,
            "cwd": cwd or self.project,
            "env": self.env | (env or {}),
            "writable": writable,
            "network": network,
            "refused": self.refused,
            "not_overlaid": self.not_overlaid,
            "shared": shared,
            "hidden": hidden,
            "replaced": dict(replaced),
        }
        driver = [self.python, self.programs / "driver.py", json.dumps(request, default=str)]
        output = subprocess.check_output([*wrapper, *self.prefix, *driver], env=self.env)
        result = SimpleNamespace(**json.loads(output))
        assert result.method == self.method, result
        assert not list(self.temp.glob("ranktrace-*")), "scratch data was left behind"
        return result

    def output(self, *command, **options):
        result = self.run(*command, **options)
        assert result.status == 0, result.stderr
        return result.stdout

    @staticmethod
    def state(folder):
        return {
            path: (path.is_file() and path.read_bytes(), status.st_mode, status.st_mtime_ns)
            for path in (folder, *folder.rglob("*"))
            for status in [path.lstat()]
        }


@pytest.fixture
def machine(request):
    # Not tmp_path, which only its owner can enter.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Machine(request.param, Path(folder).resolve())
