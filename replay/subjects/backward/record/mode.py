"""The dispatch mode, which shows each op of the step to a `StepTape`."""

import threading
from typing import Any

from torch.compiler import is_compiling

from ranktrace._replay.subjects.backward.record.step_tape import StepTape
from ranktrace._replay.subjects.backward.torch_private import schema_of
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.autograd import inside_autograd_engine
from ranktrace._tracer.torch_private.dispatcher import (
    DispatchMode,
    is_faking,
    set_lowest_dispatch_mode,
)
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo
from ranktrace._tracer.torch_private.tensors import is_wrapper_subclass


class TapeMode(DispatchMode):
    """Passes every op on unchanged."""

    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.tape: StepTape | None = None
        self._recorder = recorder
        self._thread = threading.get_ident()
        # The thread whose next call is that of a wrapper's op, for the second time.
        self._unwrapping: int | None = None

    def attach(self, tape: StepTape) -> None:
        """Show the ops of this thread to a tape."""
        self.tape = tape
        self._thread = threading.get_ident()

    def active_tape(self) -> StepTape | None:
        """Return the tape, unless this is the recorder's own code or another thread, as gloo's."""
        if self._recorder.thread.busy:
            return None
        return self.tape_of_thread()

    def tape_of_thread(self) -> StepTape | None:
        """Return the tape, if this is the training thread or autograd's."""
        tape = self.tape
        if tape is None or tape.failure:
            return None
        if threading.get_ident() != self._thread and not inside_autograd_engine():
            return None
        return tape

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._unwrapping == threading.get_ident():
            self._unwrapping = None
            return NotImplemented  # DTensor goes first, and its local ops come back here
        tape, schema = self.active_tape(), schema_of(func)
        if tape is None or schema is None or is_compiling() or is_faking():
            return func(*args, **kwargs)
        given = dict(zip(schema.names, args, strict=False)) | kwargs
        if any(map(is_wrapper_subclass, types)):
            finish = tape.guard(tape.begin_wrapper_op, schema, given)
            call = self._call_on_wrappers
        else:
            finish = tape.guard(tape.begin_op, func, schema, given)
            call = _call
        result = None
        try:
            result = call(func, args, kwargs)
        finally:
            if finish is not None:
                tape.guard(finish, result)
        return result

    def _call_on_wrappers(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call the op with this mode on again, so as to know when its local ops have ended."""
        set_lowest_dispatch_mode(self, True)
        self._unwrapping = threading.get_ident()
        try:
            return func(*args, **kwargs)
        finally:
            self._unwrapping = None
            set_lowest_dispatch_mode(self, False)


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


hide_from_dynamo(TapeMode.__torch_dispatch__, callees_too=True)
