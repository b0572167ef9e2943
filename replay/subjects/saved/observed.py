"""What the experiments on saved and exported models are given."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from ranktrace._replay.subjects.saved.calls import ModuleCall
from ranktrace._replay.subjects.saved.values import Moments, moments_of
from ranktrace._tracer.fingerprint.placement import Block, FlatSlice
from ranktrace._tracer.runtime.process.stacks import Stack


@dataclass(eq=False, kw_only=True)
class ModelTensor:
    """A floating-point parameter or buffer of a trained model, or this rank's shard of it."""

    name: str
    value: torch.Tensor  # a copy, as the last update left it
    placement: Any  # of the shard in the whole, or None
    initial: Moments | None  # from before the model's first use
    is_parameter: bool
    is_statistic: bool  # a buffer of a norm layer
    is_trained: bool  # it has changed since the model's first use

    @property
    def owner(self) -> str:
        """The path of its module."""
        return self.name.rpartition(".")[0]

    def part_of(self, whole: torch.Tensor) -> torch.Tensor | None:
        """Return the part of a stored tensor that stands for this one, if their shapes agree."""
        placement = self.placement
        if isinstance(placement, Block) and whole.shape == placement.whole_shape:
            ranges = zip(placement.offsets, self.value.shape, strict=True)
            return whole[tuple(slice(start, start + size) for start, size in ranges)]
        if isinstance(placement, FlatSlice) and whole.shape == placement.whole_shape:
            part = whole.flatten()[placement.start : placement.start + self.value.numel()]
            return part.view(self.value.shape)
        return whole if whole.shape == self.value.shape else None

    def was_at_first(self, values: torch.Tensor) -> bool:
        """Return whether these are the values that the tensor had before training."""
        return self.initial is not None and self.initial.equals(moments_of(values))

    def is_named_by(self, key: str) -> bool:
        """Return whether a key is this tensor's name, with any wrapper's prefix before it."""
        return key == self.name or key.endswith(f".{self.name}")


@dataclass(eq=False, kw_only=True)
class TrainedPart:
    """A trained model, or a module of it that the program calls by itself."""

    name: str
    kind: type
    path: str  # in the model
    tensors: list[ModelTensor]
    module: Module | None  # a copy in eval mode; None if it is sharded, and so cannot run alone
    calls: list[ModuleCall]  # the latest in each mode. The newest is last.


@dataclass(kw_only=True)
class SavedFile:
    """The floating-point tensors that the job has written to one file, without optimizer state."""

    path: str
    stack: Stack
    tensors: dict[str, torch.Tensor]  # on the CPU, by their keys, which nesting joins with dots


@dataclass(kw_only=True)
class ExportedModule:
    """A module that is new in the step, or whose weights were changed without an update."""

    module: Module  # a copy in eval mode
    call: ModuleCall | None  # the job's own first call of it
    is_program: bool  # it was written to a file as TorchScript, or by `torch.export`
    file: SavedFile | None  # the last that the job wrote before
    load: Stack
    use: Stack  # where it is called, or written as a program
    is_trained_further: bool = False  # a backward pass of the step has reached it


@dataclass(kw_only=True)
class SavedInStep:
    """All that one rank has saved and exported between two updates."""

    # For each trained model its parts, beginning with the whole.
    models: list[list[TrainedPart]]
    is_distributed: bool
    live: list[torch.Tensor]  # the job's own tensors, which a copy must not write to
    files: list[SavedFile] = field(default_factory=list)
    exports: list[ExportedModule] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)  # why a file or an export was left out
