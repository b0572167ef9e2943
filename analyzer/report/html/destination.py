"""Puts the page in its place whole or not at all, and never over a recording."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from tracer.format import folder as layout
from tracer.format.errors import TraceError


@contextmanager
def replacing(path: Path, run: Path) -> Iterator[TextIO]:
    """Open a draft first, so that a bad path is refused before a long run is read."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".report-{secrets.token_hex(8)}.tmp"
    try:
        if objection := _objection(target, run.resolve()):
            raise TraceError(f"cannot write {path}: {objection}")
        file = draft.open("x", encoding="utf-8")
        try:
            with file:
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise TraceError(f"cannot write {path}: {error.strerror or error}") from error


def _objection(target: Path, run: Path) -> str | None:
    if target.is_dir():
        return f"it is a folder; name a file, such as {target / 'report.html'}"
    if not target.parent.is_dir():
        return f"there is no folder {target.parent}"
    if target.exists() and not target.is_file():
        return "it is not a regular file"
    if _belongs_to_a_run(target, run):
        return "that name belongs to a recording; choose one that ends in .html"
    return None


def _belongs_to_a_run(target: Path, run: Path) -> bool:
    if layout.finished_place(target) or target.is_relative_to(run / layout.LIVE):
        return True
    return target.is_relative_to(run) and target.exists() and target.suffix != ".html"
