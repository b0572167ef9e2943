"""Reads a capsule's index, and refuses one that is malformed or refers to anything outside itself.

Afterwards every number in the index is known to name a row that exists, every view to lie inside
its storage, and every op to be an allowed one. Unknown keys are ignored, so that a later release
can add some.
"""

import dataclasses
import json
import re
from collections.abc import Sized
from typing import Any, TypeVar

import msgspec

from ranktrace._replay.capsule import allowed_ops
from ranktrace._replay.capsule.index import (
    ALIGNMENT,
    DTYPES,
    ENTRY_TYPES,
    MAX_DIMENSIONS,
    Blob,
    CapsuleIndex,
    IndexTables,
    LoadEntry,
    MalformedCapsule,
    MarkEntry,
    OpEntry,
    SkipEntry,
    TapeEntry,
    TapeStorage,
    TapeView,
    views_of,
)
from ranktrace._tracer.format.capsule_file import CapsuleFile
from ranktrace._tracer.format.fingerprint import FINGERPRINT

_Record = TypeVar("_Record")

# With `expand`'s repetitions, a view may be far larger than its storage, but not larger than this.
_MAX_VIEW_BYTES = 1 << 40
_MAX_NAME_LENGTH = 80
_INT64 = range(-(2**63), 2**63)
_DEVICE_TYPE = re.compile(r"[a-z]{1,16}")
_IMPOSSIBLE = "has the wrong type or an impossible value"


def read_capsule_index(file: CapsuleFile) -> CapsuleIndex:
    """Return a capsule's index. Raise MalformedCapsule unless it is sound."""
    index = _parse(file.read("index"))
    for key in ("step", "rank", "compiled_calls"):
        _check_int64(f"index.{key}", getattr(index, key))
    for number, site in enumerate(index.sites):
        _check_int64(f"index.sites[{number}]", *(frame.line for frame in site.stack))
    for number, storage in enumerate(index.storages):
        _check_storage(storage, number)
    for number, view in enumerate(index.views):
        _check_view(index, view, number)
    for number, entry in enumerate(index.entries):
        _check_entry(index, file, entry, number)
    if index.exception:
        _check_reference(index.exception.site, index.sites, "the exception", "site")
        _check_call_reference(index.exception.by, index, "the exception")
    return index


def _parse(text: bytearray) -> CapsuleIndex:
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError):
        raise MalformedCapsule("its index is not JSON") from None
    tables = _convert(stored, IndexTables, "index")
    if "entries" not in stored:
        raise MalformedCapsule("index is incomplete")
    # msgspec cannot choose among dataclasses, and its own structs cannot be used inside training.
    entries = []
    for number, entry in enumerate(_convert(stored["entries"], list[Any], "index.entries")):
        where = f"index.entries[{number}]"
        kind = entry.get("kind") if isinstance(entry, dict) else None
        if not isinstance(kind, str) or kind not in ENTRY_TYPES:
            raise MalformedCapsule(f"{where} is of no known kind")
        entries.append(_convert(entry, ENTRY_TYPES[kind], where))
    return CapsuleIndex(**vars(tables), entries=entries)


def _convert(value: Any, record_type: type[_Record], where: str) -> _Record:
    """Check a value's types. msgspec's own message may quote the capsule, so it is not shown."""
    try:
        return msgspec.convert(value, record_type)
    except msgspec.ValidationError as error:
        message = str(error)
    except UnicodeEncodeError:  # a lone surrogate, which JSON can hold and UTF-8 cannot
        raise MalformedCapsule(f"{where} {_IMPOSSIBLE}") from None
    _, has_path, path = message.rpartition(" - at `$")
    if has_path:
        where += path.removesuffix("`")
    if message.startswith("Object missing required field"):
        raise MalformedCapsule(f"{where} is incomplete")
    if message.startswith("Expected `object") and dataclasses.is_dataclass(record_type):
        raise MalformedCapsule(f"{where} is not an object")
    raise MalformedCapsule(f"{where} {_IMPOSSIBLE}")


def _check_int64(where: str, *numbers: int) -> None:
    """JSON's integers can be of any size, and torch's cannot."""
    if not all(number in _INT64 for number in numbers):
        raise MalformedCapsule(f"{where} {_IMPOSSIBLE}")


def _check_storage(storage: TapeStorage, number: int) -> None:
    _check_int64(f"index.storages[{number}]", storage.size)
    is_sound = storage.size >= 0 and storage.skew in range(ALIGNMENT)
    if not is_sound or not _DEVICE_TYPE.fullmatch(storage.device):
        raise MalformedCapsule(f"storage {number} has an impossible size or device")


def _check_view(index: CapsuleIndex, view: TapeView, number: int) -> None:
    _check_int64(f"index.views[{number}]", view.offset, *view.shape, *view.strides)
    where = f"view {number}"
    _check_reference(view.storage, index.storages, where, "storage")
    if view.dtype not in DTYPES:
        raise MalformedCapsule(f"{where} has an unknown dtype")
    is_sound = (
        len(view.shape) == len(view.strides)
        and len(view.shape) <= MAX_DIMENSIONS
        and all(each >= 0 for each in (view.offset, *view.shape, *view.strides))
        and view.offset % DTYPES[view.dtype] == 0
        and view.size <= _MAX_VIEW_BYTES
    )
    if not is_sound:
        raise MalformedCapsule(f"{where} has an impossible shape, stride or offset")
    if view.end > index.storages[view.storage].size:
        raise MalformedCapsule(f"{where} reaches beyond its storage")


def _check_entry(index: CapsuleIndex, file: CapsuleFile, entry: TapeEntry, number: int) -> None:
    where = f"entry {number}"
    for view in views_of(entry):
        _check_reference(view, index.views, where, "view")
    match entry:
        case LoadEntry():
            _check_blob(file, entry.blob, index.views[entry.view], where)
            _check_call_reference(entry.by, index, where)
        case MarkEntry():
            _check_fingerprint(file, entry.fingerprint, where)
        case SkipEntry():
            _check_int64(f"index.entries[{number}]", *entry.follows)
            _check_reference(entry.site, index.sites, where, "site")
        case OpEntry():
            _check_int64(f"index.entries[{number}]", *(o.position or 0 for o in entry.outputs))
            _check_op(index, file, entry, where)


def _check_op(index: CapsuleIndex, file: CapsuleFile, op: OpEntry, where: str) -> None:
    _check_reference(op.site, index.sites, where, "site")
    if not allowed_ops.is_allowed(op.name):
        name = op.name[:_MAX_NAME_LENGTH]
        raise MalformedCapsule(f"{where} calls {name!r}, which a capsule may not run")
    _check_reference(op.settings, index.settings, where, "group of settings")
    if op.generator is not None:
        _check_blob(file, op.generator, None, where)
    for output in op.outputs:
        if output.stand_in is not None:
            _check_blob(file, output.stand_in, index.views[output.view], where)
        _check_fingerprint(file, output.fingerprint, where)


def _check_blob(file: CapsuleFile, blob: Blob, view: TapeView | None, where: str) -> None:
    """`view` is what the blob fills, or None if it is a generator's state."""
    if blob.start < 0 or blob.size < 0 or blob.start + blob.size > file.size("data"):
        raise MalformedCapsule(f"{where} refers to data that the capsule lacks")
    if view is None and blob.deflated:
        raise MalformedCapsule(f"{where} has a compressed generator state")
    if view is not None and not blob.deflated and blob.size != view.unexpanded().size:
        raise MalformedCapsule(f"the data of {where} does not fit its view")


def _check_fingerprint(file: CapsuleFile, row: int | None, where: str) -> None:
    if row is not None:
        rows = range(file.size("fingerprints") // FINGERPRINT.itemsize)
        _check_reference(row, rows, where, "fingerprint")


def _check_reference(number: Any, table: Sized, where: str, noun: str) -> None:
    """`number` can be of any type, since an op's arguments have not been checked by msgspec."""
    if type(number) is not int or not 0 <= number < len(table):
        raise MalformedCapsule(f"{where} refers to a {noun} that does not exist")


def _check_call_reference(number: int | None, index: CapsuleIndex, where: str) -> None:
    if number is None:
        return
    _check_reference(number, index.entries, where, "call")
    if not isinstance(index.entries[number], OpEntry | SkipEntry):
        raise MalformedCapsule(f"{where} refers to a call that does not exist")
