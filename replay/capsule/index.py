"""The index of a capsule: the tape of entries, and the tables that they refer to by number.

The field names, and the order of the named tuples' fields, are the capsule format, which
docs/capsule.md describes. This file does not import torch.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from ranktrace._tracer.format.locations import Location
from ranktrace._tracer.format.vocabulary import Role

# The bytes of one element, for each dtype that a tape can hold.
DTYPES = {
    **dict.fromkeys(["bool", "uint8", "int8", "float8_e4m3fn", "float8_e5m2"], 1),
    **dict.fromkeys(["uint16", "int16", "float16", "bfloat16"], 2),
    **dict.fromkeys(["uint32", "int32", "float32"], 4),
    **dict.fromkeys(["uint64", "int64", "float64", "complex64"], 8),
    "complex128": 16,
}
MAX_DIMENSIONS = 32
# A CPU kernel's rounding can depend on its tensors' addresses modulo this, so those are kept.
ALIGNMENT = 64
# The role of the `MarkEntry` that is made when the recorder reads tensors in each of these roles.
MARK_ROLES = {
    Role.LOSS: "loss",
    Role.GRADIENT: "gradient",
    Role.APPLIED_GRADIENT: "applied_gradient",
    Role.UPDATED_WEIGHT: "weight",
    Role.UPDATED_BUFFER: "buffer",
}


class MalformedCapsule(Exception):
    """A capsule breaks the format. The message can follow "... is not a valid capsule:"."""


@dataclass(frozen=True)
class CapsuleOrigin:
    """Where a capsule comes from. Only the `trace` process knows this, and tells the agent."""

    step: int
    rank: int
    run: str = ""
    command: str = ""
    cwd: str = ""  # source files are named relative to it; empty for the current folder


class TapeStorage(NamedTuple):
    """A block of memory. It holds zeros until an entry writes to it."""

    device: str  # the type alone, such as "cuda"
    size: int  # in bytes
    skew: int = 0  # its address modulo ALIGNMENT


class TapeView(NamedTuple):
    """A tensor, as a strided view of a storage."""

    storage: int
    dtype: str
    offset: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements

    @property
    def end(self) -> int:
        """The offset after its last byte."""
        if 0 in self.shape:
            return self.offset
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + (last + 1) * DTYPES[self.dtype]

    @property
    def size(self) -> int:
        """The bytes of all its elements."""
        return math.prod(self.shape) * DTYPES[self.dtype]

    def unexpanded(self) -> "TapeView":
        """Return the view without the repetitions that `expand` makes."""
        return self._replace(shape=unexpanded_shape(self.shape, self.strides))


class Blob(NamedTuple):
    """A range of bytes in the capsule's dataset `data`."""

    start: int
    size: int
    deflated: bool = False


class TapeSite(NamedTuple):
    """The place in the program that called an op."""

    module: str
    node: str  # the autograd node; empty outside backward
    stack: tuple[Location, ...]  # for a backward op, that of its forward op


class DataCause(StrEnum):
    """Why values are stored as data, and are not computed by an op on the tape."""

    STATE = "state"  # the tape had not seen their storage before
    UNSEEN = "unseen"  # they were written past torch's dispatcher
    COLLECTIVE = "collective"
    NOT_ALLOWED = "not-allowed"
    NOT_ENCODABLE = "not-encodable"
    LOOKUP = "lookup"  # they are a few rows of a large table, such as a dataset
    RACE = "race"  # a collective was writing an input while the op ran


@dataclass
class LoadEntry:
    """Writes stored values into a view, in row-major order."""

    view: int
    blob: Blob
    cause: DataCause
    name: str = ""  # such as "weight head.bias"
    by: int | None = None  # the entry that computed the values


@dataclass
class OpOutput:
    """A tensor that an op returns or writes."""

    view: int
    position: int | None = None  # among the tensors returned; None if it is an argument
    fingerprint: int | None = None  # a row of the dataset; None for a kernel's scratch memory
    stand_in: Blob | None = None  # its values, for a device that cannot compute them


@dataclass
class OpEntry:
    """Runs an ATen op. `arguments.py` says how `args` and `kwargs` are encoded."""

    name: str
    site: int
    settings: int
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    outputs: list[OpOutput] = field(default_factory=list)
    generator: Blob | None = None  # the generator's state beforehand, if the op drew from it
    raised: bool = False

    def argument_views(self) -> list[int]:
        """Return the views among the arguments, in order."""
        views = []
        # Without recursion, since the arguments of a crafted capsule may be nested deeply.
        pending = deque([*self.args, *self.kwargs.values()])
        while pending:
            value = pending.popleft()
            if isinstance(value, list):
                pending.extendleft(reversed(value))
            elif isinstance(value, dict) and "view" in value:
                views.append(value["view"])
        return views


@dataclass
class SkipEntry:
    """An op that is not run. Its results are loaded when something reads them."""

    name: str
    site: int
    cause: DataCause
    spoilt: list[int] = field(default_factory=list)  # the views of its inputs with NaN or Inf
    follows: list[int] = field(default_factory=list)  # the skipped ops whose results it reads


@dataclass
class MarkEntry:
    """Names a result of the step: a loss, a gradient or an updated weight.

    If the result is data, it has no fingerprint, and has a view only if it is not finite.
    """

    role: str  # a value of MARK_ROLES; applied_gradient and buffer occur only if not finite
    name: str
    view: int | None = None
    fingerprint: int | None = None
    spoilt: bool = False  # it holds NaN or Inf


TapeEntry = LoadEntry | OpEntry | SkipEntry | MarkEntry
# By the value of an entry's key "kind".
ENTRY_TYPES: dict[str, type[TapeEntry]] = {
    "load": LoadEntry,
    "op": OpEntry,
    "skip": SkipEntry,
    "mark": MarkEntry,
}
_ENTRY_KINDS = {entry_type: kind for kind, entry_type in ENTRY_TYPES.items()}


@dataclass
class TapedException:
    """The exception that ended the step."""

    type: str
    message: str
    site: int
    by: int | None = None  # the entry that raised it


@dataclass(kw_only=True)
class IndexTables:
    """All of the index but the entries."""

    step: int
    rank: int
    run: str
    command: str
    machine: dict[str, str]
    storages: list[TapeStorage]
    views: list[TapeView]
    sites: list[TapeSite]
    sources: dict[str, dict[str, str]]  # the text of the sites' lines, by file and line
    settings: list[dict[str, Any]]
    compiled_calls: int = 0  # of kernels that Inductor generated, which are not on the tape
    exception: TapedException | None = None


@dataclass(kw_only=True)
class CapsuleIndex(IndexTables):
    """The tables and the tape."""

    entries: list[TapeEntry]


def views_of(entry: TapeEntry) -> list[int]:
    """Return every view that an entry reads or writes."""
    if isinstance(entry, OpEntry):
        return entry.argument_views() + [output.view for output in entry.outputs]
    if isinstance(entry, SkipEntry):
        return entry.spoilt
    return [] if entry.view is None else [entry.view]


def unexpanded_shape(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Return a shape in which each dimension of stride 0 has at most one element."""
    return tuple(n if stride else min(n, 1) for n, stride in zip(shape, strides, strict=True))


def as_stored(value: Any) -> Any:
    """Return the index, or a part of it, as the plain values that its JSON holds.

    Fields that have their default are left out, and entries get their "kind".
    """
    if isinstance(value, list | tuple):
        return [as_stored(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    stored = {"kind": _ENTRY_KINDS[type(value)]} if isinstance(value, TapeEntry) else {}
    for each in dataclasses.fields(value):
        factory = each.default_factory
        default = each.default if factory is dataclasses.MISSING else factory()
        item = getattr(value, each.name)
        if item != default:
            stored[each.name] = as_stored(item)
    return stored
