"""What the program's own backward pass computed."""

from dataclasses import dataclass, field

import torch

from ranktrace._replay.subjects.backward.tape import TapeOp, Value, Weight
from ranktrace._tracer.runtime.process.stacks import Stack


@dataclass(frozen=True)
class Checkpoint:
    """A call whose ops run once in the forward pass, and again in the backward pass."""

    stack: Stack = field(repr=False)
    is_torchs: bool  # `torch.utils.checkpoint`, and not a custom Function that is given code


@dataclass(eq=False)
class CheckpointedOp:
    """One run of an op inside a checkpoint."""

    name: str
    module: str
    stack: Stack = field(repr=False)
    checkpoint: Checkpoint
    is_random: bool
    shape: tuple[int, ...]  # of its first output
    folded: torch.Tensor = field(repr=False)  # that output
    taped: TapeOp | None = field(default=None, repr=False)  # only in the forward pass


@dataclass
class RealBackward:
    """What one backward pass of the program computed."""

    asked_for: list[Weight]  # all trained weights that led to the loss, or those among `inputs`
    is_watched: bool = True  # False under `torch.func`, where no hook sees the gradients
    # This pass's gradient of each weight that got one, folded: before any hook, reduction over
    # ranks or accumulation.
    gradients: dict[Weight, torch.Tensor] = field(default_factory=dict)
    hooked: set[Value] = field(default_factory=set)  # whose gradient a hook has changed
    first_runs: list[CheckpointedOp] = field(default_factory=list)  # in all of the step so far
    second_runs: list[CheckpointedOp] = field(default_factory=list)  # in this pass
