"""The object behind the pytest fixture `training_trace`: records training, and asserts on it.

`__tracebackhide__` makes pytest show a failure at the user's line, and not in this file.
"""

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
from ranktrace._api.verifying import verify
from ranktrace._tracer.format import run_folder as layout

_MAX_OUTPUT_LENGTH = 4000  # the last characters of a failed script's output that are shown


class TrainingTrace:
    """Records training for one test. Each assertion is about the latest recording."""

    def __init__(self, folder: Path, update: bool = False) -> None:
        """Runs are recorded into `folder`. `update` is pytest's option --ranktrace-update."""
        self._folder = folder
        self._update = update
        self._recordings = 0
        self._run: Run | None = None

    @property
    def run(self) -> Run:
        """The latest recording."""
        __tracebackhide__ = True
        if self._run is None:
            _fail("no recording has ended yet; use record() or record_script() first")
        return self._run

    @contextlib.contextmanager
    def record(self, **options: Any) -> Iterator[None]:
        """Record the block, in this process. The options are those of `ranktrace.record`."""
        options.setdefault("snapshot_every", 0)
        with record(self._next_folder(), **options) as path:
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
        path = self._next_folder()
        words: list[object] = ["-o", path, "--snapshot-every", 0, *options]
        if ranks:
            words += ["-n", ranks]
        command = [sys.executable, "-P", "-m", "ranktrace", "record", *words, script, *arguments]
        status, output = _run_command([str(word) for word in command], timeout)
        print(output, end="")
        if status != 0:
            ending = f"took over {timeout:g} s" if status is None else f"ended with status {status}"
            _fail(f"{script} {ending}:\n{output[-_MAX_OUTPUT_LENGTH:]}")
        self._open(path)

    def assert_no_findings(self, **options: Any) -> None:
        """Fail on a warning or an error in any attempt. The options are those of `check`."""
        __tracebackhide__ = True
        with _fail_on_trace_error():
            verdict = check(self._complete_run(), **options)
        if not verdict.ok:
            _fail(str(verdict))
        if verdict.warnings:  # of another attempt
            _fail(f"the trace in {self.run.path} is incomplete: {'; '.join(verdict.warnings)}")

    def assert_verified(self, **options: Any) -> None:
        """Fail unless what `record_script` recorded passes `verify`, with these options."""
        __tracebackhide__ = True
        run = self._complete_run()
        with _fail_on_trace_error():
            verdict = verify(run, **options)
        if not verdict.ok:
            _fail(str(verdict))

    def verify_script(self, script: PathLike, *arguments: object, **options: Any) -> None:
        """Run `trace verify` on a script's first steps, with the options of `ranktrace.verify`."""
        __tracebackhide__ = True
        path = self._next_folder()
        with _fail_on_trace_error():
            verdict = verify(command=[script, *map(str, arguments)], output=path, **options)
        self._open(path)
        if not verdict.ok:
            _fail(str(verdict))

    def assert_matches(self, stored: PathLike, **options: Any) -> None:
        """Fail unless the run equals the one in `stored`, which `--ranktrace-update` writes.

        The options are those of `ranktrace.diff`.
        """
        __tracebackhide__ = True
        run = self._complete_run()
        folder = Path(stored)
        if self._update:
            _store(run.path, folder)
            return
        if not folder.exists():
            _fail(f"there is no stored run {folder}; make it with `pytest --ranktrace-update`")
        with _fail_on_trace_error():
            expected = open_run(folder)
            comparison = diff(run, expected, **options)
        advice = "If that change is meant, run `pytest --ranktrace-update`."
        if not comparison.equal:
            _fail(f"{comparison}\n{advice}")
        if run.step_count != expected.step_count:
            _fail(f"{run.step_count} steps ran, and {folder} has {expected.step_count}.\n{advice}")

    def _next_folder(self) -> Path:
        self._run = None
        self._recordings += 1
        return self._folder / f"run{self._recordings}"

    def _open(self, path: Path) -> None:
        __tracebackhide__ = True
        if not layout.is_run(path):
            _fail("nothing was recorded, since no model was called")
        with _fail_on_trace_error():
            self._run = open_run(path)

    def _complete_run(self) -> Run:
        """Return the latest run, and fail if it is empty or incomplete, which proves nothing."""
        __tracebackhide__ = True
        if self.run.warnings:
            _fail(f"the trace in {self.run.path} is incomplete: {'; '.join(self.run.warnings)}")
        if not self.run.step_count:
            _fail(f"no training step ended in {self.run.path}, so there is nothing to judge")
        return self.run


def _run_command(command: list[str], timeout: float) -> tuple[int | None, str]:
    """Return a command's exit status, or None if it timed out, and all its output."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            process.terminate()  # `trace record` forwards this, and then reports any hang
            process.wait()
        output.seek(0)
        return status, output.read()


def _store(run: Path, folder: Path) -> None:
    """Copy `run` into `folder`. This replaces the files of an earlier run, and no others."""
    __tracebackhide__ = True
    if folder.exists() and not layout.is_run(folder) and not _is_empty_folder(folder):
        _fail(f"{folder} is not a run, so it is not replaced")
    for file in layout.finished_files(folder):
        shutil.rmtree(layout.tensors_folder(file), ignore_errors=True)
        file.unlink()
    shutil.copytree(run, folder, dirs_exist_ok=True)


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


@contextlib.contextmanager
def _fail_on_trace_error() -> Iterator[None]:
    """Turn a `TraceError` into a test failure that shows only its message."""
    __tracebackhide__ = True
    try:
        yield
    except TraceError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


def _fail(message: str) -> NoReturn:
    __tracebackhide__ = True
    raise AssertionError(message)
