"""The trace of one process, as the `Recorder` writes it.

`TraceLog` adds three things to the format's `Writer`: a lock, since all threads share the trace; a
queue of fingerprints that a device is still computing; and the handling of a stalled disk.
"""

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

from ranktrace._tracer.fingerprint import ring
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
from ranktrace._tracer.torch_private.distributed import has_process_group

# The largest value of the column `thread`. Our own events get it, and threads beyond that number.
OTHER_THREAD = 0xFFFF

_DEVICE_WAIT_SECONDS = 10  # at the end of a trace, since the device may be stuck for good
_STALL_MARK_WAIT_SECONDS = 0.5
# A process that was suspended, or whose other thread held the GIL, catches up within this time.
_STALL_GRACE_SECONDS = 1
_POLL_SECONDS = 0.01
# Bounds on the memory of `_json_by_details`.
_MAX_CACHED_DETAILS = 4096
_MAX_CACHED_DETAILS_BYTES = 1024
_MARSHAL_VERSION = 2  # the bytes of later versions depend on reference counts

# Looking up an enum's member is slow, and these are needed for every event.
_STALL = Kind.STALL
_EXIT = Kind.EXIT

# An event, a role, and fingerprints of one owner and one set of replicas.
_PendingReading = tuple[int, str, Sequence[FingerprintRows]]

_json_by_details: dict[bytes, str] = {}


class TraceLog:
    """The open trace of this process, in a new folder below the launch's `folder`."""

    def __init__(
        self,
        folder: Path,
        launch: Launch | None,
        largest_segment: Callable[[], float],
        claim_thread: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        self._claim_thread = claim_thread
        self._say = say
        self._lock = threading.Lock()
        process = facts.process_facts()
        # The time tells apart two processes that got the same pid.
        self.folder = folder / f"{process_name(os.getpid())}-{time.time_ns()}"
        # The watchdog thread reads these four.
        self.is_closed = False
        self.has_exited = False
        self.last_event_ns = time.time_ns()
        self.last_step = 0

        self._stall_report: Future[None] | None = None
        self._has_warned_of_stall = False
        self._disk = DiskThread(claim_thread, self._on_stall)
        self._writer = Writer(self.folder, largest_segment, self._disk.run)
        self._segments_checked = 0
        # Other processes take the lock on the folder as the sign that this one is alive.
        self._folder_lock = contextlib.ExitStack()
        self._disk.run(lambda: self._folder_lock.enter_context(locked(self.folder)))

        self._pending: deque[_PendingReading] = deque()
        self._sources = SourceCopier(self._writer)
        self._stack_json = functools.lru_cache(1024)(self._describe_stack)
        self._rank_is_final = False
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
        """Append an event and return its number. It reaches the disk at the next `commit`."""
        details_json = _details_json(details) if details else ""
        with self._lock:
            stack_json = self._stack_json(kind, stack) if stack else ""
            now = time.time_ns()
            if kind is not _STALL:  # a report of silence does not end the silence
                self.last_event_ns = now
                self.last_step = step
            if kind is _EXIT:
                self.has_exited = True
            return self._writer.add_event(
                kind, phase, now, step, thread, parent, link, subject, details_json, stack_json
            )

    def note(self, key: str, value: Any) -> None:
        """Store a fact that belongs to no event."""
        with self._lock:
            self._writer.add_note(key, value)

    def readings(self, event: int, role: str, fingerprints: Sequence[FingerprintRows]) -> None:
        """Queue an event's fingerprints, as one reading for each owner and set of replicas."""
        if len(fingerprints) == 1:
            self._pending.append((event, role, fingerprints))
            return
        groups: dict[tuple[str, str], list[FingerprintRows]] = {}
        for rows in fingerprints:
            groups.setdefault((rows.heading.owner, rows.heading.replicas), []).append(rows)
        self._pending.extend((event, role, group) for group in groups.values())

    @property
    def awaited_readings(self) -> int:
        """How many readings have been taken and not yet written."""
        return len(self._pending)

    def commit(self) -> None:
        """Write all events so far, and the readings up to the first that has not arrived."""
        with self._lock:
            self._commit()

    def commit_from_watchdog(self) -> None:
        """Write every reading that has arrived, unless the process is ending."""
        with self._lock:
            # A commit may begin a segment, and Python crashes if it ends while a thread is in h5py.
            if not self.has_exited:
                self._commit_all_that_arrived()

    def drain(self) -> bool:
        """Wait for the readings that a device still computes, and return whether it sent them all.

        The wait is limited, because the device may have failed, or be stuck in a collective.
        """
        deadline = time.monotonic() + _DEVICE_WAIT_SECONDS
        while True:
            has_failed = ring.the_ring.has_a_failed_device()  # first, so that no arrival is missed
            with self._lock:
                self._commit_all_that_arrived()
                is_complete = not self._pending
            if has_failed or is_complete or time.monotonic() > deadline:
                return is_complete and not has_failed
            time.sleep(_POLL_SECONDS)

    def flush(self) -> None:
        """Wait for the writes that a stall has queued, but only for a few seconds."""
        self._disk.drain()
        if self._stall_report is not None:  # it has a mark to make, or to remove
            ends_within(self._stall_report, _STALL_MARK_WAIT_SECONDS)

    def close(self) -> None:
        """Close the files and release the folder, also if a write has failed."""
        self.is_closed = True
        self._disk.clean_up(self._writer.close)
        self._disk.clean_up(self._folder_lock.close)
        self._disk.close()

    def abandon(self, error: Exception) -> None:
        """Stop writing, and leave a mark that tells readers why the trace ends here."""
        self.is_closed = True
        if isinstance(error, CannotRecord):
            cause = str(error)
        elif isinstance(error, OSError) and error.strerror:
            cause = error.strerror
        else:
            cause = type(error).__name__
        self._disk.clean_up(lambda: mark_stopped(self.folder, cause))

    def _require_room(self) -> None:
        if (self.folder.parent / FULL_FILE).exists():
            raise CannotRecord(CAUSE_FULL)

    def _on_stall(self) -> None:
        if self._stall_report is None or self._stall_report.done():
            self._stall_report = in_background(self._report_stall)

    def _report_stall(self) -> None:
        """Warn of a stall and mark it. This has a thread, since stderr may be on the same disk."""
        self._claim_thread()
        deadline = time.monotonic() + _STALL_GRACE_SECONDS
        while time.monotonic() < deadline:
            if not self._disk.is_busy:
                return
            time.sleep(_POLL_SECONDS)
        if not self._has_warned_of_stall:
            self._has_warned_of_stall = True
            self._say(
                f"{CAUSE_STALLED}; training goes on, and the trace is held in memory meanwhile"
            )
        # The mark stays if the process ends before its queued writes are made.
        mark = mark_stopped(self.folder, CAUSE_STALLED)
        while self._disk.is_busy:
            time.sleep(_POLL_SECONDS)
        mark.unlink(missing_ok=True)

    def _commit(self) -> None:
        if self.is_closed:
            return
        if not self._rank_is_final and has_process_group():
            self._note_rank()
        while self._pending and _has_arrived(self._pending[0]):
            event, role, parts = self._pending.popleft()
            rows = parts[0] if len(parts) == 1 else merge_rows(parts)
            self._writer.add_rows(event, role, rows.heading, *rows.result())
        self._sources.keep_configs()
        self._writer.commit()
        if self._segments_checked != self._writer.segments:
            self._segments_checked = self._writer.segments
            self._disk.run(self._require_room)

    def _commit_all_that_arrived(self) -> None:
        """Also write the readings of the host and of other streams, behind one that is stuck."""
        arrived = []
        awaited = []
        blocked: set[tuple[int, str]] = set()  # the readings of one event and role stay in order
        for _ in range(len(self._pending)):  # other threads append meanwhile, without the lock
            reading = self._pending.popleft()
            if reading[:2] not in blocked and _has_arrived(reading):
                arrived.append(reading)
            else:
                awaited.append(reading)
                blocked.add(reading[:2])
        self._pending.extendleft(reversed(arrived + awaited))
        self._commit()

    def _note_rank(self) -> None:
        identity = facts.rank_facts()
        self.rank: int = identity["rank"]
        self._rank_is_final = identity["from_process_group"]
        self._writer.add_note(Note.RANK, identity)

    def _describe_stack(self, kind: str, stack: Stack) -> str:
        self._sources.keep_files_of(kind, stack)
        return to_json(stack)


def process_name(pid: int) -> str:
    """Return the name of a process on this host, with which its folder's name begins."""
    return f"{socket.gethostname()}-{pid}"


def recorded_processes(folder: Path) -> set[str]:
    """Return the names of those processes of a launch that have a trace."""
    return {path.parent.name.rpartition("-")[0] for path in folder.glob(f"*/{FIRST_SEGMENT}")}


def _has_arrived(reading: _PendingReading) -> bool:
    _, _, parts = reading
    if len(parts) == 1:  # the usual case, which is spared a generator
        return parts[0].ready()
    return all(part.ready() for part in parts)


def _details_json(details: Any) -> str:
    """Return details as JSON. Most repeat, and marshalling a cache key is much faster than JSON."""
    try:
        key = marshal.dumps(details, _MARSHAL_VERSION)
    except ValueError:  # a subclass of a plain type
        return to_json(details)
    text = _json_by_details.get(key)
    if text is None:
        if len(_json_by_details) > _MAX_CACHED_DETAILS:
            _json_by_details.clear()
        text = to_json(details)
        if len(key) <= _MAX_CACHED_DETAILS_BYTES:
            _json_by_details[key] = text
    return text
