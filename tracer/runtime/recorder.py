"""What probes talk to: events, spans and readings, behind a guard that never lets training fail."""

import contextlib
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from pathlib import Path
from sys import is_finalizing
from traceback import walk_tb
from typing import Any, TypeVar

import torch

from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.run_folder import TENSORS
from ranktrace._tracer.format.schema import NO_EVENT
from ranktrace._tracer.format.settings import RecordingSettings
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.launch import variables
from ranktrace._tracer.runtime.identity import IdentityMap, ObjectLabels
from ranktrace._tracer.runtime.levels.op_calls import OpCall, OpWatcher
from ranktrace._tracer.runtime.models.catalog import ModelCatalog
from ranktrace._tracer.runtime.process import facts
from ranktrace._tracer.runtime.process.secrecy import secrets
from ranktrace._tracer.runtime.process.signals import deferral, run_deferred_handlers, wrap_handlers
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.runtime.snapshots.rng_marks import RngMarks
from ranktrace._tracer.runtime.spans import Span, ThreadState
from ranktrace._tracer.runtime.steps.counter import StepCounter
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows, take_fingerprints
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.runtime.writing.bundle_writer import BundleWriter
from ranktrace._tracer.runtime.writing.trace_log import TraceLog
from ranktrace._tracer.torch_private.tensors import hide_from_dynamo, inside_autograd_engine

_MOST_REMARKS = 256
_SEGMENTS_IN_THE_LIMIT = 8

Result = TypeVar("Result")


class Recorder:
    def __init__(self) -> None:
        self.labels = ObjectLabels()
        self.catalog = ModelCatalog(self.labels)
        self.origins: IdentityMap[object, Stack] = IdentityMap()  # where each was constructed
        self.thread = ThreadState()
        # Probes add to these.
        self.on_trace_opened: list[Callable[[], object]] = []  # a trace has been opened
        self.before_training: list[Callable[[], None]] = []  # each pass, batch or forward
        self.before_batch_or_forward: list[
            Callable[[], None]
        ] = []  # a batch or a forward is about to begin
        self.on_read: list[Callable[[int, Role, TensorList, list[FingerprintRows]], None]] = []
        self.on_step_end: list[Callable[[], None]] = []  # a step has ended, and no call is open
        self.on_settings_changed: list[Callable[[], None]] = []
        self.on_exception: list[Callable[[BaseException], None]] = []
        self.on_exit: list[Callable[[], None]] = []
        self.before_commit: list[Callable[[], None]] = []
        self.after_commit: list[Callable[[], None]] = []
        self.op_watchers: list[OpWatcher] = []
        self.on_op_failure: list[Callable[[OpCall], None]] = []
        self._folder: Path | None = None
        self._log: TraceLog | None = None
        self._remarks: deque[Callable[[], None]] = deque(maxlen=_MOST_REMARKS)
        self.begin(None)
        self._inherited: list[object] = []
        self._pid = os.getpid()
        os.register_at_fork(after_in_child=self._begin_in_child)
        wrap_handlers()

    def begin(self, folder: Path | None) -> None:
        """Record into a launch's folder from now on, or with None, nowhere."""
        if self._log is not None:
            self._log.close()
        if folder is None or folder != self._folder:
            self._launch = Launch.load(folder) if folder else None
            self.settings = self._launch.settings if self._launch else RecordingSettings()
            self.labels.clear()
            self.catalog.forget_models()
            self._remarks.clear()
        self._folder, self._log = folder, None
        self._opening = threading.Lock()
        self.stopped, self._warned = folder is None, False
        self._declared: set[Hashable] = set()
        self._threads = 0
        self.thread.spans.clear()
        self.thread.number = None
        self.catalog.generation += 1
        self.marks = RngMarks()
        self.carries_gradients = False  # from one step into the next
        self.submodules_seen: set[str] = set()  # paths, at the deeper levels
        self.pauses = 0
        self.is_muted = False  # a replay passes over steps, which are only counted
        self.backward: Span | None = None  # on a GPU, autograd works on a thread of its own
        self.counts: Counter[tuple[str, int]] = Counter()  # events so far, by kind and phase
        self.counter = StepCounter(self.counts)
        self._enter_step()

    @property
    def has_started(self) -> bool:
        return self._log is not None

    @property
    def folder(self) -> Path | None:
        """The launch's, which holds a folder for each of its processes."""
        return self._folder

    @property
    def run(self) -> Path | None:
        return self._folder and self._folder.parent.parent

    @property
    def records_submodules(self) -> bool:
        """Whether submodules and ops are recorded now."""
        return self._is_deep_step and not self.pauses

    @property
    def share_of_disk(self) -> int:
        return self.settings.max_size // facts.ranks_sharing_the_limit()

    @property
    def log(self) -> TraceLog:
        """Opened late, so that launchers and other bystanders leave no file."""
        if self._log is None:
            with self._opening:
                if self._log is None:
                    self._open()
        assert self._log is not None
        return self._log

    def guarded(
        self, work: Callable[..., Result], *args: Any, commit: bool = True
    ) -> Result | None:
        """Run a probe's code and commit what it recorded. If it fails, training never knows.

        Without `settle`, the commit and the chores are left to the next probe. That is for those
        that run very often, and record nothing or only detail.
        """
        if is_finalizing():  # the trace has its end, and Python is taking modules apart
            return None
        thread = self.thread
        if os.getpid() != self._pid:  # in a fork handler that runs before ours
            self._begin_in_child()
        if self.stopped or thread.busy:
            return None
        if self._log is None and torch.utils.data.get_worker_info() is not None:
            self.stopped = True
            return None
        result = None
        thread.busy = True
        deferral.depth += 1
        try:
            try:
                result = work(*args)
                if not commit:
                    return result
                self._do_chores()
            except Exception as error:
                self._mark_gap(error)
            if self._log is not None:
                self._log.commit()
                self.archive.poll()
                for task in self.after_commit:
                    task()
        except Exception as error:
            self._stop(error)
        finally:
            thread.busy = False
            deferral.depth -= 1
            if deferral.signals:
                self._run_signal_handlers(result)
        return result

    def _run_signal_handlers(self, result: object) -> None:
        try:
            run_deferred_handlers()
        except BaseException as error:
            if isinstance(result, Generator):  # a probe that waits for a call which never comes
                self.thread.raised = type(error).__name__
                self.guarded(result.close)
            raise

    def claim_thread(self) -> None:
        """For our own threads: a finaliser that runs there must not reach a probe's locks."""
        self.thread.busy = True

    def expect_training(self) -> None:
        for task in self.before_training:
            task()

    def expect_batch_or_forward(self) -> None:
        self.expect_training()
        for task in self.before_batch_or_forward:
            task()

    def change_settings(self, settings: RecordingSettings) -> None:
        """Change what is recorded, from this moment on."""
        self.settings = settings
        self._apply_settings()
        for task in self.on_settings_changed:
            task()

    def skip_to(self, step: int) -> None:
        """At a step boundary, where a replay has put in a later state."""
        self.counter.skipped += step - self.step
        self._enter_step()

    def drain(self) -> None:
        """Write out all that a device or a thread still holds."""
        self.log.drain()
        self._do_chores()
        self.archive.drain()
        self.log.commit()
        self.log.flush()

    def event_when_open(
        self,
        kind: Kind,
        subject: str,
        details: dict[str, Any],
        *,
        stack: Stack | None = None,
        link: int | None = None,
        read: tuple[Role, list[FingerprintRows]] = (Role.LOADED, []),
    ) -> None:
        """An event that shows no training by itself, and so waits for the trace to be opened."""
        stack, link = self._stack() if stack is None else stack, NO_EVENT if link is None else link

        def record() -> None:
            event = self.event(kind, subject, details, stack=stack, link=link)
            self.add_fingerprints(event, *read)

        record() if self.has_started else self._remarks.append(record)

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
        return self.emit(kind, Phase.INSTANT, subject, details, stack, link)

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
        if (number := thread.number) is None:
            number = thread.number = min(self._threads, 0xFFFF)
            self._threads += 1
        self.counts[kind, phase] += 1
        if self.is_muted:
            return NO_EVENT
        caller = parent.seq if parent else NO_EVENT
        log = self._log or self.log
        return log.event(kind, phase, details, stack, self.step, number, caller, link, subject)

    def read(self, event: int, role: Role, tensors: Iterable[NamedTensor]) -> None:
        if self.pauses or not tensors:
            return
        found, samples = take_fingerprints(tensors)
        if samples:
            self.log.readings(event, role, samples)
            for task in self.on_read:
                task(event, role, found, samples)

    def add_fingerprints(self, event: int, role: Role, samples: Sequence[FingerprintRows]) -> None:
        if not self.pauses:
            self.log.readings(event, role, samples)

    def innermost(self) -> Span | None:
        if spans := self.thread.spans:
            return spans[-1]
        return self.backward if self.backward and inside_autograd_engine() else None

    def enclosing(self, kind: Kind) -> list[Span]:
        """This thread's open spans of a kind, outermost first."""
        return [span for span in self.thread.spans if span.kind == kind]

    def is_first_time(self, thing: Hashable) -> bool:
        first = thing not in self._declared
        self._declared.add(thing)
        return first

    def _stack(self) -> Stack:
        if self.is_muted:
            return ()
        stack = current_stack()
        return parent.stack if not stack and (parent := self.innermost()) else stack

    def _stop(self, error: Exception) -> None:
        self.stopped = True
        if self._log is not None:
            self._log.abandon(error)
        self._warn_of("recording has stopped", error)

    def _warn_of(self, loss: str, error: Exception) -> None:
        cause = str(error)
        if isinstance(error, OSError) and self._folder and not os.path.exists(self._folder):
            cause = f"{self.run} was deleted or moved"
        self.warn(f"{loss}, and training goes on: {cause}")

    def _note_lost_tensors(self, cause: str) -> None:
        self.event(Kind.GAP, details={"cause": cause, "probe": "keeping"}, stack=())

    def _mark_gap(self, error: Exception) -> None:
        cause = secrets().hide(f"{type(error).__name__}: {error}")
        self.event(Kind.GAP, details={"cause": cause, "probe": _failed_probe(error)})
        self.log.commit()  # if the disk is the cause, that is the one thing to say
        self.warn(f"a probe failed, so the trace has a gap, and training goes on: {cause}")

    def warn(self, message: str) -> None:
        """Once. Not through `warnings`, which the script may have turned into errors."""
        if not self._warned:
            self._warned = True
            _say(message)

    def advise(self, message: str) -> None:
        """For what holds on all ranks alike."""
        if variables.first_integer(("LOCAL_RANK",), self.log.rank) == 0:
            _say(message)

    def _begin_in_child(self) -> None:
        """It gets a trace of its own, if it turns out to train."""
        self._pid = os.getpid()
        if self._log is not None:  # freeing pinned memory calls CUDA, which aborts after a fork
            self._inherited += [self._log, self.archive]
        self.begin(self._folder)

    def _open(self) -> None:
        assert self._folder is not None
        wrap_handlers()  # in case another thread imported torch
        largest_segment = self.share_of_disk / _SEGMENTS_IN_THE_LIMIT
        log = TraceLog(self._folder, self._launch, largest_segment, self.claim_thread, _say)
        self.archive = BundleWriter(
            log.folder / TENSORS, self._warn_of, self._note_lost_tensors, self.claim_thread
        )
        self._log = log  # last, since other threads take it to mean that all is ready
        for task in self.on_trace_opened:
            task()
        while self._remarks:
            self._remarks.popleft()()

    def _do_chores(self) -> None:
        if self._log is None:  # what they hold may be a parent process's, and on its device
            return
        for task in self.before_commit:
            task()
        if self.innermost() or self.backward is not None:
            return
        if self.counter.steps != self.step:
            self._enter_step()
            for task in self.on_step_end:
                task()
        else:
            self.follow_counter()

    def follow_counter(self) -> None:
        """Apply `--steps` anew if the counter has changed its mind about the present step."""
        if self.counter.possible_steps != self._possible_steps:
            self.change_settings(self.settings)

    def _enter_step(self) -> None:
        self.step = self.counter.steps
        self._apply_settings()

    def _apply_settings(self) -> None:
        self._possible_steps = self.counter.possible_steps
        steps = (step + self.counter.skipped for step in self._possible_steps)
        is_covered = not self.stopped and any(map(self.settings.covers, steps))
        self._is_deep_step = is_covered and self.settings.level != "step"
        self.kept = self.settings.keep if is_covered else []


def _failed_probe(error: Exception) -> str | None:
    """The file of the probe or adapter that was running. It tells the rules what the gap lacks."""
    for frame, _ in walk_tb(error.__traceback__):
        package, _, name = frame.f_globals.get("__name__", "").rpartition(".")
        if package.endswith((".probes", ".adapters")):
            return str(name)
    return None


def _say(message: str) -> None:
    line = f"trace: {message.splitlines()[0]}\n"
    with contextlib.suppress(OSError, ValueError):  # stderr may be closed, or on the full disk
        if sys.stderr is None:
            return
        if sys.stderr is sys.__stderr__:
            # Past its buffer: Python exits with 120 if that cannot be flushed.
            os.write(2, line.encode(errors="backslashreplace"))
        else:
            print(line, end="", file=sys.stderr, flush=True)


hide_from_dynamo(Recorder.guarded, callees_too=True)
