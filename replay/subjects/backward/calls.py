"""The calls of modules and of custom Functions that led to a loss, and the batches that fed it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ranktrace._replay.subjects.backward.tape import Read, TapeOp, Value
from ranktrace._tracer.runtime.process.stacks import Stack


@dataclass(eq=False)
class ModuleCall:
    """One call of a module from outside any module. A loss module's call is one too."""

    module: torch.nn.Module = field(repr=False)  # without wrappers such as DDP
    path: str  # within its model; empty for the model itself
    stack: Stack = field(repr=False)
    # Named by position or keyword, like `0`, `attention_mask` or `0.ids`. Unused ones are here too.
    inputs: dict[str, Read]
    outputs: dict[str, Read] = field(default_factory=dict)  # named like `0` or `logits`
    op_numbers: range = range(0)  # of the ops that ran inside it


@dataclass(eq=False)
class LoaderBatch:
    """What a DataLoader gave."""

    tensors: dict[str, torch.Tensor]  # all of them, named like `0` or `labels`. Never write.
    size: int | None  # the number of samples; None if the loader does not make the batches
    stack: Stack = field(repr=False)  # where it was fetched
    reads: dict[str, Read] = field(default_factory=dict)  # of those tensors that the step has used


@dataclass(eq=False)
class FunctionCall:
    """One call of a custom autograd Function, or of a custom op with a registered backward."""

    function: type
    module: str
    stack: Stack = field(repr=False)
    arguments: list[Any] = field(repr=False)  # with a `Read` for each dense tensor
    # Calls it again, with tensors for the reads, and returns its results. It writes to no argument.
    call_again: Callable[[list[Any]], list[Any]] = field(repr=False)
    outputs: list[Read | None] = field(default_factory=list, repr=False)  # by position
    ops: list[TapeOp] = field(default_factory=list, repr=False)  # that its forward ran
    inner_calls: list["FunctionCall"] = field(default_factory=list, repr=False)  # as they began
    # Its forward computes outside the dispatcher, as Triton and NumPy do. It is then one op on the
    # tape, unless it communicates.
    is_opaque: bool = False
    runs_given_code: bool = False  # it is given a function or a module, as a checkpoint is
    is_in_checkpoint: bool = False
    communicates: bool = False  # in its forward or its backward
    has_wrappers: bool = False  # among its arguments, such as DTensors. It cannot be called again.

    # What the program's backward pass did with it.
    ran_backward: bool = False
    nests_backward: bool = False  # its backward called autograd, as a reentrant checkpoint's does
    writes_state: bool = False  # its backward wrote to a lasting tensor, such as `weight.grad`
    # The op with which its backward has cut some of what it computed, such as a `clamp` that
    # changed an element.
    limits_with: str = ""
    limits_gradient: bool = False  # what it cut follows from a gradient, and not just from an input
    overwrites_received_at: Stack = field(default=(), repr=False)  # where it wrote to a gradient
    # By the position of an output and of an argument. Only a few calls from each line keep these.
    received: dict[int, torch.Tensor] | None = field(default=None, repr=False)
    returned: dict[int, torch.Tensor] | None = field(default=None, repr=False)
    returned_at: dict[int, Stack] = field(default_factory=dict, repr=False)  # who computed those

    @property
    def intermediates(self) -> set[Value]:
        """What its forward has computed from flowing arguments, and not returned."""
        made = {value for op in self.ops for value in op.results if value.is_differentiable}
        return made - {output.value for output in self.outputs if output}

    @property
    def has_harmless_backward(self) -> bool:
        """Whether an experiment may run its backward, which then reaches nothing of the program."""
        return not (self.communicates or self.writes_state or self.nests_backward)
