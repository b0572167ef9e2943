"""Calls in progress, and what each thread is in the middle of."""

import threading
from collections.abc import Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch

from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.process.stacks import Stack
from ranktrace._tracer.runtime.tensors.named import NamedTensor

if TYPE_CHECKING:
    from ranktrace._tracer.runtime.recorder import Recorder


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.number: int | None = None
        self.spans: list[Span] = []
        self.busy = False  # in our own code, where a signal handler or finaliser may interrupt
        self.in_forward = self.in_loader = False  # where further module calls are detail
        self.is_building_optimizer_state = False  # an optimizer's step is no update now
        self.module = ""  # the path of the innermost module that is known to run
        self.called: dict[int, torch.nn.Module] | None = None  # while they are being noted
        self.raised = ""  # the type of the exception that ended the observed call


class Span:
    """A call in progress. `outcome` becomes the details of its end; `state` is the probe's own."""

    def __init__(
        self, recorder: "Recorder", kind: Kind, subject: str, seq: int, stack: Stack
    ) -> None:
        self._recorder = recorder
        self.kind, self.subject, self.seq, self.stack = kind, subject, seq, stack
        self.outcome: dict[str, Any] = {}
        self.state: Any = None

    def read(self, role: Role, tensors: Iterable[NamedTensor]) -> None:
        self._recorder.read(self.seq, role, tensors)

    def end(self) -> None:
        self._recorder.emit(self.kind, Phase.END, self.subject, self.outcome, (), link=self.seq)

    def __enter__(self) -> "Span":
        self._recorder.thread.spans.append(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _error: object, _traceback: TracebackType | None
    ) -> None:
        thread = self._recorder.thread
        if self in thread.spans:  # not in a forked child
            thread.spans.remove(self)
            if kind is GeneratorExit:
                self.outcome["raised"] = thread.raised
            self.end()
