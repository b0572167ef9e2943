"""Reads a capsule's index, and refuses one that refers to anything outside the capsule."""

import json
import re
from collections.abc import Sized
from typing import Any

from ranktrace._replay.capsule.allowed_ops import is_allowed
from ranktrace._replay.capsule.index import (
    ALIGNMENT,
    DTYPES,
    MOST_DIMENSIONS,
    Blob,
    Entry,
    Index,
    Load,
    Mark,
    Op,
    Skip,
    View,
    views_of,
)
from ranktrace._replay.capsule.typed import Malformed, from_plain
from ranktrace._tracer.format.capsule_file import CapsuleFile
from ranktrace._tracer.format.fingerprint import FINGERPRINT

_LARGEST_VIEW = 1 << 40  # in bytes, with its repetitions
_DEVICE_TYPE = re.compile(r"[a-z]{1,16}")


def read_index(file: CapsuleFile) -> Index:
    try:
        plain = json.loads(file.read("index"))
    except (ValueError, RecursionError):
        raise Malformed("its index is not JSON") from None
    index = from_plain(Index, plain, "index")
    for number, (device, size, skew) in enumerate(index.storages):
        if size < 0 or skew not in range(ALIGNMENT) or not _DEVICE_TYPE.fullmatch(device):
            raise Malformed(f"storage {number} has an impossible size or device")
    for number, view in enumerate(index.views):
        _check_view(index, view, f"view {number}")
    for number, entry in enumerate(index.entries):
        _check_entry(index, file, entry, f"entry {number}")
    if ending := index.exception:
        _refer(ending.site, index.sites, "the exception", "site")
        _refer_to_op(ending.by, index, "the exception")
    return index


def _check_view(index: Index, view: View, where: str) -> None:
    _refer(view.storage, index.storages, where, "storage")
    if view.dtype not in DTYPES:
        raise Malformed(f"{where} has an unknown dtype")
    if (
        not len(view.shape) == len(view.strides) <= MOST_DIMENSIONS
        or min(0, view.offset, *view.shape, *view.strides) < 0
        or view.offset % DTYPES[view.dtype]
        or view.size > _LARGEST_VIEW
    ):
        raise Malformed(f"{where} has an impossible shape, stride or offset")
    if view.end > index.storages[view.storage].size:
        raise Malformed(f"{where} reaches beyond its storage")


def _check_entry(index: Index, file: CapsuleFile, entry: Entry, where: str) -> None:
    rows = range(file.size("fingerprints") // FINGERPRINT.itemsize)
    for view in views_of(entry):
        _refer(view, index.views, where, "view")
    if isinstance(entry, Op | Skip):
        _refer(entry.site, index.sites, where, "site")
    if isinstance(entry, Load):
        _check_blob(file, entry.blob, index.views[entry.view], where)
        _refer_to_op(entry.by, index, where)
    elif isinstance(entry, Mark) and entry.fingerprint is not None:
        _refer(entry.fingerprint, rows, where, "fingerprint")
    elif isinstance(entry, Op):
        if not is_allowed(entry.name):
            raise Malformed(f"{where} calls {entry.name[:80]!r}, which a capsule may not run")
        _refer(entry.settings, index.settings, where, "group of settings")
        _check_blob(file, entry.generator, None, where)
        for output in entry.outputs:
            _check_blob(file, output.stand_in, index.views[output.view], where)
            if output.fingerprint is not None:
                _refer(output.fingerprint, rows, where, "fingerprint")


def _check_blob(file: CapsuleFile, blob: Blob | None, view: View | None, where: str) -> None:
    if blob is None:
        return
    if not 0 <= blob.start <= blob.start + blob.size <= file.size("data"):
        raise Malformed(f"{where} refers to data that the capsule lacks")
    if view is None and blob.deflated:
        raise Malformed(f"{where} has a compressed generator state")
    if view is not None and not blob.deflated and blob.size != view.unexpanded().size:
        raise Malformed(f"the data of {where} does not fit its view")


def _refer(number: Any, table: Sized, where: str, noun: str) -> None:
    if type(number) is not int or not 0 <= number < len(table):
        raise Malformed(f"{where} refers to a {noun} that does not exist")


def _refer_to_op(number: int | None, index: Index, where: str) -> None:
    if number is not None:
        _refer(number, index.entries, where, "call")
        if not isinstance(index.entries[number], Op | Skip):
            raise Malformed(f"{where} refers to a call that does not exist")
