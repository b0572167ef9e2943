"""One process's trace: opened at its first event, shared by its threads."""

import contextlib
import functools
import marshal
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ranktrace._tracer.format.filesystem.locks import locked
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.run_folder import FIRST_SEGMENT
from ranktrace._tracer.format.schema import NO_EVENT
from ranktrace._tracer.format.vocabulary import Kind, Note, Phase
from ranktrace._tracer.format.writing.writer import Writer, to_json
from ranktrace._tracer.launch.background import ends_within, in_background
from ranktrace._tracer.launch.stop_markers import CAUSE_FULL, CAUSE_STALLED, FULL_FILE, mark_stopped
from ranktrace._tracer.runtime.process import facts
from ranktrace._tracer.runtime.process.stacks import Stack
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows, merge_rows
from ranktrace._tracer.runtime.writing.disk_thread import CannotRecord, DiskThread
from ranktrace._tracer.runtime.writing.source_copies import SourceCopier
from ranktrace._tracer.torch_private.tensors import has_process_group

_DRAIN_SECONDS = 10
_MARK_SECONDS = 0.5
_Reading = tuple[
    int, str, Sequence[FingerprintRows]
]  # event, role, and samples of one owner and replicas
_STALL, _EXIT = Kind.STALL, Kind.EXIT
_MOST_DETAILS, _LONGEST_REMEMBERED = 4096, 1024
_details: dict[bytes, str] = {}


class TraceLog:
    def __init__(
        self,
        folder: Path,
        launch: Launch | None,
        largest_segment: float,
        claim_thread: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        self._claim_thread, self._say = claim_thread, say
        self._lock = threading.Lock()
        process = facts.process_facts()
        # The time tells apart two processes that got the same pid.
        name = f"{process_name(os.getpid())}-{time.time_ns()}"
        self.folder = folder / name
        self.is_closed = self.has_exited = False
        self.last_event_ns, self.last_step = time.time_ns(), 0
        self._stall_report: Future[None] | None = None
        self._has_warned_of_stall = False
        self._disk = DiskThread(claim_thread, self._on_stall)
        self._writer = Writer(self.folder, largest_segment, self._disk.run)
        self._segments_checked = 0
        self._sign_of_life = contextlib.ExitStack()
        self._disk.run(lambda: self._sign_of_life.enter_context(locked(self.folder)))
        self._unfinished: deque[_Reading] = deque()  # fingerprints that a device still computes
        self._sources = SourceCopier(self._writer)
        self._stack_text = functools.lru_cache(1024)(self._describe_stack)
        self._rank_is_final = self._device_failed = False
        self._writer.add_note(Note.PROCESS, process)
        self._note_rank()
        if launch:
            self._writer.add_note(Note.LAUNCH, asdict(launch))

    def event(
        self,
        kind: str,
        phase: Phase,
        details: Any,
        stack: Stack,
        step: int,
        thread: int,
        parent: int = NO_EVENT,
        link: int = NO_EVENT,
        subject: str = "",
    ) -> int:
        text = _details_text(details) if details else ""
        with self._lock:
            frames, now = self._stack_text(kind, stack) if stack else "", time.time_ns()
            if kind is not _STALL:
                self.last_event_ns, self.last_step = now, step
            if kind is _EXIT:
                self.has_exited = True
            return self._writer.add_event(
                kind, phase, now, step, thread, parent, link, subject, text, frames
            )

    def note(self, key: str, value: Any) -> None:
        with self._lock:
            self._writer.add_note(key, value)

    def readings(self, event: int, role: str, samples: Sequence[FingerprintRows]) -> None:
        if len(samples) == 1:
            self._unfinished.append((event, role, samples))
            return
        groups: dict[tuple[str, str], list[FingerprintRows]] = {}
        for sample in samples:
            groups.setdefault((sample.heading.owner, sample.heading.replicas), []).append(sample)
        self._unfinished.extend((event, role, group) for group in groups.values())

    def commit(self, *, ask_devices: bool = True) -> None:
        with self._lock:
            if self.is_closed:
                return
            if not self._rank_is_final and has_process_group():
                self._note_rank()
            while self._unfinished and self._next_is_ready(ask_devices):
                event, role, samples = self._unfinished.popleft()
                sample = samples[0] if len(samples) == 1 else merge_rows(samples)
                self._writer.add_rows(event, role, sample.heading, *sample.result())
            self._sources.keep_configs()
            self._writer.commit()
            if self._segments_checked != self._writer.segments:
                self._segments_checked = self._writer.segments
                self._disk.run(self._require_room)

    def drain(self) -> bool:
        """Wait for the device, but not for ever: it may be stuck in a collective.

        Returns whether it has answered.
        """
        deadline = time.monotonic() + _DRAIN_SECONDS
        self.commit()
        while self._unfinished and time.monotonic() < deadline:
            time.sleep(0.01)
            self.commit()
        return not self._unfinished and not self._device_failed

    def flush(self) -> None:
        """Wait for the writes that a stall has queued, but only for a few seconds."""
        self._disk.drain()
        if self._stall_report is not None:  # which has a mark to make, or to remove
            ends_within(self._stall_report, _MARK_SECONDS)

    def close(self) -> None:
        self.is_closed = True
        self._disk.clean_up(self._writer.close)
        self._disk.clean_up(self._sign_of_life.close)
        self._disk.close()

    def abandon(self, error: Exception) -> None:
        """Say why the trace ends here."""
        self.is_closed = True
        cause = (isinstance(error, OSError) and error.strerror) or type(error).__name__
        if isinstance(error, CannotRecord):
            cause = str(error)
        self._disk.clean_up(lambda: mark_stopped(self.folder, cause))

    def _require_room(self) -> None:
        if (self.folder.parent / FULL_FILE).exists():
            raise CannotRecord(CAUSE_FULL)

    def _on_stall(self) -> None:
        if self._stall_report is None or self._stall_report.done():
            self._stall_report = in_background(self._report_stall)

    def _report_stall(self) -> None:
        """On a thread, since stderr may be a file in the same place."""
        self._claim_thread()
        # A process that was suspended, or whose other thread held the GIL, catches up at once.
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            if not self._disk.is_busy:
                return
            time.sleep(0.01)
        if not self._has_warned_of_stall:
            self._has_warned_of_stall = True
            self._say(
                f"{CAUSE_STALLED}; training goes on, and the trace is held in memory meanwhile"
            )
        # The mark stays if the process ends before its queued writes are made.
        mark = mark_stopped(self.folder, CAUSE_STALLED)
        while self._disk.is_busy:
            time.sleep(0.01)
        mark.unlink(missing_ok=True)

    def _next_is_ready(self, ask_devices: bool) -> bool:
        samples = self._unfinished[0][2]
        if len(samples) == 1 and samples[0].is_on_host:
            return True
        try:
            return ask_devices and all(each.ready() for each in samples)
        except RuntimeError:
            # After a device-side assert every query fails. The events that follow matter most.
            self._device_failed = True
            self._unfinished.popleft()
            return False

    def _note_rank(self) -> None:
        identity = facts.rank_facts()
        self.rank: int = identity["rank"]
        self._rank_is_final = identity["from_process_group"]
        self._writer.add_note(Note.RANK, identity)

    def _describe_stack(self, kind: str, stack: Stack) -> str:
        self._sources.keep_files_of(kind, stack)
        return to_json(stack)


def process_name(pid: int) -> str:
    return f"{socket.gethostname()}-{pid}"


def recorded_processes(folder: Path) -> set[str]:
    """The names of a launch's processes that have a trace."""
    return {path.parent.name.rpartition("-")[0] for path in folder.glob(f"*/{FIRST_SEGMENT}")}


def _details_text(details: Any) -> str:
    """Most repeat, and marshalling tells that several times sooner than JSON is written."""
    try:
        key = marshal.dumps(details, 2)  # later versions depend on reference counts
    except ValueError:  # a subclass of a plain type
        return to_json(details)
    if (text := _details.get(key)) is None:
        if len(_details) > _MOST_DETAILS:
            _details.clear()
        text = to_json(details)
        if len(key) <= _LONGEST_REMEMBERED:
            _details[key] = text
    return text
