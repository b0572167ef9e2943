"""Runs the program's own code once more, without letting it reach other ranks or live tensors."""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ranktrace._replay.verify.experiment import CannotRun
from ranktrace._tracer.torch_private.dispatcher import written_arguments
from ranktrace._tracer.torch_private.tensors import has_torch_dispatch, storage_key

# Takes an op's arguments, and the tensors among them that it writes.
OpListener = Callable[[list[Any], list[torch.Tensor]], None]


@contextlib.contextmanager
def isolated(
    what: str, live: Iterable[torch.Tensor], listener: OpListener | None = None
) -> Iterator[None]:
    """Raise `CannotRun` in place of a collective, or of a write to one of the `live` tensors.

    `what` names the code in that reason. What the code prints is dropped, and compiled code runs
    eagerly, as it does under any dispatch mode.
    """
    protected = {storage_key(tensor) for tensor in live if is_dense(tensor)}
    with contextlib.redirect_stdout(io.StringIO()), _Isolation(what, protected, listener):
        yield


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's values lie in one storage of its own, unlike a DTensor's."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    return not tensor.is_quantized and not has_torch_dispatch(tensor)


class _Isolation(TorchDispatchMode):
    def __init__(self, what: str, protected: set[int], listener: OpListener | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._what = what
        self._protected = protected
        self._listener = listener

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:
            raise CannotRun(f"{self._what} communicates with other ranks")
        written = []
        for place in written_arguments(func):
            if isinstance(place, str):
                written += _tensors(kwargs.get(place))
            elif place < len(args):
                written += _tensors(args[place])
        for tensor in written:
            if is_dense(tensor) and storage_key(tensor) in self._protected:
                raise CannotRun(f"a copy of {self._what} would write to the job's own tensors")
        if self._listener:
            self._listener([*args, *kwargs.values()], written)
        return func(*args, **kwargs)


def _tensors(argument: Any) -> list[torch.Tensor]:
    values = argument if isinstance(argument, list | tuple) else [argument]
    return [value for value in values if isinstance(value, torch.Tensor)]
