"""Knows whether autograd flows through a read.

Mostly the tensor says so itself. But autograd is off inside a custom Function, and knows nothing of
the plain tensors inside a DTensor's op or `torch.func.grad`. In such a call, whatever follows from
a flowing argument flows.
"""

from dataclasses import dataclass, field

import torch

from ranktrace._replay.subjects.backward.tape import Value


@dataclass
class HiddenCall:
    """A call whose insides autograd does not see."""

    is_recorded: bool  # autograd was on where it was called
    flowing: set[Value]
    # A checkpoint runs its code again with autograd on, so `detach` and `no_grad` count there.
    # In any other Function they mean nothing.
    honours_stops: bool = False
    no_grad_depth: int = 0  # beyond which `no_grad` is the given code's, and not the checkpoint's
    is_wrapper_op: bool = False
    detached: dict[int, torch.Tensor] = field(default_factory=dict)  # by id


class GradientFlow:
    """Follows the hidden calls that the program is inside."""

    def __init__(self) -> None:
        self.no_grad_depth = 0  # how many `torch.no_grad` blocks are open
        self._calls: list[HiddenCall] = []

    @property
    def is_recording(self) -> bool:
        """Whether autograd is on here, or would be but for a hidden call."""
        if not self._calls:
            return torch.is_grad_enabled()
        call = self._calls[-1]
        is_stopped = call.honours_stops and self.no_grad_depth > call.no_grad_depth
        return call.is_recorded and not is_stopped

    @property
    def is_inside_wrapper_op(self) -> bool:
        """Whether ops now run on the local tensors of a DTensor's op."""
        return bool(self._calls) and self._calls[-1].is_wrapper_op

    def flows(self, tensor: torch.Tensor, value: Value | None) -> bool:
        """Return whether autograd flows through a tensor that holds a value, if it is read now."""
        if not self.is_recording:
            return False
        if not self._calls:
            return tensor.requires_grad
        call = self._calls[-1]
        return id(tensor) not in call.detached and (tensor.requires_grad or value in call.flowing)

    def note_flowing(self, values: list[Value]) -> None:
        """Note the results of an op through which autograd flows."""
        if self._calls:
            self._calls[-1].flowing.update(values)

    def note_views(self, name: str, source: torch.Tensor, views: list[torch.Tensor]) -> None:
        """Note the results of a view op, of which `detach` is one."""
        if not self._calls or not self._calls[-1].honours_stops:
            return
        detached = self._calls[-1].detached
        if name == "detach" or id(source) in detached:
            detached.update((id(view), view) for view in views)

    def enter(self, flowing: set[Value], *, honours_stops: bool = False) -> HiddenCall:
        """Begin a hidden call, given the values of its flowing arguments."""
        call = HiddenCall(self.is_recording, flowing, honours_stops, self.no_grad_depth + 1)
        self._calls.append(call)
        return call

    def leave(self) -> None:
        """End the innermost hidden call."""
        self.note_flowing(list(self._calls.pop().flowing))
