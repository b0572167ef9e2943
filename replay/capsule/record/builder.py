"""Gathers a capsule's entries, tables, fingerprints and data in memory, and writes the file."""

import linecache
import os
import zlib
from collections.abc import Hashable
from pathlib import Path, PurePath
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ranktrace._replay.capsule.index import (
    Blob,
    CapsuleIndex,
    CapsuleOrigin,
    DataCause,
    LoadEntry,
    MarkEntry,
    OpOutput,
    TapedException,
    TapeEntry,
    TapeSite,
    TapeStorage,
    TapeView,
    as_stored,
)
from ranktrace._replay.capsule.record.mirror import StorageMirrors, is_plain_tensor
from ranktrace._replay.capsule.settings import describe_machine
from ranktrace._tracer.fingerprint.tensors import fingerprint
from ranktrace._tracer.format.capsule_file import write_capsule
from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.format.locations import Location, shown_stack
from ranktrace._tracer.format.writing.writer import to_json
from ranktrace._tracer.runtime.process.secrecy import without_secrets
from ranktrace._tracer.runtime.process.stacks import Stack, library_files, loop_lines

_Row = TypeVar("_Row", bound=Hashable)

# A storage is cut at a multiple of this, which keeps the alignment that any device needs.
_TRIM_ALIGNMENT = 512
_MAX_SOURCE_LINE_LENGTH = 300
# Dropout's masks shrink tenfold. Activations do not, and trying would take long. So data is
# compressed only if a sample of this size shrinks to under a half.
_COMPRESSION_SAMPLE_BYTES = 1 << 16


class _UniqueRows(Generic[_Row]):
    """A table in which equal rows are stored once."""

    def __init__(self) -> None:
        self.rows: dict[_Row, int] = {}

    def number(self, row: _Row) -> int:
        return self.rows.setdefault(row, len(self.rows))


class CapsuleBuilder:
    """A capsule that is being taped."""

    def __init__(self) -> None:
        self.mirrors = StorageMirrors()
        self.compiled_calls = 0
        self.exception: TapedException | None = None
        self._entries: list[TapeEntry] = []
        self._views: _UniqueRows[TapeView] = _UniqueRows()
        self._sites: _UniqueRows[tuple[str, str, Stack]] = _UniqueRows()
        self._settings: _UniqueRows[tuple[tuple[str, Any], ...]] = _UniqueRows()
        self._fingerprints: list[bytes] = []
        self._data: list[bytes] = []
        self._data_size = 0

    def add(self, entry: TapeEntry) -> int:
        """Append an entry to the tape, and return its number."""
        self._entries.append(entry)
        return len(self._entries) - 1

    def view_number(self, tensor: torch.Tensor) -> int:
        """Return the row of a tensor's view, which is added if it is new."""
        return self._views.number(self.mirrors.view_of(tensor))

    def site_number(self, module: str, node: str, stack: Stack) -> int:
        """Return the row of a place in the program, which is added if it is new."""
        return self._sites.number((module, node, stack))

    def settings_number(self, settings: dict[str, Any]) -> int:
        """Return the row of a group of settings, which is added if it is new."""
        return self._settings.number(tuple(settings.items()))

    def label(self, tensor: torch.Tensor, label: str) -> None:
        """Give the name under which a tensor is loaded, if it comes to be."""
        self.mirrors.of(tensor).labels[self.mirrors.view_of(tensor).offset] = label

    def ensure_values(self, tensor: torch.Tensor) -> None:
        """Store a tensor's values as data, unless the tape's run will have them at this point."""
        pair = self.mirrors.compare(tensor)
        if pair.is_equal():
            return
        pair.update_mirror()
        mirror = self.mirrors.of(tensor)
        view = self.mirrors.view_of(tensor)
        cause = mirror.cause
        if cause == DataCause.STATE and view in mirror.known_views:
            cause = DataCause.UNSEEN
        mirror.known_views.add(view)
        mirror.is_computed = False
        label = mirror.labels.get(view.offset, "")
        blob = self.add_blob(pair.mirrored)
        self.add(LoadEntry(self._views.number(view), blob, cause, label, mirror.skipped_writer))

    def add_output(
        self, tensor: torch.Tensor, position: int | None, *, is_scratch: bool, store_values: bool
    ) -> OpOutput:
        """Note that an op on the tape has just written this tensor, and take its fingerprint."""
        pair = self.mirrors.compare(tensor)
        pair.update_mirror()
        mirror = self.mirrors.of(tensor)
        if position is not None:  # a new storage, which only something unseen could change
            mirror.expect_data(DataCause.UNSEEN)
        mirror.known_views.add(self.mirrors.view_of(tensor))
        output = OpOutput(self.view_number(tensor), position)
        if is_scratch:
            return output
        row = _fingerprint_of(pair.actual)
        output.fingerprint = self._add_fingerprint(row)
        if row["nonfinite"]:
            mirror.non_finite_view = output.view
        if store_values:
            output.stand_in = self.add_blob(pair.mirrored, may_compress=True)
        return output

    def add_mark(
        self, role: str, name: str, tensor: torch.Tensor, *, only_if_non_finite: bool
    ) -> None:
        """Name a result of the step. It is compared only if ops on the tape have computed it."""
        mark = MarkEntry(role, name)
        if is_plain_tensor(tensor):
            pair = self.mirrors.compare(tensor)
            row = _fingerprint_of(pair.actual)
            mark.spoilt = bool(row["nonfinite"])
            if not only_if_non_finite and self.mirrors.of(tensor).is_computed and pair.is_equal():
                mark.view = self.view_number(tensor)
                mark.fingerprint = self._add_fingerprint(row)
            elif mark.spoilt:
                self.ensure_values(tensor)
                mark.view = self.view_number(tensor)
        if mark.spoilt or not only_if_non_finite:
            self.add(mark)

    def add_blob(self, elements: NDArray[Any], *, may_compress: bool = False) -> Blob:
        """Append an array's bytes to the capsule's data, and return where they lie."""
        data = elements.tobytes()
        is_deflated = may_compress and _compresses_well(data)
        if is_deflated:
            data = zlib.compress(data, 1)
        blob = Blob(self._data_size, len(data), is_deflated)
        self._data.append(data)
        self._data_size += len(data)
        return blob

    def write(self, path: Path, origin: CapsuleOrigin) -> None:
        """Write the capsule's file."""
        views = self._trimmed_views()
        sources: dict[str, dict[str, str]] = {}
        sites = self._sites_with_sources(PurePath(origin.cwd or os.getcwd()), sources)
        accelerators = [each.device for each in self.mirrors.places if each.device.type != "cpu"]
        index = CapsuleIndex(
            step=origin.step,
            rank=origin.rank,
            run=origin.run,
            command=origin.command,
            machine=describe_machine(accelerators[0] if accelerators else torch.device("cpu")),
            storages=self._storages_for(views),
            views=views,
            sites=sites,
            sources=sources,
            settings=[dict(pairs) for pairs in self._settings.rows],
            entries=self._entries,
            compiled_calls=self.compiled_calls,
            exception=self.exception,
        )
        fingerprints = np.frombuffer(b"".join(self._fingerprints), FINGERPRINT)
        write_capsule(path, to_json(as_stored(index)).encode(), fingerprints, self._data)

    def _add_fingerprint(self, row: np.void) -> int:
        self._fingerprints.append(row.tobytes())
        return len(self._fingerprints) - 1

    def _trimmed_views(self) -> list[TapeView]:
        """Return the views as they lie once each storage's unused beginning is cut off."""
        starts: dict[int, int] = {}
        for view in self._views.rows:
            if view.size:
                start = view.offset - view.offset % _TRIM_ALIGNMENT
                starts[view.storage] = min(start, starts.get(view.storage, start))
        trimmed = []
        for view in self._views.rows:
            offset = view.offset - starts[view.storage] if view.size else 0
            trimmed.append(view._replace(offset=offset))
        return trimmed

    def _storages_for(self, views: list[TapeView]) -> list[TapeStorage]:
        """Return the storages, each just large enough for its views."""
        sizes = [0] * len(self.mirrors.places)
        for view in views:
            sizes[view.storage] = max(sizes[view.storage], view.end)
        pairs = zip(self.mirrors.places, sizes, strict=True)
        return [TapeStorage(place.device.type, size, place.skew) for place, size in pairs]

    def _sites_with_sources(
        self, folder: PurePath, sources: dict[str, dict[str, str]]
    ) -> list[TapeSite]:
        """Return the sites, with paths relative to `folder`, and add their lines to `sources`."""

        def locate(frame: Location) -> Location:
            path = PurePath(frame.file)
            name = str(path.relative_to(folder) if path.is_relative_to(folder) else path)
            line = frame.line or 0  # a frame between two lines has none
            text = without_secrets(linecache.getline(frame.file, line).strip())
            sources.setdefault(name, {})[str(line)] = text[:_MAX_SOURCE_LINE_LENGTH]
            return Location(name, line, frame.function)

        sites = []
        for module, node, stack in self._sites.rows:
            frames = shown_stack(stack, library_files, loop_lines)
            sites.append(TapeSite(module, node, tuple(map(locate, frames))))
        return sites


def _compresses_well(data: bytes) -> bool:
    sample = data[:_COMPRESSION_SAMPLE_BYTES]
    return len(zlib.compress(sample, 1)) < len(sample) / 2


def _fingerprint_of(on_host: torch.Tensor) -> np.void:
    row: np.void = fingerprint([on_host]).result()[0]
    return row
