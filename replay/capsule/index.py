"""What a capsule's index holds. These names are the format's: docs/capsule.md explains them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from ranktrace._tracer.format.reading.reader import Location
from ranktrace._tracer.format.vocabulary import Role

# The bytes of an element, for each dtype that a tape can hold.
DTYPES = {
    **dict.fromkeys(["bool", "uint8", "int8", "float8_e4m3fn", "float8_e5m2"], 1),
    **dict.fromkeys(["uint16", "int16", "float16", "bfloat16"], 2),
    **dict.fromkeys(["uint32", "int32", "float32"], 4),
    **dict.fromkeys(["uint64", "int64", "float64", "complex64"], 8),
    "complex128": 16,
}
MOST_DIMENSIONS = 32
ALIGNMENT = 64
# A mark's role, for each role of a trace that gets one.
MARK_ROLES = {
    Role.LOSS: "loss",
    Role.GRADIENT: "gradient",
    Role.APPLIED_GRADIENT: "applied_gradient",
    Role.UPDATED_WEIGHT: "weight",
    Role.UPDATED_BUFFER: "buffer",
}


class Storage(NamedTuple):
    """It holds zeros until an entry writes to it."""

    device: str  # the type alone
    size: int  # in bytes
    skew: int = 0  # its address modulo ALIGNMENT, which decides how kernels round


class View(NamedTuple):
    storage: int
    dtype: str
    offset: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements

    @property
    def end(self) -> int:
        """The offset after its last byte."""
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + ((last + 1) * DTYPES[self.dtype] if all(self.shape) else 0)

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * DTYPES[self.dtype]

    def unexpanded(self) -> "View":
        """Without the repetitions that `expand` makes."""
        sizes = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple(n if stride else min(n, 1) for n, stride in sizes))


class Blob(NamedTuple):
    """Bytes of the dataset `data`."""

    start: int
    size: int
    deflated: bool = False


class Site(NamedTuple):
    module: str
    node: str  # the autograd node; empty outside backward
    stack: tuple[Location, ...]  # for a backward op, that of its forward op


class Cause(StrEnum):
    """Why values are data, and no result of an op on the tape."""

    STATE = "state"  # the tape had not seen their storage before
    UNSEEN = "unseen"  # they were written past torch's dispatcher
    COLLECTIVE = "collective"
    NOT_ALLOWED = "not-allowed"
    NOT_ENCODABLE = "not-encodable"
    LOOKUP = "lookup"  # a few rows of a large table, such as a dataset
    RACE = "race"  # a collective was writing an input while the op ran


@dataclass
class Load:
    """Write the elements of a view, in row-major order."""

    view: int
    blob: Blob
    cause: Cause
    name: str = ""
    by: int | None = None  # the entry that computed them


@dataclass
class Output:
    view: int
    position: int | None = None  # among the tensors returned; None if it is an argument
    fingerprint: int | None = None  # a row; None for scratch memory
    stand_in: Blob | None = None  # its values, for a device that cannot compute them


@dataclass
class Op:
    name: str
    site: int
    settings: int
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)
    generator: Blob | None = None  # its state beforehand, if the op drew from it
    raised: bool = False

    def arguments(self) -> Iterator[int]:
        """The views among them."""
        pending = [*self.args, *self.kwargs.values()][::-1]
        while pending:
            if isinstance(value := pending.pop(), list):
                pending += value[::-1]
            elif isinstance(value, dict) and "view" in value:
                yield value["view"]


@dataclass
class Skip:
    """An op that is not run. Its results are loaded when something reads them."""

    name: str
    site: int
    cause: Cause
    spoilt: list[int] = field(default_factory=list)  # the views of its inputs with NaN or Inf
    follows: list[int] = field(default_factory=list)  # the skips whose results it reads


@dataclass
class Mark:
    """Names a result of the step. If that is data, it has no fingerprint, and a view if spoilt."""

    role: str  # loss, gradient or weight; and only if spoilt, applied_gradient or buffer
    name: str
    view: int | None = None
    fingerprint: int | None = None
    spoilt: bool = False  # it holds NaN or Inf


Entry = Load | Op | Skip | Mark


@dataclass
class Uncaught:
    """The exception that ended the step."""

    type: str
    message: str
    site: int
    by: int | None = None  # the entry that raised it


@dataclass
class Index:
    step: int
    rank: int
    run: str
    command: str
    machine: dict[str, str]
    storages: list[Storage]
    views: list[View]
    sites: list[Site]
    sources: dict[str, dict[str, str]]  # by file and line
    settings: list[dict[str, Any]]
    entries: list[Entry]
    compiled_calls: int = 0
    exception: Uncaught | None = None


def views_of(entry: Entry) -> list[int]:
    if isinstance(entry, Op):
        return [*entry.arguments(), *(output.view for output in entry.outputs)]
    if isinstance(entry, Skip):
        return entry.spoilt
    return [] if entry.view is None else [entry.view]
