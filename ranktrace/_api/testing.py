"""What the pytest fixture `training_trace` gives a test."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import pytest

from ranktrace import record
from ranktrace._api.answers import check, diff
from ranktrace._api.run import PathLike, Run, TraceError, open_run
from ranktrace._tracer.format import run_folder as layout

_SHOWN_OUTPUT = 4000  # characters


class TrainingTrace:
    """Each assertion is about the latest recording."""

    def __init__(self, folder: Path, update: bool = False) -> None:
        self._folder, self._update = folder, update
        self._recordings = 0
        self._run: Run | None = None

    @property
    def run(self) -> Run:
        __tracebackhide__ = True
        if self._run is None:
            _fail("no recording has ended yet; use record() or record_script() first")
        return self._run

    @contextlib.contextmanager
    def record(self, **options: Any) -> Iterator[None]:
        """Record the block, in this process. The options are those of `ranktrace.record`."""
        options.setdefault("snapshot_every", 0)
        with record(self._next(), **options) as path:
            yield
        self._open(path)

    def record_script(
        self,
        script: PathLike,
        *arguments: object,
        ranks: int | None = None,
        options: Iterable[str] = (),
        timeout: float = 600,
    ) -> None:
        """Run `trace record [OPTIONS] [-n RANKS] SCRIPT ARGUMENTS`, which must succeed."""
        __tracebackhide__ = True
        path = self._next()
        words = ["-o", path, "--snapshot-every", 0, *options, *(["-n", ranks] if ranks else [])]
        command = [sys.executable, "-P", "-m", "ranktrace", "record", *words, script, *arguments]
        status, output = _run([*map(str, command)], timeout)
        print(output, end="")
        if status != 0:
            ending = f"took over {timeout:g} s" if status is None else f"ended with status {status}"
            _fail(f"{script} {ending}:\n{output[-_SHOWN_OUTPUT:]}")
        self._open(path)

    def assert_no_findings(self, **options: Any) -> None:
        """No warning and no error in any attempt. The options are those of `ranktrace.check`."""
        __tracebackhide__ = True
        with _failing():
            verdict = check(self._whole_run(), **options)
        if not verdict.ok:
            _fail(str(verdict))
        if verdict.warnings:  # of another attempt
            _fail(f"the trace in {self.run.path} is incomplete: {'; '.join(verdict.warnings)}")

    def assert_matches(self, stored: PathLike, **options: Any) -> None:
        """Equal to the run in that folder, which `pytest --ranktrace-update` writes.

        The options are those of `ranktrace.diff`.
        """
        __tracebackhide__ = True
        run, folder = self._whole_run(), Path(stored)
        if self._update:
            return _store(run.path, folder)
        if not folder.exists():
            _fail(f"there is no stored run {folder}; make it with `pytest --ranktrace-update`")
        with _failing():
            expected = open_run(folder)
            comparison = diff(run, expected, **options)
        advice = "If that change is meant, run `pytest --ranktrace-update`."
        if not comparison.equal:
            _fail(f"{comparison}\n{advice}")
        if run.step_count != expected.step_count:
            _fail(f"{run.step_count} steps ran, and {folder} has {expected.step_count}.\n{advice}")
        return None

    def _next(self) -> Path:
        self._run = None
        self._recordings += 1
        return self._folder / f"run{self._recordings}"

    def _open(self, path: Path) -> None:
        __tracebackhide__ = True
        if not layout.is_run(path):
            _fail("nothing was recorded, since no model was called")
        with _failing():
            self._run = open_run(path)

    def _whole_run(self) -> Run:
        """Silence about nothing, or about a part, must not pass a test."""
        __tracebackhide__ = True
        if self.run.warnings:
            _fail(f"the trace in {self.run.path} is incomplete: {'; '.join(self.run.warnings)}")
        if not self.run.step_count:
            _fail(f"no training step ended in {self.run.path}, so there is nothing to judge")
        return self.run


def _run(command: list[str], timeout: float) -> tuple[int | None, str]:
    """The status is None if it had to be stopped."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            process.terminate()  # it passes that on to the ranks, and then names a hang
            process.wait()
        output.seek(0)
        return status, output.read()


def _store(run: Path, folder: Path) -> None:
    """Replaces the files of an earlier run, and no others."""
    __tracebackhide__ = True
    if folder.exists() and not (layout.is_run(folder) or (folder.is_dir() and _is_empty(folder))):
        _fail(f"{folder} is not a run, so it is not replaced")
    for file in layout.finished_files(folder):
        shutil.rmtree(layout.tensors_folder(file), ignore_errors=True)
        file.unlink()
    shutil.copytree(run, folder, dirs_exist_ok=True)


def _is_empty(folder: Path) -> bool:
    return not any(folder.iterdir())


@contextlib.contextmanager
def _failing() -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except TraceError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


def _fail(message: str) -> NoReturn:
    __tracebackhide__ = True
    raise AssertionError(message)
