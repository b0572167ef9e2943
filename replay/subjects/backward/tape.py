"""What a tape is made of.

A `Value` is one version of one storage, as a flat tensor. An op sees it through a `Read`, which has
the shape and strides of the real argument. So views are not on the tape, and an op that writes in
place makes a new value.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ranktrace._tracer.runtime.process.stacks import Stack


@dataclass(eq=False)
class Weight:
    """A tensor that is trained or could be: a parameter, or another leaf that requires grad."""

    name: str  # such as `blocks.0.attention.weight`, also under FSDP
    is_trained: bool  # it requires grad
    leaf: torch.Tensor = field(repr=False)  # to which autograd sends its gradient
    part: slice | None = None  # its place in `leaf`, if that is a flat parameter of FSDP
    holder: tuple[torch.nn.Module, str] | None = field(
        default=None, repr=False
    )  # and its attribute
    is_optimized: bool = True  # False if the program has optimizers, and none of them has it
    # The whole weight. There are several if it was gathered again or written between two uses.
    versions: list["Read"] = field(default_factory=list, repr=False)


@dataclass(eq=False, slots=True)
class Value:
    """One version of a storage, or of the part of a storage that one weight or batch takes.

    It is either computed in each run of the tape, or stored. Weights, batches, integers, booleans,
    random draws and whatever was there before the step are stored.
    """

    dtype: torch.dtype  # a complex tensor is held as pairs of real numbers
    device: torch.device
    length: int
    # The op that made it, also if it is stored. None if that was not in the step, or was not seen.
    producer: "TapeOp | None" = field(default=None, repr=False)
    is_computed: bool = False
    stored: torch.Tensor | None = field(default=None, repr=False)  # use `contents`
    weight: Weight | None = None
    is_batch: bool = False  # a DataLoader gave it
    is_differentiable: bool = False  # autograd flows to it from a tensor that requires grad
    # The autograd node that made it in a way that the tape lacks, as in the previous step.
    unseen_history: Any = field(default=None, repr=False)
    # The line that wrote over it, or gave its tensor other `.data`. Empty if NumPy did.
    overwritten_at: Stack | None = field(default=None, repr=False)

    @property
    def whole(self) -> "Read":
        """A read of all its elements, as a flat tensor."""
        return Read(self, (self.length,), (1,), 0)

    def contents(self) -> torch.Tensor:
        """Return a stored value's elements. They may be the program's own memory: never write."""
        assert self.stored is not None, "only a run of the tape has a computed value"
        return self.stored.to(self.device)


class ViewOp(NamedTuple):
    """A call that made a view, such as `view`, `transpose` or `slice`."""

    name: str
    stack: Stack
    shape_before: tuple[int, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Read:
    """A tensor as an op saw it: a view of a value."""

    value: Value
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # these and the offset count the value's elements
    offset: int
    # False if autograd sent nothing this way: after `detach`, under `no_grad`, or because the
    # tensor does not require grad. Such a read is called stopped.
    flows: bool = False
    is_complex: bool = False
    is_conjugated: bool = False
    is_negated: bool = False
    # The latest calls that made this view of the value, in their order.
    views: tuple[ViewOp, ...] = field(default=(), compare=False, repr=False)

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def covers_value(self) -> bool:
        """Whether it has each element of the value exactly once."""
        expected = 1
        for stride, size in sorted(zip(*reversed(self._real_layout()), strict=True)):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return expected == self.value.length

    def contents(self) -> torch.Tensor:
        """Return the tensor, if its value is stored. Never write to it."""
        return self.of(self.value.contents())

    def of(self, flat: torch.Tensor) -> torch.Tensor:
        """Return this view of a flat tensor as long as the value, such as its gradient."""
        shape, strides = self._real_layout()
        if self.covers_value:  # the derivative of `as_strided` would copy
            order = self._dimensions_in_memory()
            view = flat.view([shape[dimension] for dimension in order])
            view = view.permute([order.index(dimension) for dimension in range(len(order))])
        else:
            unexpanded = [
                size if stride else 1 for size, stride in zip(shape, strides, strict=True)
            ]
            start = int(flat.storage_offset()) + self.offset
            view = flat.as_strided(unexpanded, strides, start).expand(shape)
        if self.is_complex:
            view = torch.view_as_complex(view)
        if self.is_conjugated:
            view = view.conj()
        if self.is_negated:
            view = -view
        return view

    def flatten(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the flat tensor of which `tensor` is this view. It must cover the value."""
        if self.is_conjugated:
            tensor = tensor.conj()
        if self.is_complex:
            tensor = torch.view_as_real(tensor.resolve_conj())
        return tensor.permute(self._dimensions_in_memory()).contiguous().view(-1)

    def _real_layout(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        if self.is_complex:
            return (*self.shape, 2), (*self.strides, 1)
        return self.shape, self.strides

    def _dimensions_in_memory(self) -> list[int]:
        _, strides = self._real_layout()
        return sorted(range(len(strides)), key=lambda dimension: -strides[dimension])


@dataclass(eq=False, slots=True)
class TapeOp:
    """One call of an operator.

    A collective is an op too, and so is a custom Function whose forward does not go through the
    dispatcher. `namespace` tells them apart.
    """

    number: int  # ops ran in the order of their numbers
    name: str  # such as `addmm` or `_log_softmax`. That of `add_` is `add`.
    namespace: str  # "aten", that of a custom op, "collective" or "function"
    # By their names in the schema, with defaults. Each dense tensor is a `Read`, also in a list.
    arguments: dict[str, Any] = field(repr=False)
    module: str  # the path of the innermost module that was running; empty outside modules
    stack: Stack = field(repr=False)
    # Takes `arguments` with tensors for reads, changes none of them, and returns the outputs.
    # None if all outputs are stored.
    call: Callable[[dict[str, Any]], list[Any]] | None = field(default=None, repr=False)
    # What it returned, or if it works in place, what it wrote. None for what is no dense tensor.
    outputs: list[Read | None] = field(default_factory=list, repr=False)
    # By the position of an output that was written in place: the same tensor before.
    overwritten: dict[int, Read] = field(default_factory=dict, repr=False)
    is_local_part: bool = False  # of an op on DTensors or on other wrappers

    @property
    def reads(self) -> list[Read]:
        """All that it read, including what it then overwrote."""
        found = list(reads_in(self.arguments.values()))
        return found + [read for read in self.overwritten.values() if read not in found]

    @property
    def results(self) -> list[Value]:
        """The values that it made."""
        return list(dict.fromkeys(output.value for output in self.outputs if output))

    @property
    def flows(self) -> bool:
        """Whether autograd flowed through any of its reads."""
        return any(read.flows for read in self.reads)


def reads_in(arguments: Iterable[Any]) -> Iterator[Read]:
    """Yield the reads among arguments, and in those that are lists."""
    for argument in arguments:
        if isinstance(argument, Read):
            yield argument
        elif type(argument) in (list, tuple):
            yield from reads_in(argument)


def map_reads(argument: Any, convert: Callable[[Read], Any]) -> Any:
    """Return an argument with each of its reads converted."""
    if isinstance(argument, Read):
        return convert(argument)
    if type(argument) in (list, tuple):
        return type(argument)(map_reads(item, convert) for item in argument)
    return argument


def ops_leading_to(
    values: Iterable[Value], *, given: Collection[Value] = (), through_stored: bool = False
) -> list[TapeOp]:
    """Return the ops that compute these values from stored and `given` ones, in their order.

    With `through_stored`, the ops that made stored values count too, such as those of a mask.
    """
    found: set[TapeOp] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        op = value.producer
        if op is None or op in found or value in given:
            continue
        if value.is_computed or through_stored:
            found.add(op)
            pending += [read.value for read in op.reads]
    return sorted(found, key=lambda op: op.number)
