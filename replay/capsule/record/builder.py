"""A capsule in the making: its tables, its data, and the mirrors that say what data it needs."""

import linecache
import zlib
from collections.abc import Hashable
from pathlib import Path, PurePath
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ranktrace._replay.capsule.index import (
    Blob,
    Cause,
    Entry,
    Index,
    Load,
    Mark,
    Output,
    Site,
    Storage,
    Uncaught,
    View,
)
from ranktrace._replay.capsule.record.mirror import Mirrors, is_plain
from ranktrace._replay.capsule.settings import describe_machine
from ranktrace._replay.capsule.typed import to_plain
from ranktrace._tracer.fingerprint.host import borrow
from ranktrace._tracer.fingerprint.tensors import fingerprint
from ranktrace._tracer.format.capsule_file import write_capsule
from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.format.locations import Location, shown_stack
from ranktrace._tracer.format.writing.writer import to_json
from ranktrace._tracer.runtime.process.secrecy import without_secrets
from ranktrace._tracer.runtime.process.stacks import Stack, library_files, loop_lines

Row = TypeVar("Row", bound=Hashable)

_TRIMMED_TO = 512  # a multiple of what any device aligns to
_LONGEST_LINE = 300
_SAMPLE_BYTES = 1 << 16


class Table(Generic[Row]):
    """Equal rows are stored once."""

    def __init__(self) -> None:
        self.rows: dict[Row, int] = {}

    def number(self, row: Row) -> int:
        return self.rows.setdefault(row, len(self.rows))


class Draft:
    def __init__(self) -> None:
        self.mirrors = Mirrors()
        self.entries: list[Entry] = []
        self.sites: Table[tuple[str, str, Stack]] = Table()
        self.settings: Table[tuple[tuple[str, Any], ...]] = Table()
        self.compiled_calls = 0
        self.exception: Uncaught | None = None
        self._views: Table[View] = Table()
        self._fingerprints: list[bytes] = []
        self._data: list[Any] = []
        self._data_size = 0

    def add(self, entry: Entry) -> int:
        self.entries.append(entry)
        return len(self.entries) - 1

    def view(self, tensor: torch.Tensor) -> int:
        return self._views.number(self.mirrors.view_of(tensor))

    def admit(self, tensor: torch.Tensor) -> None:
        """See to it that the tape's run finds these values in this tensor."""
        copy, actual = self.mirrors.both(tensor)
        if np.array_equal(copy, borrow(actual)):
            return
        copy[...] = borrow(actual)
        mirror, view = self.mirrors.of(tensor), self.mirrors.view_of(tensor)
        cause = mirror.cause
        if cause == Cause.STATE and view in mirror.loaded:
            cause = Cause.UNSEEN
        mirror.loaded.add(view)
        mirror.is_computed = False
        name = mirror.names.get(view.offset, "")
        self.add(Load(self._views.number(view), self.blob(copy), cause, name, mirror.by))

    def output(
        self, tensor: torch.Tensor, position: int | None, *, checked: bool, stored: bool
    ) -> Output:
        """An op on the tape has just written this tensor."""
        copy, actual = self.mirrors.both(tensor)
        copy[...] = borrow(actual)
        mirror = self.mirrors.of(tensor)
        if position is not None:
            mirror.blame(Cause.UNSEEN)
        mirror.loaded.add(self.mirrors.view_of(tensor))
        row = self._keep(taken := _fingerprint(actual)) if checked else None
        if checked and taken["nonfinite"]:
            mirror.spoilt = self.view(tensor)
        stand_in = self.blob(copy, deflate=True) if stored and checked else None
        return Output(self.view(tensor), position, row, stand_in)

    def name(self, tensor: torch.Tensor, name: str) -> None:
        self.mirrors.of(tensor).names[self.mirrors.view_of(tensor).offset] = name

    def mark(self, role: str, name: str, tensor: torch.Tensor, *, if_spoilt: bool) -> None:
        mark = Mark(role, name)
        if is_plain(tensor):
            copy, actual = self.mirrors.both(tensor)
            taken = _fingerprint(actual)
            mark.spoilt = bool(taken["nonfinite"])
            is_computed = self.mirrors.of(tensor).is_computed and not if_spoilt
            if is_computed and np.array_equal(copy, borrow(actual)):
                mark.view, mark.fingerprint = self.view(tensor), self._keep(taken)
            elif mark.spoilt:
                self.admit(tensor)
                mark.view = self.view(tensor)
        if mark.spoilt or not if_spoilt:
            self.add(mark)

    def blob(self, elements: NDArray[Any], *, deflate: bool = False) -> Blob:
        data = elements.tobytes()
        # Dropout's masks shrink tenfold. Activations do not, and trying would take long.
        sample = data[:_SAMPLE_BYTES] if deflate else b""
        if deflate := bool(sample) and len(zlib.compress(sample, 1)) < len(sample) / 2:
            data = zlib.compress(data, 1)
        self._data.append(data)
        self._data_size += len(data)
        return Blob(self._data_size - len(data), len(data), deflate)

    def write(self, path: Path, facts: dict[str, Any], folder: PurePath) -> None:
        """Files below `folder` are named relative to it."""
        storages, views = self._trimmed()
        sites, sources = self._located(folder)
        devices = (device for device, _ in self.mirrors.places if device.type != "cpu")
        index = Index(
            step=int(facts["step"]),
            rank=int(facts["rank"]),
            run=str(facts.get("run", "")),
            command=str(facts.get("command", "")),
            machine=describe_machine(next(devices, torch.device("cpu"))),
            storages=storages,
            views=views,
            sites=sites,
            sources=sources,
            settings=[dict(pairs) for pairs in self.settings.rows],
            entries=self.entries,
            compiled_calls=self.compiled_calls,
            exception=self.exception,
        )
        fingerprints = np.frombuffer(b"".join(self._fingerprints), FINGERPRINT)
        write_capsule(path, to_json(to_plain(index)).encode(), fingerprints, self._data)

    def _keep(self, taken: np.void) -> int:
        self._fingerprints.append(taken.tobytes())
        return len(self._fingerprints) - 1

    def _trimmed(self) -> tuple[list[Storage], list[View]]:
        """Each storage keeps only the stretch that its views reach."""
        starts: dict[int, int] = {}
        for view in filter(lambda view: view.size, self._views.rows):
            start = view.offset - view.offset % _TRIMMED_TO
            starts[view.storage] = min(start, starts.get(view.storage, start))
        views = [
            view._replace(offset=view.offset - starts[view.storage] if view.size else 0)
            for view in self._views.rows
        ]
        sizes = [0] * len(self.mirrors.places)
        for view in views:
            sizes[view.storage] = max(sizes[view.storage], view.end)
        pairs = zip(self.mirrors.places, sizes, strict=True)
        return [Storage(device.type, size, skew) for (device, skew), size in pairs], views

    def _located(self, folder: PurePath) -> tuple[list[Site], dict[str, dict[str, str]]]:
        sources: dict[str, dict[str, str]] = {}

        def locate(file: str, line: int, function: str) -> Location:
            path, line = PurePath(file), line or 0  # a frame between two lines has none
            short = str(path.relative_to(folder) if path.is_relative_to(folder) else path)
            text = without_secrets(linecache.getline(file, line).strip())[:_LONGEST_LINE]
            sources.setdefault(short, {})[str(line)] = text
            return Location(short, line, function)

        return [
            Site(
                module,
                node,
                tuple(locate(*frame) for frame in shown_stack(stack, library_files, loop_lines)),
            )
            for module, node, stack in self.sites.rows
        ], sources


def _fingerprint(on_host: torch.Tensor) -> np.void:
    taken: np.void = fingerprint([on_host]).result()[0]
    return taken
