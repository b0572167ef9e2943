"""Saves the tensors that a call changes and puts them back, and watches an eager run's ops.

Compiled kernels write without the dispatcher. So the eager run comes first, and what it writes is
saved just before. Small tensors are saved in any case, since faulty code may write to others.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ranktrace._replay.subjects.compiled import torch_private
from ranktrace._tracer.torch_private.autograd import inside_autograd_engine
from ranktrace._tracer.torch_private.dispatcher import DispatchMode, written_arguments
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo
from ranktrace._tracer.torch_private.tensors import (
    has_torch_dispatch,
    is_view,
    storage_key,
    times_written,
    view_base,
)

# Enough for a batch and a model's buffers, and little beside the memory of a step.
_BYTES_SAVED_IN_ADVANCE = 64 << 20
_LARGEST_SAVED_IN_ADVANCE = 16 << 20
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_dtensor", "symm_mem", "fsdp")
_BATCH_NORM_STATISTICS = (3, 4)  # arguments that are written, although the schemas do not say so

# Is given an op, its tensor arguments and the tensors that it has computed.
OpListener = Callable[[Any, list[torch.Tensor], list[torch.Tensor]], None]


class Interrupted(BaseException):
    """The call was about to do what cannot be undone. The message says what, as a phrase.

    It is no `Exception`, so that the user's handlers let it pass.
    """


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the tensors with a storage that hold a tensor's values, such as a DTensor's shard."""
    if torch.nn.parameter.is_lazy(tensor):
        return []
    if has_torch_dispatch(tensor):
        inner = torch_private.inner_tensors(tensor)
        return [part for each in inner for part in plain_parts(each)]
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        return []
    return [tensor]


class _SavedTensor:
    """All that a call can change of a tensor, but for the values in its storage."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self._alias = tensor.data
        self._version = times_written(tensor)
        self._is_leaf = tensor.is_leaf
        self._requires_grad = tensor.requires_grad
        self._gradient = tensor.grad if tensor.is_leaf else None
        self._hooks = [dict(hooks) for hooks in torch_private.gradient_hooks(tensor)]

    @property
    def has_changed(self) -> bool:
        return times_written(self.tensor) != self._version or self._has_moved()

    def restore(self) -> None:
        tensor = self.tensor
        if times_written(tensor) != self._version:  # or the training's backward would refuse it
            torch_private.set_version(tensor, self._version)
        if self._has_moved():
            tensor.data = self._alias
        if self._is_leaf:
            if not tensor.is_leaf and not is_view(tensor):
                tensor.detach_()
            if tensor.is_leaf and tensor.requires_grad != self._requires_grad:
                tensor.requires_grad_(self._requires_grad)
            if tensor.is_leaf and tensor.grad is not self._gradient:
                tensor.grad = self._gradient
            for hooks, saved in zip(torch_private.gradient_hooks(tensor), self._hooks, strict=True):
                hooks.clear()
                hooks.update(saved)

    def _has_moved(self) -> bool:
        return list(map(_place, plain_parts(self.tensor))) != list(
            map(_place, plain_parts(self._alias))
        )


class TensorState:
    """Tensors that existed before a call, as they were then."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors: dict[int, _SavedTensor] = {}
        self._storages: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # the bytes and a copy
        room = _BYTES_SAVED_IN_ADVANCE
        for tensor in tensors:
            self.remember(tensor)
            for part in plain_parts(tensor):
                size = part.untyped_storage().nbytes()
                if size <= min(room, _LARGEST_SAVED_IN_ADVANCE):
                    room -= self.save_values(part)
        self._count_known_in_advance = len(self._tensors)

    def remember(self, tensor: torch.Tensor) -> None:
        """Save a tensor's gradient, version and place, unless that was done already."""
        if id(tensor) not in self._tensors and plain_parts(tensor):
            self._tensors[id(tensor)] = _SavedTensor(tensor)

    def save_values(self, tensor: torch.Tensor) -> int:
        """Copy a plain tensor's storage unless that was done already. Return the bytes copied."""
        if storage_key(tensor) in self._storages:
            return 0
        content = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        content.set_(tensor.untyped_storage())
        self._storages[storage_key(tensor)] = (content, content.clone())
        return content.numel()

    def has_changed(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor may hold other values than it did."""
        saved = self._tensors.get(id(tensor))
        if saved is None or saved.has_changed:
            return True
        copies = [self._storages.get(storage_key(part)) for part in plain_parts(tensor)]
        return any(pair and not torch.equal(*pair) for pair in copies)

    def detach_hooks(self) -> None:
        """Take the gradient hooks off, until `restore`. They may reduce, log or update."""
        for saved in self._tensors.values():
            if saved.tensor.is_leaf:
                for hooks in torch_private.gradient_hooks(saved.tensor):
                    hooks.clear()

    def restore(self) -> None:
        """Undo all changes."""
        with torch.inference_mode():
            for content, copy in self._storages.values():
                if not torch.equal(content, copy):
                    content.copy_(copy)
        # Views share a version. One that the call made has seen a later number than its base.
        for saved in reversed(self._tensors.values()):
            saved.restore()
        while len(self._tensors) > self._count_known_in_advance:
            self._tensors.popitem()


class EagerWatcher(DispatchMode):
    """Saves what an eager run is about to write, and stops it before any collective."""

    supports_higher_order_operators = True

    def __init__(self, state: TensorState, listener: OpListener | None) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()  # of all that the run has computed
        self.has_run_backward = False
        self._state = state
        self._listener = listener
        self._own_storages: set[int] = set()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator.namespace in _COLLECTIVE_NAMESPACES:
            raise Interrupted("it communicates with other ranks")
        inputs = tensors_among([*args, *kwargs.values()])
        if any(tensor.is_nested for tensor in inputs):
            raise Interrupted("it uses nested tensors, whose padding is undefined")
        if any(map(has_torch_dispatch, inputs)):
            return NotImplemented  # the subclass goes first, and its own ops come back here
        self.has_run_backward |= inside_autograd_engine()
        written = _written_by(operator, args, kwargs)
        self._save(inputs, written)
        result = operator(*args, **kwargs)
        read = {storage_key(part) for tensor in inputs for part in plain_parts(tensor)}
        computed = [tensor for tensor in written if plain_parts(tensor)]
        for tensor in tensors_among([result]):
            is_plain = not has_torch_dispatch(tensor) and plain_parts(tensor)
            if is_plain and storage_key(tensor) not in read:
                self._own_storages.add(storage_key(tensor))
                computed.append(tensor)
        self.dtypes.update(tensor.dtype for tensor in computed)
        if self._listener:
            self._listener(operator, inputs, computed)
        return result

    def _save(self, inputs: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        for tensor in inputs:
            if plain_parts(tensor) and storage_key(tensor) not in self._own_storages:
                self._state.remember(view_base(tensor))
        for tensor in written:
            if plain_parts(tensor) and storage_key(tensor) not in self._own_storages:
                self._state.save_values(tensor)
            elif tensor.is_sparse:
                raise Interrupted("it writes to a sparse tensor")


hide_from_dynamo(EagerWatcher.__torch_dispatch__, callees_too=True)


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return storage_key(tensor), tensor.dtype, layout


def _written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    keys = written_arguments(operator)
    if "batch_norm" in operator.name() and "backward" not in operator.name():
        keys = keys.union(_BATCH_NORM_STATISTICS)
    arguments = [*enumerate(args), *kwargs.items()]
    return tensors_among([value for key, value in arguments if key in keys])


def tensors_among(values: Iterable[Any]) -> list[torch.Tensor]:
    """Return the tensors among an op's arguments or results, which may be lists of them."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += tensors_among(value)
    return tensors
