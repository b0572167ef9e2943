"""Writes a report, an export or an archive whole or not at all, and never over a recording."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from ranktrace._tracer.format import run_folder as layout
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.filesystem.permissions import EVERYONE, mode_for_traces


@contextlib.contextmanager
def atomic_output(
    path: Path, run: Path, example: str, *, others: Sequence[Path] = (), mode: int = EVERYONE
) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` when the block ends without an exception.

    Enter the block before reading a long run, so that a bad path is refused at once. `example` is
    a usual name for such a file, for use in messages. The file gets no more permissions than
    `mode`, than the traces of `run`, or than those of the `others` runs that it quotes.
    """
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{Path(example).stem}-{secrets.token_hex(8)}.tmp"
    try:
        if problem := _problem_with(target, run.resolve(), Path(example)):
            raise TraceError(f"cannot write {path}: {problem}")
        for quoted in (run, *others):
            traces = [quoted] if quoted.is_file() else layout.finished_files(quoted)
            mode &= mode_for_traces([*traces, *layout.segment_folders(quoted)], target.parent)
        file = open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        try:
            with file:
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise TraceError(f"cannot write {path}: {error.strerror or error}") from error


def _problem_with(target: Path, run: Path, example: Path) -> str | None:
    """Return why `target` must not be written, or None if it may be."""
    if target.is_dir():
        return f"it is a folder; name a file, such as {target / example}"
    if not target.parent.is_dir():
        return f"there is no folder {target.parent}"
    if target.exists() and not target.is_file():
        return "it is not a regular file"
    if _belongs_to_a_run(target, run, example.suffix):
        return f"that name belongs to a recording; choose one that ends in {example.suffix}"
    return None


def _belongs_to_a_run(target: Path, run: Path, suffix: str) -> bool:
    """Return whether `target` is named like a file of any run, or is a file of this one.

    A file with the output's own `suffix` inside the run is an earlier output, and may be replaced.
    """
    if layout.finished_place(target) or target.is_relative_to(run / layout.LIVE):
        return True
    if target.suffix == ".h5" and target.parent.suffix == f".{layout.TENSORS}":
        return True
    return target.is_relative_to(run) and target.exists() and target.suffix != suffix
