"""What the JSON in a trace must look like, as types that msgspec checks.

They hold what readers rely on, so that a crafted file is refused with one clear line. Every key is
optional and unknown keys are fine, since other releases write other keys. Only validation.py
imports this file, and never inside training, where msgspec may be missing.
"""

import functools
from typing import Annotated, Any, TypedDict

import msgspec

from ranktrace._tracer.format.vocabulary import Note

_MOST_RANKS = 1 << 20  # readers make lists as long as the world size

_Rank = Annotated[int, msgspec.Meta(ge=0, lt=_MOST_RANKS)]
_WorldSize = Annotated[int, msgspec.Meta(ge=0, le=_MOST_RANKS)]
_Shape = list[Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]]
_Object = dict[Any, Any]


class _Layout(TypedDict, total=False):
    dtype: str
    shape: _Shape
    whole_shape: _Shape
    offsets: list[int]
    start: int
    encodes: _Shape
    auxiliary: bool


class _RankNote(TypedDict, total=False):
    rank: _Rank
    world_size: _WorldSize
    from_process_group: bool
    restarts: int


class _ProcessNote(TypedDict, total=False):
    host: str
    started: float
    versions: _Object
    environment: _Object


class _LaunchNote(TypedDict, total=False):
    id: str
    job: str
    host: str
    pid: int
    started: float
    command: list[str]
    cwd: str
    environment: _Object
    settings: _Object
    exit_status: int | None
    variables_version: int


class _GroupNote(TypedDict, total=False):
    ranks: list[_Rank]


class _PackedNote(TypedDict, total=False):
    left_out: list[str]
    warnings: list[str]
    damage: list[str]


class _SourceNote(TypedDict, total=False):
    text: str
    comments: _Object
    modified: float


class _IndexedTensor(TypedDict, total=False):
    name: str
    owner: str
    layout: _Layout
    dataset: str
    event: int


class _KeptIndex(TypedDict, total=False):
    tensors: list[_IndexedTensor]


class _SnapshotIndex(TypedDict, total=False):
    event: int
    weights: list[_IndexedTensor]
    buffers: list[_IndexedTensor]
    shared: dict[str, list[str]]  # the datasets in each shared file, by its name


class _MarkedTensor(_IndexedTensor, total=False):
    hash: int


class _MarkIndex(TypedDict, total=False):
    paths: list[str]
    time: float
    needs_environment: bool
    weights: list[_MarkedTensor]
    buffers: list[_MarkedTensor]


class _BlackBoxBatch(TypedDict, total=False):
    event: int
    role: str
    tensors: list[_IndexedTensor]


class _BlackBoxIndex(TypedDict, total=False):
    batches: list[_BlackBoxBatch]


_SCHEMAS: dict[str, Any] = {
    "ranks": list[_Rank],
    "stack": list[tuple[str, int | None, str]],  # file, line and function
    "layout": _Layout,
    "kept index": _KeptIndex,
    "snapshot index": _SnapshotIndex,
    "mark index": _MarkIndex,
    "blackbox index": _BlackBoxIndex,
    f"note {Note.RANK}": _RankNote,
    f"note {Note.PROCESS}": _ProcessNote,
    f"note {Note.LAUNCH}": _LaunchNote,
    f"note {Note.VERSIONS}": dict[str, str],
    f"note {Note.ALIVE}": float,
    f"note {Note.DROPPED}": _Object,
    f"note {Note.REPLAY}": _Object,
    f"note {Note.GROUP}": _GroupNote,
    f"note {Note.PACKED}": _PackedNote,
    f"note {Note.SOURCE}": _SourceNote,
    f"note {Note.LIBRARY}": _SourceNote,
}


def fits_schema(value: Any, schema: str) -> bool:
    """Return whether parsed JSON fits a schema. Any value fits a note that is not known here."""
    if schema.startswith("note ") and schema not in _SCHEMAS:
        return True
    try:
        msgspec.convert({"value": value}, _struct_for(schema))
    except (msgspec.ValidationError, UnicodeEncodeError):  # the second for a key that is no UTF-8
        return False
    return True


@functools.cache
def _struct_for(schema: str) -> type[msgspec.Struct]:
    """Wrap a schema in a Struct, since msgspec analyses any other type anew at each call."""
    return msgspec.defstruct("Checked", [("value", _SCHEMAS[schema])])
