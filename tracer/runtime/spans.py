"""A `Span` is an observed call in progress. `ThreadState` holds each thread's open spans."""

import threading
from collections.abc import Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, cast

from torch.nn import Module

from ranktrace._tracer.format.event_details import CallOutcome
from ranktrace._tracer.format.vocabulary import Kind, Outcome, Phase, Role
from ranktrace._tracer.runtime.process.stacks import Stack
from ranktrace._tracer.runtime.tensors.named import NamedTensor

if TYPE_CHECKING:
    from ranktrace._tracer.runtime.recorder import Recorder


class ThreadState(threading.local):
    """What one thread of the program is in the middle of."""

    def __init__(self) -> None:
        self.number: int | None = None  # in the trace; given at the thread's first event
        self.spans: list[Span] = []  # outermost first
        self.busy = False  # in our own code, which a signal handler or finaliser may interrupt
        self.in_forward = False  # so a module that is called now is a submodule
        self.in_loader = False  # so a module that is called now is a transform
        self.calls_engine = False  # so it is none of autograd's own threads
        self.is_building_optimizer_state = False  # so an optimizer's step is not an update
        self.module = ""  # the path of the innermost module that is known to be running
        self.called: dict[int, Module] | None = None  # submodules by id, while they are listed
        self.raised = ""  # the type of the exception that ended the observed call


class Span(Generic[Outcome]):
    """A call in progress, whose begin event has been recorded. Get one from `Recorder.span`."""

    def __init__(
        self, recorder: "Recorder", kind: Kind[Any, Outcome], subject: str, seq: int, stack: Stack
    ) -> None:
        self._recorder = recorder
        self.kind = kind
        self.subject = subject
        self.seq = seq  # the number of the begin event
        self.stack = stack
        # The details of the end event. All keys of every outcome are optional.
        self.outcome: Outcome = {}  # type: ignore[assignment]
        self.state: Any = None  # what the probe shares with the probes of nested calls

    def read(self, role: Role, tensors: Iterable[NamedTensor]) -> None:
        """Fingerprint tensors as they are now, and attach the result to this call."""
        self._recorder.read(self.seq, role, tensors)

    def note_exception(self) -> None:
        """Add to the outcome that the observed call has raised. A `with` block does this too."""
        cast(CallOutcome, self.outcome)["raised"] = self._recorder.thread.raised

    def end(self) -> None:
        """Record the end event. Leaving a `with` block does this too."""
        self._recorder.emit(self.kind, Phase.END, self.subject, self.outcome, (), link=self.seq)

    def __enter__(self) -> "Span[Outcome]":
        self._recorder.thread.spans.append(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _error: object, _traceback: TracebackType | None
    ) -> None:
        thread = self._recorder.thread
        if self not in thread.spans:  # in a forked child
            return
        thread.spans.remove(self)
        if kind is GeneratorExit:  # the probe was closed because the observed call raised
            self.note_exception()
        self.end()
