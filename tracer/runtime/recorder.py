"""The `Recorder`, through which every probe, adapter and replay writes to the trace.

A probe runs inside `Recorder.guarded`, and there records three kinds of things:

    recorder.event(Kind.MODE, ...)            an instant
    with recorder.span(Kind.CLIP) as span:    a call, with a begin and an end event
        span.read(Role.LOSS, tensors)         a reading: fingerprints of tensors, at that event

Each kind's details have a TypedDict in `format/event_details.py`; build them as that type.

When the probe returns, the guard commits its events to disk and moves on to the next step if one
has ended. An exception in the probe becomes a gap in the trace, and never reaches the program.
"""

import contextlib
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from sys import is_finalizing
from traceback import walk_tb
from typing import Any, TypeVar

import torch

from ranktrace._tracer.format.event_details import BackwardOutcome, GapDetails
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.run_folder import TENSORS
from ranktrace._tracer.format.schema import NO_EVENT
from ranktrace._tracer.format.settings import RecordingSettings
from ranktrace._tracer.format.vocabulary import Kind, Outcome, Phase, Role
from ranktrace._tracer.launch import variables
from ranktrace._tracer.runtime.engine_calls import EngineCalls
from ranktrace._tracer.runtime.graphs.capture import GraphCapture
from ranktrace._tracer.runtime.hooks import RecorderHooks
from ranktrace._tracer.runtime.identity import IdentityMap, ObjectLabels
from ranktrace._tracer.runtime.models.catalog import ModelCatalog
from ranktrace._tracer.runtime.process import facts
from ranktrace._tracer.runtime.process.launch_ranks import LaunchRanks
from ranktrace._tracer.runtime.process.secrecy import secrets
from ranktrace._tracer.runtime.process.signals import deferral, run_deferred_handlers, wrap_handlers
from ranktrace._tracer.runtime.process.stacks import Stack, stack_from
from ranktrace._tracer.runtime.snapshots.rng_marks import RngMarks
from ranktrace._tracer.runtime.spans import Span, ThreadState
from ranktrace._tracer.runtime.steps.counter import StepCounter
from ranktrace._tracer.runtime.steps.read_schedule import ReadSchedule
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows, take_fingerprints
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.runtime.writing.tensor_file_writer import TensorFileWriter
from ranktrace._tracer.runtime.writing.trace_log import OTHER_THREAD, TraceLog
from ranktrace._tracer.torch_private.autograd import inside_autograd_engine
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo

# A process that never trains never opens its trace, so only the latest early events are held.
_MAX_EARLY_EVENTS = 256
# Several segments must fit in the size limit, since space is freed one segment at a time.
_SEGMENTS_IN_THE_LIMIT = 8

Result = TypeVar("Result")


class Recorder:
    """Writes the trace of one process. There is one recorder: see `attach.the_recorder`."""

    def __init__(self) -> None:
        self.hooks = RecorderHooks()
        self.thread = ThreadState()
        self.engine_calls = EngineCalls(self.thread)
        self.sees_direct_backward = True  # except in the replay of a trace of release 0.1.0
        # What is known about the program's objects.
        self.labels = ObjectLabels()
        self.catalog = ModelCatalog(self.labels)
        self.origins: IdentityMap[object, Stack] = IdentityMap()  # where each was constructed

        self._folder: Path | None = None
        self._log: TraceLog | None = None
        self._early_events: deque[Callable[[], None]] = deque(maxlen=_MAX_EARLY_EVENTS)
        self.begin(None)

        self._inherited: list[object] = []  # from a parent process, and never to be freed
        self._pid = os.getpid()
        os.register_at_fork(after_in_child=self._begin_in_child)
        wrap_handlers()

    # Opening and closing a trace

    def begin(self, folder: Path | None) -> None:
        """Close the current trace, and record into a launch's folder, or with None, nowhere."""
        if self._log is not None:
            self._log.close()
        if folder is None or folder != self._folder:
            self._launch = Launch.load(folder) if folder else None
            self.settings = self._launch.settings if self._launch else RecordingSettings()
            self.labels.clear()
            self.catalog.forget_models()
            self._early_events.clear()
        self._folder = folder
        self._log = None
        self._opening = threading.Lock()
        self._has_warned = False
        self._seen_once: set[Hashable] = set()
        self._thread_count = 0
        self.thread.spans.clear()
        self.thread.number = None
        self.catalog.generation += 1

        # Four ways of recording less.
        self.stopped = folder is None  # no probe runs
        self.pauses = 0  # while any pause is open, events are recorded but no tensor is read
        self.is_muted = False  # a replay is skipping steps, whose events are only counted
        self.schedule = ReadSchedule(self)  # a device without the kernel is read in few steps
        # It takes the calls that go into a CUDA graph, and numbers them below NO_EVENT.
        self.capture: GraphCapture | None = None

        # What the probes have seen of training so far.
        self.counts: Counter[tuple[str, int]] = Counter()  # of events, by kind and phase
        self.counter = StepCounter(self.counts)
        self.marks = RngMarks()
        self.carries_gradients = False  # from one step into the next
        self.submodules_seen: set[str] = set()  # their paths, at the levels `module` and `op`
        # The running backward pass. It is not per thread: on a GPU, autograd has its own thread.
        self.backward: Span[BackwardOutcome] | None = None
        self._enter_step()

    @property
    def has_started(self) -> bool:
        """Whether this process has opened its trace."""
        return self._log is not None

    @property
    def folder(self) -> Path | None:
        """The folder of the launch, which holds a folder for each of its processes."""
        return self._folder

    @property
    def run(self) -> Path | None:
        """The folder of the whole run."""
        return self._folder and self._folder.parent.parent

    @property
    def log(self) -> TraceLog:
        """The trace. It is opened on first use, so that launchers and helpers leave no file."""
        if self._log is None:
            with self._opening:
                if self._log is None:
                    self._open()
        assert self._log is not None
        return self._log

    def drain(self) -> None:
        """Write out everything that a device or a background thread still holds."""
        self.log.drain()
        self._prepare_commit()
        self.tensor_files.drain()
        self.log.commit()
        self.log.flush()

    def _open(self) -> None:
        assert self._folder is not None
        wrap_handlers()  # in case another thread imported torch
        self._launch_ranks = LaunchRanks(self._folder)
        log = TraceLog(self._folder, self._launch, self._largest_segment, self.claim_thread, _say)
        self.tensor_files = TensorFileWriter(
            log.folder / TENSORS, self._warn_of_loss, self._record_lost_tensors, self.claim_thread
        )
        self._log = log  # last, since other threads take it to mean that all is ready
        for hook in self.hooks.on_trace_opened:
            hook()
        while self._early_events:
            record = self._early_events.popleft()
            record()

    def _largest_segment(self) -> float:
        """Return the bytes that the next segment may take of this rank's part of `--max-size`."""
        # At the start the other ranks may have no trace yet, so the whole job's are assumed.
        ranks: int = self._launch_ranks.count() if self._log else facts.rank_facts()["world_size"]
        return self.settings.max_size / max(ranks, 1) / _SEGMENTS_IN_THE_LIMIT

    def _begin_in_child(self) -> None:
        """Start afresh after a fork. The child gets its own trace, if it turns out to train."""
        self._pid = os.getpid()
        if self._log is not None:  # freeing pinned memory calls CUDA, which aborts after a fork
            self._inherited += [self._log, self.tensor_files]
        self.begin(self._folder)

    # Running probes

    def guarded(
        self, work: Callable[..., Result], *args: Any, commit: bool = True
    ) -> Result | None:
        """Run a probe's code and commit what it recorded. Return None if it fails or is not run.

        With `commit=False`, the commit and its hooks are left to the next probe. That suits probes
        that run very often, and record nothing or only detail.
        """
        if is_finalizing():  # the trace has its end, and Python is taking modules apart
            return None
        thread = self.thread
        if os.getpid() != self._pid:  # in a fork handler that runs before ours
            self._begin_in_child()
        if self.stopped or thread.busy:
            return None
        if self.engine_calls.own_count and inside_autograd_engine():  # it works for a busy thread
            return None
        if self._log is None and torch.utils.data.get_worker_info() is not None:
            self.stopped = True  # a DataLoader's worker never gets a trace
            return None
        result = None
        thread.busy = True
        deferral.depth += 1
        try:
            try:
                result = work(*args)
                if not commit:
                    return result
                self._prepare_commit()
            except Exception as error:
                self._record_gap(error)
            if self._log is not None:
                self._log.commit()
                self.tensor_files.poll()
                if self.capture is None:  # or else `counts` has calls that are yet to run
                    for hook in self.hooks.after_commit:
                        hook()
        except Exception as error:  # the trace itself cannot be written
            self._stop(error)
        finally:
            thread.busy = False
            deferral.depth -= 1
            if deferral.signals:
                self._run_signal_handlers(result)
        return result

    def claim_thread(self) -> None:
        """Mark this thread as ours, so that a finaliser running on it reaches no probe's locks."""
        self.thread.busy = True

    def _prepare_commit(self) -> None:
        """Run the `before_commit` hooks, and enter the next step if the current one has ended."""
        if self._log is None:  # what the hooks hold may be a parent process's, and on its device
            return
        for hook in self.hooks.before_commit:
            hook()
        if self.innermost() or self.backward is not None:
            return
        if self.counter.steps != self.step:
            self._enter_step()
            for hook in self.hooks.on_step_end:
                hook()
        else:
            self.follow_counter()

    def _run_signal_handlers(self, result: object) -> None:
        try:
            run_deferred_handlers()
        except BaseException as error:
            if isinstance(result, Generator):  # a probe that waits for a call which never comes
                self.thread.raised = type(error).__name__
                self.guarded(result.close)
            raise

    # Events and readings

    def event(
        self,
        kind: Kind,
        subject: str = "",
        details: Mapping[str, Any] | None = None,
        *,
        stack: Stack | None = None,
        link: int = NO_EVENT,
    ) -> int:
        """Record an instant, by default at the user's current line, and return its number."""
        if stack is None:
            stack = self._stack()
        return self.emit(kind, Phase.INSTANT, subject, details, stack, link)

    def event_when_open(
        self,
        kind: Kind,
        subject: str,
        details: Mapping[str, Any],
        *,
        stack: Stack | None = None,
        link: int | None = None,
        read: tuple[Role, list[FingerprintRows]] = (Role.LOADED, []),
    ) -> None:
        """Record an instant that is no sign of training, such as a seed, without opening the trace.

        Until the trace is opened the event is held back, with the fingerprints in `read`.
        """
        if stack is None:
            stack = self._stack()
        linked_event = NO_EVENT if link is None else link

        def record() -> None:
            event = self.event(kind, subject, details, stack=stack, link=linked_event)
            self.add_fingerprints(event, *read)

        if self.has_started:
            record()
        else:
            self._early_events.append(record)

    def span(
        self,
        kind: Kind[Any, Outcome],
        subject: str = "",
        details: Mapping[str, Any] | None = None,
        *,
        link: int = NO_EVENT,
    ) -> Span[Outcome]:
        """Record the beginning of a call.

        In a `with` block, the span is the parent of the events inside it. A span that is to have no
        children is ended with `Span.end` instead.
        """
        stack = self._stack()
        seq = self.emit(kind, Phase.BEGIN, subject, details, stack, link)
        return Span(self, kind, subject, seq, stack)

    def emit(
        self,
        kind: Kind,
        phase: Phase,
        subject: str,
        details: object,
        stack: Stack,
        link: int = NO_EVENT,
    ) -> int:
        """Append one event to the trace and return its number. Probes use `event` and `span`."""
        thread = self.thread
        parent = self.innermost()
        number = thread.number
        if number is None:
            number = thread.number = min(self._thread_count, OTHER_THREAD)
            self._thread_count += 1
        parent_seq = parent.seq if parent else NO_EVENT
        if self.capture is not None and self.capture.takes(kind, link):
            self.counts[kind, phase] += 1
            return self.capture.add_event(kind, phase, subject, details, stack, link, parent_seq)
        if link < NO_EVENT:  # a captured collective has ended after its capture
            return NO_EVENT
        self.counts[kind, phase] += 1
        if self.is_muted:
            return NO_EVENT
        if parent_seq < NO_EVENT:
            parent_seq = NO_EVENT
        log = self._log or self.log  # the attribute is faster than the property
        return log.event(kind, phase, details, stack, self.step, number, parent_seq, link, subject)

    def read(self, event: int, role: Role, tensors: Iterable[NamedTensor]) -> None:
        """Fingerprint tensors as they are now, and attach the result to an event."""
        if event < NO_EVENT:
            if self.capture is not None:
                self.capture.add_reading(event, role, tensors)
            return
        if self.pauses or not tensors or self.schedule.leaves_out(role, tensors):
            return
        tensors = TensorList.of(tensors)
        for is_being_written in self.hooks.is_being_written:
            if in_flight := is_being_written(role, tensors):
                span = self.innermost()
                if span and span.seq == event:
                    span.outcome.setdefault("in_flight", []).append(role)
                if all(in_flight):
                    return
                tensors = tensors.where([not each for each in in_flight])
        pieces, fingerprints = take_fingerprints(tensors)
        if fingerprints:
            self.log.readings(event, role, fingerprints)
            for hook in self.hooks.on_read:
                hook(event, role, pieces, fingerprints)

    def add_fingerprints(self, event: int, role: Role, rows: Sequence[FingerprintRows]) -> None:
        """Attach fingerprints that were taken earlier to an event. No `on_read` hook is called."""
        if not self.pauses and event >= NO_EVENT:
            self.log.readings(event, role, rows)

    def innermost(self) -> Span | None:
        """Return the observed call inside which this thread is running, if any."""
        if spans := self.thread.spans:
            return spans[-1]
        call = self.engine_calls.served_by_this_thread()
        return call.span if call else None

    def user_stack(self) -> Stack:
        """Return the user's stack. On autograd's threads it includes the lines that called it."""
        call = self.engine_calls.served_by_this_thread()
        return stack_from(sys._getframe(1), call.frame if call else None)

    def enclosing(self, kind: Kind) -> list[Span]:
        """Return this thread's open spans of one kind, outermost first."""
        return [span for span in self.thread.spans if span.kind == kind]

    def is_first_time(self, key: Hashable) -> bool:
        """Return True once in each trace for each key, for things that are recorded only once."""
        is_first = key not in self._seen_once
        self._seen_once.add(key)
        return is_first

    def _stack(self) -> Stack:
        if self.is_muted:
            return ()
        return self.user_stack()

    # Steps, and what is recorded in each

    @property
    def records_submodules(self) -> bool:
        """Whether the level `module` or `op` applies right now."""
        return self._step_has_submodules and not self.pauses

    def expect_training(self) -> None:
        """Announce that a pass over a loader, a batch or a forward pass is about to begin."""
        for hook in self.hooks.before_training:
            hook()

    def expect_batch_or_forward(self) -> None:
        """Announce that a batch or a forward pass is about to begin."""
        self.expect_training()
        for hook in self.hooks.before_batch_or_forward:
            hook()

    def change_settings(self, settings: RecordingSettings) -> None:
        """Change what is recorded, from this moment on."""
        self.settings = settings
        self._apply_settings()
        for hook in self.hooks.on_settings_changed:
            hook()

    def follow_counter(self) -> None:
        """Apply `--steps` anew if the counter has revised its prediction of the current step."""
        if self.counter.possible_steps != self._possible_steps:
            self.change_settings(self.settings)

    def skip_to(self, step: int) -> None:
        """Jump to a later step. A replay calls this at a step boundary, as it restores state."""
        self.counter.skipped += step - self.step
        self._enter_step()

    def _enter_step(self) -> None:
        self.step = self.counter.steps
        self._apply_settings()

    def _apply_settings(self) -> None:
        self._possible_steps = self.counter.possible_steps
        steps = (step + self.counter.skipped for step in self._possible_steps)
        is_covered = not self.stopped and any(map(self.settings.covers, steps))
        self._step_has_submodules = is_covered and self.settings.level != "step"
        self.kept = self.settings.keep if is_covered else []  # what `--keep` stores in this step

    # Failures and messages

    def warn(self, message: str) -> None:
        """Print the first warning of a trace, and no later one.

        This avoids the module `warnings`, since the script may have turned those into errors.
        """
        if not self._has_warned:
            self._has_warned = True
            _say(message)

    def advise(self, message: str) -> None:
        """Print a message that holds for all ranks alike, from one rank on each host."""
        if variables.first_integer(("LOCAL_RANK",), self.log.rank) == 0:
            _say(message)

    def _record_gap(self, error: Exception) -> None:
        cause = secrets().hide(f"{type(error).__name__}: {error}")
        self.event(Kind.GAP, details=GapDetails(cause=cause, probe=_failed_probe(error)))
        self.log.commit()  # if the disk is the cause this raises, and the one warning says so
        self.warn(f"a probe failed, so the trace has a gap, and training goes on: {cause}")

    def _record_lost_tensors(self, cause: str) -> None:
        self.event(Kind.GAP, details=GapDetails(cause=cause, probe="keeping"), stack=())

    def _stop(self, error: Exception) -> None:
        self.stopped = True
        if self._log is not None:
            self._log.abandon(error)
        self._warn_of_loss("recording has stopped", error)

    def _warn_of_loss(self, loss: str, error: Exception) -> None:
        cause = str(error)
        if isinstance(error, OSError) and self._folder and not os.path.exists(self._folder):
            cause = f"{self.run} was deleted or moved"
        self.warn(f"{loss}, and training goes on: {cause}")


def _failed_probe(error: Exception) -> str | None:
    """Return the file name of the probe or adapter that raised. It tells rules what a gap lacks."""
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
            # This bypasses stderr's buffer: Python exits with 120 if that cannot be flushed.
            os.write(2, line.encode(errors="backslashreplace"))
        else:
            print(line, end="", file=sys.stderr, flush=True)


hide_from_dynamo(Recorder.guarded, callees_too=True)
