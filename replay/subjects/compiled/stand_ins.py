"""Objects that take the place of the training's own while a call is made for an experiment."""

from typing import Any

import torch

from ranktrace._replay.subjects.compiled.tensor_state import Interrupted


def as_computed(leaf: torch.Tensor) -> torch.Tensor:
    """Make a leaf look computed, as the tensor that it stands for is, without a copy."""
    computed: torch.Tensor = _Computed.apply(leaf)  # type: ignore[no-untyped-call]
    return computed


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.detach()

    @staticmethod
    def backward(_context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


class BlockedIterator:
    """Stands for an iterator, and stops a call that would take one of the training's items."""

    def __init__(self, iterator: object) -> None:
        self._iterator = iterator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __iter__(self) -> "BlockedIterator":
        return self

    def __next__(self) -> None:
        raise Interrupted("it takes items from an iterator")
