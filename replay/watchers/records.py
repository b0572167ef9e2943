"""What the watchers report about an op and its tensors.

These records travel as JSON from the process that ran the op to the one that reports it. The field
names are the keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

from ranktrace._tracer.format.locations import Location

NO_OP = "(no torch op)"


@dataclass(frozen=True)
class TensorStats:
    """The shape of a tensor, the range of its finite elements, and counts of special values."""

    dtype: str
    shape: list[int]
    min: float | None  # None if no element is finite
    max: float | None
    zeros: int
    nan: int
    inf: int


@dataclass(frozen=True, kw_only=True)
class ObservedOp:
    """One call of an op, and the place in the program that made it."""

    op: str = ""  # such as aten.mm.default or a kernel's name; empty if it is not known what acted
    module: str = ""
    node: str = ""  # the autograd node; empty outside backward
    stack: Sequence[Sequence[Any]] = ()  # file, line and function, innermost first
    event: int | None = None  # its sequence number in the trace, or its entry in a capsule
    number: int | None = None  # among the watched ops of the step, from 1
    inputs: Sequence[TensorStats] = ()
    output: TensorStats | None = None
    raised: bool = False

    @property
    def name(self) -> str:
        """The op's name, for display."""
        return self.op or NO_OP

    @property
    def title(self) -> str:
        """Such as "aten.mm.default in encoder.0, during backward (MmBackward0)"."""
        title = self.name
        if self.module:
            title += f" in {self.module}"
        if self.node:
            title += f", during backward ({self.node})"
        return title

    @property
    def locations(self) -> list[Location]:
        """The stack. For a backward op, it is the stack of the forward op."""
        return [Location(*frame) for frame in self.stack]

    @property
    def order(self) -> int:
        """A key that sorts ops by time. What no watched op did comes first."""
        return self.number or 0


class NanSource(StrEnum):
    """The part that an op had in a NaN or Inf."""

    COMPUTED = "computed"  # it made one from finite inputs, or turned a mask into NaN
    NATIVE = "native"  # the same, but by code outside the dispatcher, such as a Triton kernel
    CONSTANT = "constant"  # it wrote an infinity that the program gave it, as for a mask
    EARLIER = "earlier"  # one was in its inputs, and no watched op had made that
    UNINITIALISED = "uninitialised"  # it allocated memory that happened to hold one
    RECEIVED = "received"  # it is a collective, and delivered one
    UNSEEN = "unseen"  # no watched op had a part


@dataclass(frozen=True, kw_only=True)
class NanOrigin(ObservedOp):
    """The op that a NaN or Inf was traced back to."""

    how: NanSource
    reached: str = ""  # the name of the tensor in which the value was noticed


@dataclass(frozen=True, kw_only=True)
class TensorAccess(ObservedOp):
    """An op that read or wrote a tracked weight or buffer, or its gradient."""

    tensor: str
    part: Literal["value", "gradient"]
    action: Literal["read", "write", "found"]  # "found" is the first sight of the tensor
    hash: int  # of the tensor afterwards
