"""What probes talk to: events, spans and readings, behind a guard that never lets training fail."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from ..format.schema import NO_EVENT
from ..format.vocabulary import Kind, Phase, Role
from ..torch_private import hide_from_dynamo, inside_autograd_engine
from .catalog import Catalog
from .identity import Labels
from .samples import Named, Sample, sample
from .stacks import Stack, current_stack

if TYPE_CHECKING:
    from .log import Log

Result = TypeVar("Result")


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.number: int | None = None
        self.spans: list[Span] = []
        self.busy = False  # in our own code, where a signal handler or finaliser may interrupt
        self.modules_hidden = False  # in a forward or a loader, where module calls are detail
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

    def read(self, role: Role, tensors: Iterable[Named]) -> None:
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


class Recorder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.labels = Labels()
        self.catalog = Catalog(self.labels)
        self.thread = ThreadState()
        self.before_commit: list[Callable[[], None]] = []
        self.after_commit: list[Callable[[], None]] = []
        self._log: Log | None = None
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        """A forked child gets a trace of its own, if it turns out to train."""
        if self._log is not None:
            self._log.close()
        self._log = None
        self._opening = threading.Lock()
        self._warned = self.stopped = False
        self._declared: set[Hashable] = set()
        self._threads = 0
        self.thread.spans.clear()
        self.thread.number = None
        self.updates = 0
        self.backward: Span | None = None  # on a GPU, autograd works on a thread of its own
        self.counts: Counter[tuple[str, int]] = Counter()  # events so far, by kind and phase

    @property
    def has_started(self) -> bool:
        return self._log is not None

    @property
    def log(self) -> "Log":
        """Opened late, so that launchers and other bystanders leave no file and load no h5py."""
        if self._log is None:
            from .log import Log

            with self._opening:
                self._log = self._log or Log(self._folder)
        return self._log

    def guarded(self, work: Callable[..., Result], *args: Any) -> Result | None:
        """Run a probe's code and commit what it recorded. If it fails, training never knows."""
        thread = self.thread
        if self.stopped or thread.busy:
            return None
        if self._log is None and torch.utils.data.get_worker_info() is not None:
            self.stopped = True
            return None
        thread.busy = True
        try:
            result = None
            try:
                result = work(*args)
                for task in self.before_commit:
                    task()
            except Exception as error:
                self._mark_gap(error)
            if self._log is not None:
                self._log.commit()
                for task in self.after_commit:
                    task()
        except Exception as error:
            self.stopped = True
            self._warn(f"recording has stopped, and training goes on: {error}")
        finally:
            thread.busy = False
        return result

    def event(
        self,
        kind: Kind,
        subject: str = "",
        details: dict[str, Any] | None = None,
        *,
        stack: Stack | None = None,
        link: int = NO_EVENT,
    ) -> int:
        stack = self._stack() if stack is None else stack
        return self.emit(kind, Phase.INSTANT, subject, details, stack, link=link)

    def span(self, kind: Kind, subject: str = "", details: dict[str, Any] | None = None) -> Span:
        """Begin a call. Use it in `with`, or call `end` where it encloses nothing."""
        stack = self._stack()
        return Span(
            self, kind, subject, self.emit(kind, Phase.BEGIN, subject, details, stack), stack
        )

    def emit(
        self,
        kind: Kind,
        phase: Phase,
        subject: str,
        details: dict[str, Any] | None,
        stack: Stack,
        link: int = NO_EVENT,
    ) -> int:
        thread, parent = self.thread, self.innermost()
        if thread.number is None:
            thread.number, self._threads = min(self._threads, 0xFFFF), self._threads + 1
        self.counts[kind, phase] += 1
        return self.log.event(
            kind,
            phase,
            details,
            stack,
            step=self.updates,
            thread=thread.number,
            parent=parent.seq if parent else NO_EVENT,
            link=link,
            subject=subject,
        )

    def read(self, event: int, role: Role, tensors: Iterable[Named]) -> None:
        self.keep(event, role, sample(tensors))

    def keep(self, event: int, role: Role, samples: Sequence[Sample]) -> None:
        self.log.readings(event, role, samples)

    def innermost(self) -> Span | None:
        if spans := self.thread.spans:
            return spans[-1]
        return self.backward if self.backward and inside_autograd_engine() else None

    def enclosing(self, kind: Kind) -> list[Span]:
        """This thread's open spans of a kind, outermost first."""
        return [span for span in self.thread.spans if span.kind is kind]

    def is_first_mention(self, thing: Hashable) -> bool:
        first = thing not in self._declared
        self._declared.add(thing)
        return first

    def _stack(self) -> Stack:
        stack = current_stack()
        return parent.stack if not stack and (parent := self.innermost()) else stack

    def _mark_gap(self, error: Exception) -> None:
        cause = f"{type(error).__name__}: {error}"
        self.event(Kind.GAP, details={"cause": cause})
        self._warn(f"a probe failed, so the trace has a gap, and training goes on: {cause}")

    def _warn(self, message: str) -> None:
        """Not through `warnings`, which the script may have turned into errors."""
        if not self._warned and sys.stderr is not None:
            self._warned = True
            print(f"trace: {message.splitlines()[0]}", file=sys.stderr, flush=True)


hide_from_dynamo(Recorder.guarded, callees_too=True)
